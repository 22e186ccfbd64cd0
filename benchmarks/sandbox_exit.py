"""Exit statuses of short scripts that end just after using the sandbox, on a busy machine."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from shared.common import parser, record

SCRIPTS = {
    "python": """
import stratagem as sg

assert sg.python("1 + 1") == "2"
""",
    "unit_tests": """
import stratagem as sg

assert sg.unit_tests()({"tests": "assert n == 1"}, {"code": "n = 1"}).score == 1
""",
    "unfinished run": """
import asyncio, threading
from stratagem.runtime.tools.sandbox.session import Session

started = threading.Event()

async def start(*_):
    started.set()

run = Session(functions={"start": start}).run("start()\\nwhile True: print(1)")
threading.Thread(target=asyncio.run, args=[run], daemon=True).start()
assert started.wait(60)
""",
}


def status(name):
    command = [sys.executable, "-c", SCRIPTS[name]]
    return subprocess.run(command, capture_output=True, check=False).returncode


def main():
    flags = parser(__doc__, data=False)
    flags.add_argument("--scripts", type=int, default=100)
    flags.add_argument("--concurrency", type=int, default=2 * os.cpu_count())
    args = flags.parse_args()
    with ThreadPoolExecutor(args.concurrency) as pool:
        statuses = Counter(pool.map(status, islice(cycle(SCRIPTS), args.scripts)))
    load = {"cores": os.cpu_count(), "load_average": round(os.getloadavg()[0], 1)}
    record("sandbox_exit", vars(args) | load | {"statuses": dict(statuses)})


if __name__ == "__main__":
    main()
