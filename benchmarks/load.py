"""One loaded ReAct program under load, against a server that fails a tenth of its requests."""

import asyncio
import json
import multiprocessing
import random
import resource
import tempfile
from pathlib import Path

import dspy
from common import parser, record

import stratagem as sg

PADDING = "Some words that make the question as long as a real one. " * 20


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def reply_to(messages):
    """A call that adds a million to the question's number, and then its result as the answer."""
    last = messages[-1]["content"]
    number = int(last.split()[-1])
    call = {"tool": "add", "args": {"a": number, "b": 1_000_000}}
    action = {"answer": number} if last.startswith("Result") else [call]
    message = {"role": "assistant", "content": json.dumps({"thought": "Add.", "action": action})}
    usage = {"prompt_tokens": 300, "completion_tokens": 20, "total_tokens": 320}
    return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


def serve(port, counts):
    rng = random.Random(0)

    async def talk(reader, writer):
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                size = int(head.partition(b"content-length:")[2].split()[0])
                body = json.loads(await reader.readexactly(size))
                fault = rng.choice((429, 500, 503, "drop")) if rng.random() < 0.1 else None
                counts[bool(fault)] += 1
                await asyncio.sleep(rng.uniform(0, 0.05))
                if fault == "drop":
                    break
                content = json.dumps({"error": "No."} if fault else reply_to(body["messages"]))
                writer.write(
                    f"HTTP/1.1 {fault or 200} -\r\nContent-Type: application/json\r\n"
                    f"Content-Length: {len(content)}\r\n\r\n{content}".encode()
                )
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        writer.close()

    async def listen():
        server = await asyncio.start_server(talk, "127.0.0.1", backlog=1000)
        port.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(listen())


async def drive(program, total, at_once):
    numbers, tally, memory = iter(range(total)), {"right": 0, "mixed_up": 0, "lost": 0}, []

    async def caller():
        for number in numbers:
            try:
                out = await program.acall(question=f"{PADDING}{number}")
                tally["right" if out.answer == number + 1_000_000 else "mixed_up"] += 1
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
    args = flags.parse_args()
    port, counts = multiprocessing.Queue(), multiprocessing.Array("i", 2)
    server = multiprocessing.Process(target=serve, args=(port, counts), daemon=True)
    server.start()
    # At the default of 3 retries, one request in 10,000 would fail four times and end in an error.
    dspy.configure(lm=sg.connect("m", base_url=f"http://127.0.0.1:{port.get()}/v1", retries=6))
    with tempfile.TemporaryDirectory() as folder:
        sg.save(sg.ReAct("question -> answer: int", tools=[add]), file := Path(folder, "p.json"))
        program = sg.load(file, tools=[add])
    result = asyncio.run(drive(program, args.n, args.at_once))
    requests = {"requests": sum(counts), "failed_requests": counts[1]}
    record("load", vars(args) | result | requests)
