"""One loaded ReAct program under load, half of its calls streamed, on a faulty server.

The server has a rate limit, and fails a tenth of the requests that it admits.
"""

import asyncio
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections import deque
from pathlib import Path

import dspy
from shared.common import parser, record
from shared.scripted_server import USAGE, events_of

import stratagem as sg

PADDING = "Some words that make the question as long as a real one. " * 20
FAULTS = ("500", "503", "dropped", "broken off")
OUTCOMES = ("answered", "over the limit", *FAULTS)
STATUSES = {"over the limit": 429, "500": 500, "503": 503}


@sg.read_only
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def reply_to(messages):
    """Return a call that adds a million to the question's number, and later its result."""
    last = messages[-1]["content"]
    number = int(last.split()[-1])
    call = {"tool": "add", "args": {"a": number, "b": 1_000_000}}
    action = {"answer": f"It is {number}."} if last.startswith("Result") else [call]
    return json.dumps({"thought": "Add.", "action": action})


def content_of(body):
    """Return the type and the content of a good response."""
    text = reply_to(body["messages"])
    if not body.get("stream"):
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return "application/json", json.dumps({"choices": [choice], "usage": USAGE})
    return "text/event-stream", "".join(events_of(text))


def serve(port, counts, rate):
    rng, admitted = random.Random(0), deque(maxlen=rate)

    def outcome():
        if len(admitted) == rate and time.monotonic() < admitted[0] + 1:
            return "over the limit"
        admitted.append(time.monotonic())
        return rng.choice(FAULTS) if rng.random() < 0.1 else "answered"

    async def talk(reader, writer):
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                size = int(head.partition(b"content-length:")[2].split()[0])
                kind, content = content_of(json.loads(await reader.readexactly(size)))
                counts[OUTCOMES.index(what := outcome())] += 1
                await asyncio.sleep(rng.uniform(0, 0.05))
                if what == "dropped":
                    break
                if (status := STATUSES.get(what, 200)) != 200:
                    kind, content = "application/json", '{"error": "No."}'
                writer.write(
                    f"HTTP/1.1 {status} -\r\nContent-Type: {kind}\r\n"
                    f"Content-Length: {len(content)}\r\n\r\n".encode()
                )
                if what == "broken off":
                    writer.write(content[: len(content) * 3 // 4].encode())
                    break
                writer.write(content.encode())
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        writer.close()

    async def listen():
        server = await asyncio.start_server(talk, "127.0.0.1", backlog=1000)
        port.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(listen())


async def answer_to(program, number):
    """For an odd number, the text that a reader of the stream is left with."""
    question, text = f"{PADDING}{number}", ""
    if number % 2 == 0:
        return (await program.acall(question=question)).answer
    async for event in sg.stream(program, question=question):
        if isinstance(event, sg.Delta):
            text = event.text if event.restart else text + event.text
    return text


async def drive(program, total, at_once):
    numbers, tally, memory = iter(range(total)), {"right": 0, "mixed_up": 0, "lost": 0}, []

    async def caller():
        for number in numbers:
            try:
                is_right = await answer_to(program, number) == f"It is {number + 1_000_000}."
                tally["right" if is_right else "mixed_up"] += 1
            except sg.StratagemError:
                tally["lost"] += 1
            if sum(tally.values()) % (total // 10) == 0:
                memory.append(round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, 1))
                print(tally, memory[-1], flush=True)

    await asyncio.gather(*(caller() for _ in range(at_once)))
    return tally | {"peak_memory_mb": memory, "last_over_second": round(memory[-1] / memory[1], 3)}


if __name__ == "__main__":
    flags = parser(__doc__, data=False)
    flags.add_argument("-n", type=int, default=20_000, help="calls of the program")
    flags.add_argument("--at-once", type=int, default=200)
    flags.add_argument("--rate", type=int, default=200, help="requests admitted in any second")
    args = flags.parse_args()
    port, counts = multiprocessing.Queue(), multiprocessing.Array("i", len(OUTCOMES))
    server = multiprocessing.Process(target=serve, args=(port, counts, args.rate), daemon=True)
    server.start()
    # At the default of 3 retries, one request in 10,000 would fail four times and end in an error.
    dspy.configure(lm=sg.connect("m", base_url=f"http://127.0.0.1:{port.get()}/v1", retries=6))
    with tempfile.TemporaryDirectory() as folder:
        sg.save(sg.ReAct("question -> answer", tools=[add]), file := Path(folder, "p.json"))
        program = sg.load(file, tools=[add])
    started = time.monotonic()
    result = asyncio.run(drive(program, args.n, args.at_once))
    result["seconds"] = round(time.monotonic() - started)
    requests = {"requests": dict(zip(OUTCOMES, counts, strict=True))}
    record("load", vars(args) | result | requests)
