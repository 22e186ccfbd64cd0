"""How long the first streamed text takes to reach the caller, beside the bare `openai` client."""

import asyncio
import json
import time
from statistics import median

import dspy
import openai
from shared.common import record
from shared.scripted_server import PIECE, ScriptedServer

import stratagem as sg

FIRST_TOKEN, ROUNDS, WARM_UP = 0.1, 40, 3
TASK = "message, history: dspy.History -> reply"
INPUTS = {"message": "Where is my order?", "history": dspy.History(messages=[])}
MESSAGES = [{"role": "user", "content": INPUTS["message"]}]


def script(body):
    """Each piece takes as long as the first, which holds the start of the text."""
    text = "It is on its way." if body.get("tools") else json.dumps({"reply": "It is on its way."})
    return {"content": text}, FIRST_TOKEN * -(-len(text) // PIECE)


def has_text(event):
    return isinstance(event, sg.Delta) or bool(getattr(event, "choices", None))


def delay(open_stream):
    started = time.perf_counter()
    return min(time.perf_counter() - started for event in open_stream() if has_text(event))


async def delay_async(open_stream):
    started = time.perf_counter()
    events = open_stream()
    events = await events if asyncio.iscoroutine(events) else events
    return min([time.perf_counter() - started async for event in events if has_text(event)])


def main():
    server = ScriptedServer()
    server.script = script
    dspy.configure(lm=sg.connect("m", base_url=server.url))
    request = {"model": "m", "messages": MESSAGES, "stream": True}
    bare = openai.OpenAI(base_url=server.url, api_key="none").chat.completions
    bare_async = openai.AsyncOpenAI(base_url=server.url, api_key="none").chat.completions
    plain, agent = sg.ZeroShot(TASK), sg.ReAct(TASK, tools=[sg.calculator], native_tools=True)
    with asyncio.Runner() as loop:
        ways = {
            "openai": lambda: delay(lambda: bare.create(**request)),
            "ZeroShot": lambda: delay(lambda: sg.stream(plain, **INPUTS)),
            "ReAct": lambda: delay(lambda: sg.stream(agent, **INPUTS)),
            "openai, async": lambda: loop.run(delay_async(lambda: bare_async.create(**request))),
            "ZeroShot, async": lambda: loop.run(delay_async(lambda: sg.stream(plain, **INPUTS))),
            "ReAct, async": lambda: loop.run(delay_async(lambda: sg.stream(agent, **INPUTS))),
        }
        rounds = [{name: way() for name, way in ways.items()} for _ in range(WARM_UP + ROUNDS)]
    delays = {name: median(each[name] for each in rounds[WARM_UP:]) for name in ways}
    record("first_text", {name: round(1000 * seconds, 1) for name, seconds in delays.items()})


if __name__ == "__main__":
    main()
