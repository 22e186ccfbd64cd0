"""Compiling and loading a Classifier of all banking77's training rows, with no language model."""

import json
import statistics
import subprocess
import sys
import time

from shared.common import SCRATCH, classifying, examples_of, parser, record, rows, shuffled

import stratagem as sg

METRIC, TEST = sg.metrics.exact_match, 500
LOAD = """
import json, sys, time
import stratagem as sg

sg.load  # The first use of a name imports its module.
started = time.perf_counter()
program = sg.load(sys.argv[1])
loaded = time.perf_counter()
program(text="Where is my card?")
print(json.dumps([loaded - started, time.perf_counter() - loaded]))
"""


def measure(task, train, test, embedder):
    started = time.perf_counter()
    program = sg.DemoSearch(METRIC).compile(sg.Classifier(task, embedder=embedder), trainset=train)
    seconds = time.perf_counter() - started
    sg.save(program, file := SCRATCH / "large_classifier.json")
    command = [sys.executable, "-c", LOAD, file]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(3)]
    load, first_call = (round(statistics.median(times), 2) for times in zip(*runs, strict=True))
    return {
        "score": str(sg.evaluate(program, test, metric=METRIC).score),
        "seconds to compile": round(seconds),
        "megabytes": round(file.stat().st_size / 1e6, 1),
        "seconds to load": load,
        "seconds for the first call": first_call,
    }


def main():
    folder = parser(__doc__).parse_args().data / "banking77"
    train, test = (shuffled(rows(folder / f"{part}.jsonl")) for part in ("train", "test"))
    task = classifying(sorted({row["label"] for row in train}))
    parts = examples_of(task, train), examples_of(task, test[:TEST])
    SCRATCH.mkdir(parents=True, exist_ok=True)
    features = {"n-grams": None, "embeddings": sg.local_embedder()}
    record("large_classifier", {name: measure(task, *parts, e) for name, e in features.items()})


if __name__ == "__main__":
    main()
