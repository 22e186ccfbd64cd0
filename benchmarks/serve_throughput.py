"""Requests a second with the log on, against a bare FastAPI route around the same program.

The model answers at once and in the server's process, so all the time is overhead.
"""

import asyncio
import multiprocessing
import socket
import tempfile
import time
from statistics import median

import dspy
import psutil
import pydantic
import uvicorn
from fastapi import FastAPI
from shared.common import parser, record
from shared.http_client import Connection

import stratagem as sg
from stratagem.data import tickets
from stratagem.serve import create_app
from stratagem.testing import ScriptedModel

TASK = "text -> label"
PROGRAMS = {
    "FewShot": lambda: sg.FewShot(TASK, demos=tickets()[:8]),
    "Classifier": lambda: sg.DemoSearch(sg.metrics.exact_match).compile(
        sg.Classifier(TASK), trainset=tickets()
    ),
}


class Inputs(pydantic.BaseModel):
    text: str


class Body(pydantic.BaseModel):
    inputs: Inputs


def bare_app(program):
    app = FastAPI()

    @app.post("/run")
    async def run(body: Body):
        return {"outputs": dict(await program.acall(text=body.inputs.text))}

    return app


def serve(name, log, listener):
    program, lm = PROGRAMS[name](), ScriptedModel(lambda _: lm.calls.clear() or {"label": "other"})
    dspy.configure(lm=lm)
    app = create_app(program, log=log, api_key="caller-key") if log else bare_app(program)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


async def measure(url, process, requests, clients):
    """Return the requests a second, and the server's CPU for each in milliseconds."""
    texts = [row.text for row in tickets()]
    numbers = iter(range(requests))

    async def client():
        connection = Connection(url)
        for number in numbers:
            body = {"inputs": {"text": texts[number % len(texts)]}}
            status, reply = await connection.send("/run", body)
            assert status == 200, reply
        connection.close()

    started, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
    await asyncio.gather(*(client() for _ in range(clients)))
    seconds, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - cpu
    return requests / seconds, 1000 * cpu / requests


def compare(name, folder, args):
    servers = {}
    for side, log in {"bare": None, "served": f"{folder}/{name}.db"}.items():
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = multiprocessing.Process(target=serve, args=(name, log, listener), daemon=True)
        process.start()
        servers[side] = f"http://127.0.0.1:{listener.getsockname()[1]}", psutil.Process(process.pid)
    rounds = [
        {
            side: asyncio.run(measure(*server, args.requests, args.clients))
            for side, server in servers.items()
        }
        for _ in range(args.rounds + 1)
    ][1:]  # The first warms up.
    for _, process in servers.values():
        process.kill()
    return {
        side: {
            "requests_a_second": round(median(each[side][0] for each in rounds)),
            "cpu_ms": round(median(each[side][1] for each in rounds), 2),
        }
        for side in servers
    } | {"ratio": round(median(each["served"][0] / each["bare"][0] for each in rounds), 2)}


def main():
    flags = parser(__doc__, data=False)
    flags.add_argument("--requests", type=int, default=2000, help="in each round")
    flags.add_argument("--rounds", type=int, default=7)
    flags.add_argument("--clients", type=int, default=50)
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        record(
            "serve_throughput",
            vars(args) | {name: compare(name, folder, args) for name in PROGRAMS},
        )


if __name__ == "__main__":
    main()
