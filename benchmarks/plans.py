"""LLMCompiler's wall time against the critical path, and ReWOO's prompt text against ReAct's."""

import json
import statistics
import time

import dspy
from shared.common import record
from shared.scripted_server import ScriptedServer, asks_for

import stratagem as sg

TASK = "question -> answer"
REPEATS = 5
MODEL_SECONDS = 0.1
SLOW_PLANNER_SECONDS = 2.0
# Each step's seconds, and the steps that it needs.
GRAPHS = {
    "wide": [(1.0, [])] * 16 + [(0.2, list(range(1, 17)))],
    "deep": [(0.1, [])] + [(0.1, [before]) for before in range(1, 12)],
    "uneven": [(1.0, []), (0.2, []), (0.2, [2]), (0.2, [3]), (0.5, [4]), (0.1, [1]), (0.1, [5, 6])],
}
OBSERVATION = " ".join(["word"] * 300)  # 300 tokens in the usual tokenizers.
CHAIN = 6

server = ScriptedServer()
dspy.configure(lm=sg.connect("scripted", base_url=server.url))


@sg.read_only
def work(seconds: float, inputs: list[int]) -> int:
    """Takes its time."""
    time.sleep(seconds)
    return len(inputs)


@sg.read_only
def follow(source: str) -> str:
    """Reads the page that a source points to."""
    return f"{source[:1]}+ {OBSERVATION}"


def step(number, tool, **args):
    return {"id": number, "purpose": "Go on to the next.", "call": {"tool": tool, "args": args}}


def says(**fields):
    return {"content": json.dumps(fields)}


def wall_time(graph, planner_seconds, stream):
    plan = [
        step(number, "work", seconds=seconds, inputs=[{"result_of": other} for other in needs])
        for number, (seconds, needs) in enumerate(graph, 1)
    ]
    server.script = lambda body: (
        (says(plan=plan), planner_seconds)
        if asks_for(body, "plan")
        else (says(decision={"answer": "done"}), MODEL_SECONDS)
    )
    agent, times = sg.LLMCompiler(TASK, tools=[work], stream=stream), []
    for _ in range(REPEATS + 1):
        started = time.monotonic()
        out = agent(question="Go.")
        times.append(time.monotonic() - started)
        assert sum(isinstance(s, sg.ToolStep) and not s.error for s in out.run.steps) == len(graph)
    return statistics.median(times[1:])


def schedule(graph):
    ends = []
    for seconds, needs in graph:
        ends.append(seconds + max((ends[other - 1] for other in needs), default=0))
    critical = max(ends) + 2 * MODEL_SECONDS
    whole, streamed = (wall_time(graph, SLOW_PLANNER_SECONDS, stream) for stream in (False, True))
    return {
        "critical_path": round(critical, 2),
        "ratio_without_streaming": round(wall_time(graph, MODEL_SECONDS, False) / critical, 3),
        "ratio": round(wall_time(graph, MODEL_SECONDS, True) / critical, 3),
        "slow_planner": {"whole": round(whole, 2), "streamed": round(streamed, 2)},
    }


def chain_reply(body):
    if asks_for(body, "plan"):
        sources = ["a", *({"result_of": before} for before in range(1, CHAIN))]
        return says(plan=[step(n, "follow", source=s) for n, s in enumerate(sources, 1)]), 0
    turn = len(body["messages"]) // 2
    if asks_for(body, "action") and turn <= CHAIN:
        action = [{"tool": "follow", "args": {"source": str(turn)}}]
        return says(thought="Go on to the next.", action=action), 0
    return says(thought="That is all.", action={"answer": "done"}, answer="done"), 0


def prompt_text(pattern):
    server.script, server.bodies = chain_reply, []
    out = pattern(TASK, tools=[follow])(question="Where does the sixth page lead, starting from a?")
    assert sum(isinstance(s, sg.ToolStep) and not s.error for s in out.run.steps) == CHAIN
    return {
        "calls": len(server.bodies),
        "characters": sum(len(m["content"]) for body in server.bodies for m in body["messages"]),
        "schema_characters": sum(
            len(json.dumps(body["response_format"])) for body in server.bodies
        ),
    }


react, rewoo = prompt_text(sg.ReAct), prompt_text(sg.ReWOO)
chain = {
    "react": react,
    "rewoo": rewoo,
    "ratio": round(rewoo["characters"] / react["characters"], 3),
}
record(
    "plans", {"graphs": {name: schedule(graph) for name, graph in GRAPHS.items()}, "chain": chain}
)
