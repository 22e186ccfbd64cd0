"""How a search speeds up with concurrency, against a server that takes half a second."""

import json
import random
import tempfile
import time
from pathlib import Path

import dspy
import optuna  # noqa: F401 (These two are imported before the clock starts.)
import sklearn.linear_model  # noqa: F401
from shared.common import classifying, examples_of, parser, record
from shared.scripted_server import ScriptedServer

import stratagem as sg

LABELS, ROWS, CALLS, SECONDS = [f"label_{number}" for number in range(8)], 600, 1000, 0.5


def script(body):
    """Each set of demos has a skill of its own, and each row a difficulty."""
    *before, row = (message["content"] for message in body["messages"])
    skill = random.Random(str(before)).uniform(0.55, 0.85) if len(before) > 1 else 0.4
    luck = 0.7 * random.Random(row).random() + 0.3 * random.Random(f"{before}{row}").random()
    label = LABELS[int(row.split()[-1]) % len(LABELS) - (luck > skill)]
    field = body["response_format"]["json_schema"]["schema"]["properties"]["label"]
    allowed = field.get("enum") or [field["const"]]  # The server holds a reply to its schema.
    return {"content": json.dumps({"label": label if label in allowed else allowed[0]})}, SECONDS


def timed(concurrency, seed, file):
    task = classifying(LABELS)
    rows = [{"text": f"row {n}", "label": LABELS[n % len(LABELS)]} for n in range(ROWS)]
    options = {"seed": seed, "concurrency": concurrency, "storage": ":memory:"}
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=CALLS), **options)
    started = time.perf_counter()
    program = search.compile(sg.FewShot(task), trainset=examples_of(task, rows))
    seconds = round(time.perf_counter() - started, 1)
    sg.save(program, file)
    return seconds, search.report.usage.calls, file.read_bytes()


def main():
    flags = parser(__doc__, data=False)
    flags.add_argument("--seeds", type=int, nargs="+", default=[0])
    server, results = ScriptedServer(), {}
    server.script = script
    dspy.configure(lm=sg.connect("m", base_url=server.url))
    for seed in flags.parse_args().seeds:
        with tempfile.TemporaryDirectory() as folder:
            narrow, wide = (timed(at_once, seed, Path(folder, "a.json")) for at_once in (8, 64))
        results[f"seed {seed}"] = {
            "seconds at 8 and at 64": [narrow[0], wide[0]],
            "ratio": round(narrow[0] / wide[0], 2),
            "calls": wide[1],
            "same artifact": narrow[2] == wide[2],
        }
    record("wide_search", results)


if __name__ == "__main__":
    main()
