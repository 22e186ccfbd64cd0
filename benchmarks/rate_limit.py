"""A compile and a batch against a server that admits two requests in any second, and a batch
against one that refuses half of all requests at any rate."""

import json
import random
import statistics
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
from shared.common import classifying, examples_of, record
from shared.scripted_server import ScriptedServer, TooManyRequests

import stratagem as sg

LABELS, RATE, CALLS, BATCH, TO_LEARN = ["a", "b", "c"], 2, 120, 100, 30
TASK = classifying(LABELS)
ROWS = examples_of(
    TASK, [{"text": f"{n} {LABELS[n % 3]}", "label": LABELS[n % 3]} for n in range(BATCH)]
)


class Limit:
    """The model is right only with demos."""

    def __init__(self):
        self.rate, self.with_headers, self.refused = None, False, []
        self._admitted, self._lock = deque(maxlen=RATE), threading.Lock()

    def __call__(self, body):
        with self._lock:
            now = time.monotonic()
            wait = self._admitted[0] + 1 - now if len(self._admitted) == self.rate else 0
            self.refused.append(wait > 0)
            if wait > 0:
                headers = {"Retry-After": "1", "x-ratelimit-remaining-requests": "0"}
                headers["x-ratelimit-reset-requests"] = f"{wait:.3f}s"
                raise TooManyRequests(headers if self.with_headers else {})
            self._admitted.append(now)
        label = body["messages"][-1]["content"][-1] if len(body["messages"]) > 2 else "a"
        return {"content": json.dumps({"label": label})}, 0.1


def job(url):
    """The artifact, and how many rows of a batch then get their answer."""
    search = sg.DemoSearch(
        sg.metrics.exact_match, budget=sg.Budget(calls=CALLS), storage=":memory:"
    )
    with dspy.context(lm=sg.connect("m", base_url=url)), tempfile.TemporaryDirectory() as folder:
        program = search.compile(sg.FewShot(TASK), trainset=ROWS)
        sg.save(program, file := Path(folder, "a.json"))
        return file.read_bytes(), sg.evaluate(program, ROWS, metric=sg.metrics.exact_match).score.n


def measure(with_headers):
    server = ScriptedServer()
    server.script = limit = Limit()
    unlimited, _ = job(server.url)
    limit.rate, limit.with_headers, limit.refused = RATE, with_headers, []
    started = time.monotonic()
    artifact, answered = job(server.url)
    later = limit.refused[TO_LEARN:]
    return {
        "same artifact": artifact == unlimited,
        "rows lost": BATCH - answered,
        "share turned away": round(sum(later) / len(later), 3),
        "admitted a second": round(limit.refused.count(False) / (time.monotonic() - started), 2),
    }


def slowdown(seed):
    """Return how many times as long a batch takes when half of all requests are refused."""
    server, rng = ScriptedServer(), random.Random(seed)

    def seconds(share):
        def script(body):
            if rng.random() < share:
                raise TooManyRequests({})
            return {"content": '{"label": "a"}'}, 0.1

        server.script, started = script, time.monotonic()
        with dspy.context(lm=sg.connect("m", base_url=server.url)):
            result = sg.evaluate(sg.ZeroShot(TASK), ROWS * 3, metric=sg.metrics.exact_match)
        assert not any(outcome.error for outcome in result.outcomes)
        return time.monotonic() - started

    return round(seconds(0.5) / seconds(0), 2)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:  # Both mostly wait.
        without, with_headers = pool.map(measure, (False, True))
    slowdowns = list(map(slowdown, range(5)))
    at_random = {"median slowdown": statistics.median(slowdowns), "worst": max(slowdowns)}
    result = {"without headers": without, "with headers": with_headers, "at random": at_random}
    record("rate_limit", result)
