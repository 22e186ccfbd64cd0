"""`stratagem serve` on two workers and PostgreSQL, with one worker killed halfway.

Each client sends runs and corrects them. A tenth of the runs pause for a refund, which two
operators then approve at once.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from shared.common import parser, record
from shared.http_client import Connection
from shared.scripted_server import ScriptedServer

import stratagem as sg
from stratagem.data.run_log import RUNS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.postgres import find_binaries, postgres
from support.serving import in_process

TASK = "question -> answer"
TOOLS = '''
import stratagem as sg

def refund(order: int) -> str:
    """Refunds an order."""
    with open({path!r}, "a") as file:
        file.write(f"{{order}}\\n")
    return "Refunded."

tools = [sg.Tool(refund, side_effects=True, approval=True)]
'''


def script(body):
    last = body["messages"][-1]["content"]
    call = {"tool": "refund", "args": {"order": int(last.split()[-1]) if "Refund " in last else 0}}
    action = [call] if last.startswith("Refund") else {"answer": "Done."}
    return {"content": json.dumps({"thought": "So.", "action": action})}, 0.02


def workers_of(pid):
    return [each for each in psutil.Process(pid).children() if "spawn_main" in str(each.cmdline())]


async def drive(url, pid, runs, clients):
    numbers, statuses, memory = iter(range(runs)), Counter(), []
    corrected, approved = {}, []

    async def send(connection, *request):
        try:
            status, reply = await connection.send(*request)
        except ConnectionError:
            status, reply = "dropped", None
        statuses[status] += 1
        return status, reply

    async def approve(connection, number, run):
        status, waiting = await send(connection, "/approvals", None, "operator-key")
        for approval in (
            each["id"] for each in waiting or () if status == 200 and each["run"] == run
        ):
            request, other = (
                (f"/approvals/{approval}", {"approve": True}, "operator-key"),
                Connection(url),
            )
            replies = await asyncio.gather(send(connection, *request), send(other, *request))
            approved.extend(number for status, _ in replies if status == 200)
            other.close()

    async def client():
        connection = Connection(url)
        for number in numbers:
            if number % (runs // 10) == runs // 10 - 1:
                memory.append(round(survivor.memory_info().rss / 1e6))
            if number == runs // 2:
                victim.kill()
            question = f"{'Ask about' if number % 10 else 'Refund'} order {number}"
            status, reply = await send(connection, "/run", {"inputs": {"question": question}})
            if status == 202:
                await approve(connection, number, reply["id"])
            elif status == 200:
                feedback = {"id": reply["id"], "outputs": {"answer": f"Answer {number}"}}
                if (await send(connection, "/feedback", feedback))[0] == 200:
                    corrected[question] = f"Answer {number}"
        connection.close()

    await Connection(url).send("/health")
    await asyncio.sleep(5)  # For the other worker to start.
    victim, survivor = workers_of(pid)
    await asyncio.gather(*(client() for _ in range(clients)))
    return statuses, memory, corrected, approved


def main():
    flags = parser(__doc__, data=False)
    flags.add_argument("--runs", type=int, default=10_000)
    flags.add_argument("--clients", type=int, default=200)
    args, model = flags.parse_args(), ScriptedServer()
    model.script = script
    with tempfile.TemporaryDirectory() as folder, postgres(find_binaries()) as database:
        tools, refunds, file = (Path(folder, name) for name in ("t.py", "refunds", "agent.json"))
        tools.write_text(code := TOOLS.format(path=str(refunds)))
        exec(code, names := {})
        sg.save(sg.ReAct(TASK, tools=names["tools"]), file)
        options = ["--tools", tools, "--workers", 2, "--model", "m", "--base-url", model.url]
        with in_process(file, "--log", database, *options) as (process, url):
            started = time.monotonic()
            statuses, memory, corrected, approved = asyncio.run(
                drive(url, process.pid, args.runs, args.clients)
            )
            seconds = round(time.monotonic() - started)
        stored = {row.question: row.answer for row in sg.read_examples(database, TASK)}
        made = Counter(map(int, refunds.read_text().split()))
        with sg.RunLog(database) as log:
            stuck = len(log.select(RUNS.select().where(RUNS.c.status == "resuming")))
    result = vars(args) | {
        "seconds": seconds,
        "statuses": {str(status): count for status, count in statuses.items()},
        "corrections_acknowledged": len(corrected),
        "corrections_lost": len(corrected.items() - stored.items()),
        "approvals_acknowledged": len(approved),
        "approved_calls_not_made": len(set(approved) - set(made)),
        "calls_made_twice": sum(count > 1 for count in made.values()),
        "left_resuming": stuck,
        "surviving_worker_mb": memory,
    }
    record("serve_load", result)


if __name__ == "__main__":
    main()
