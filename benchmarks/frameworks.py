"""What our patterns and other frameworks' agents cost the client, against a scripted server.

The peers are installed once, into an environment of their own. Contenders take turns, so that a
slow moment of the machine falls on all of them.
"""

import json
import os
import re
import statistics
import subprocess
import sys
from collections import namedtuple
from contextlib import ExitStack, contextmanager
from pathlib import Path

from peers.agent import OURS, PEERS
from shared.common import SCRATCH, parser, record
from shared.scripted_server import ScriptedServer, asks_for

HERE = Path(__file__).with_name("peers")
Task = namedtuple("Task", "question look_ups")
TASKS = {
    "independent": Task("Look up eight keys.", 8),
    "chain": Task("Follow the chain of keys.", 6),
}
ROUNDS, RUNS, STARTS = 9, 15, 3
SLOW_TOOL, SLOW_MODEL = 0.2, 0.1
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "true", "LANGSMITH_TRACING": "false"}


def reply_to(body):
    """What an ideal model says next, in the form that the request asks for."""
    text = json.dumps(body["messages"])
    seen = max(map(int, re.findall(r"entry(\d+):", text)), default=0)
    if TASKS["chain"].question in text:
        keys = [f"key{number}" for number in range(seen, TASKS["chain"].look_ups)][:1]
        plan = ["key0", *({"result_of": number} for number in range(1, TASKS["chain"].look_ups))]
    else:
        plan = keys = [] if seen else [f"key{n}" for n in range(TASKS["independent"].look_ups)]
    if "tools" in body:
        return native_reply(keys, {tool["function"]["name"] for tool in body["tools"]})
    if "response_format" not in body:
        return {"content": "<answer>\ndone\n</answer>"}
    calls = [
        {"tool": "look_up", "args": {"key": k}} for k in (plan if asks_for(body, "plan") else keys)
    ]
    fields = {
        "plan": [{"id": n, "purpose": "Look.", "call": call} for n, call in enumerate(calls, 1)],
        "thought": "Look.",
        "action": calls or {"answer": "done"},
        "decision": {"answer": "done"},
        "answer": "done",
    }
    return {"content": json.dumps({k: v for k, v in fields.items() if asks_for(body, k)})}


def native_reply(keys, tools):
    calls = [(key, "look_up", {"key": key}) for key in keys]
    calls = calls or [("last", name, {"answer": "done"}) for name in tools - {"look_up"}]
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for id_, name, args in calls
    ]
    return {"content": "Look.", "tool_calls": calls} if calls else {"content": "done"}


def prompt_text(bodies):
    """Characters of what the model reads: texts and tool calls, and apart from them the schemas."""

    def size(message):
        content = message.get("content") or ""
        texts = [content] if isinstance(content, str) else [part["text"] for part in content]
        texts += [json.dumps(call["function"]) for call in message.get("tool_calls") or ()]
        return sum(map(len, texts))

    schemas = [body[key] for body in bodies for key in ("tools", "response_format") if key in body]
    return {
        "calls": len(bodies),
        "characters": sum(size(message) for body in bodies for message in body["messages"]),
        "schema_characters": sum(len(json.dumps(schema)) for schema in schemas),
    }


def peers_python():
    home, pins = SCRATCH / "peers", (HERE / "requirements.txt").read_text()
    python, installed = home / "bin" / "python", home / "installed.txt"
    if not (installed.exists() and installed.read_text() == pins):
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-qr", HERE / "requirements.txt"], check=True
        )
        installed.write_text(pins)
    return python


@contextmanager
def started(name, server, python=None):
    """Yield a contender's import time, and a function that gives a run's CPU and wall time."""
    command = [
        python or (sys.executable if name in OURS else peers_python()),
        HERE / "agent.py",
        name,
        server.url,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | OFFLINE, **pipes) as process:

        def answer():
            return json.loads(process.stdout.readline() or sys.exit(f"{name} failed."))

        def run(task, runs=1, slow=False):
            model_seconds, tool_seconds = (SLOW_MODEL, SLOW_TOOL) if slow else (0, 0)
            server.script, server.bodies = lambda body: (reply_to(body), model_seconds), []
            order = TASKS[task]._asdict() | {"tool_seconds": tool_seconds}
            if name == "dspy.Predict":
                order["look_ups"] = 0
            print(json.dumps(order | {"runs": runs}), file=process.stdin, flush=True)
            return {clock: seconds / runs for clock, seconds in answer().items()}

        yield answer()["wall"], run


def in_turns(runners, rounds, measure):
    taken = [{name: measure(run) for name, run in runners.items()} for _ in range(rounds)]
    return {name: [round(each[name], 6) for each in taken] for name in runners}


def measured(runners, task, server):
    sent = {name: run(task) and prompt_text(server.bodies) for name, run in runners.items()}
    cpu = in_turns(runners, ROUNDS, lambda run: run(task, RUNS)["cpu"])
    wall = in_turns(runners, 3, lambda run: run(task, slow=True)["wall"])
    return {name: sent[name] | {"cpu": cpu[name], "wall": wall[name]} for name in runners}


def import_seconds(name, server):
    with started(name, server) as (seconds, _):
        return round(seconds, 3)


def compare_with(python):
    """Print our patterns' CPU here, as a ratio to that in another installation of Stratagem."""
    server = ScriptedServer()
    for name in OURS:
        with started(name, server) as (_, here), started(name, server, python) as (_, there):
            for task in TASKS:
                runners = {"here": here, "there": there}
                in_turns(runners, 1, lambda run, task=task: run(task, RUNS)["cpu"])  # To warm up.
                cpu = in_turns(runners, 3 * ROUNDS, lambda run, task=task: run(task, RUNS)["cpu"])
                ratios = [a / b for a, b in zip(cpu["here"], cpu["there"], strict=True)]
                low, median, high = statistics.quantiles(ratios)
                print(f"{name}, {task}: {median:.2f} (quartiles {low:.2f} to {high:.2f})")


def main():
    flags = parser(__doc__, data=False)
    flags.add_argument("--beside", metavar="PYTHON", help="only compare with this installation")
    if python := flags.parse_args().beside:
        compare_with(python)
        return
    server, names = ScriptedServer(), [*OURS, *PEERS]
    with ExitStack() as stack:
        runners = {name: stack.enter_context(started(name, server))[1] for name in names}
        result = {task: measured(runners, task, server) for task in TASKS}
    result["imports"] = {
        name: statistics.median(import_seconds(name, server) for _ in range(STARTS))
        for name in names
    }
    record("frameworks", result)


if __name__ == "__main__":
    main()
