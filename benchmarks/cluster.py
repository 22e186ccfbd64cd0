"""A CPU-heavy metric on one Dask worker and on two, and what each run costs the driver."""

import json
import multiprocessing
import time

import distributed
import dspy
from shared.common import record
from shared.scripted_server import ScriptedServer

import stratagem as sg

HEAVY_RUNS, LIGHT_RUNS, METRIC_SECONDS = 40, 400, 0.25
PROGRAM = sg.ZeroShot("question -> answer")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None}


def heavy(example, prediction):
    until = time.thread_time() + METRIC_SECONDS
    while time.thread_time() < until:
        sum(range(1000))
    return True


def serve(urls):
    server = ScriptedServer()
    server.script = lambda body: ({"content": json.dumps({"answer": "ok"})}, 0)
    urls.put(server.url)
    time.sleep(3600)


def seconds(client, metric, runs):
    """On the clock, and of this process's CPU. It is the driver, and holds the scheduler too."""
    rows = [
        dspy.Example(question=f"{n}?", answer="ok").with_inputs("question") for n in range(runs)
    ]
    sg.evaluate(PROGRAM, rows[:8], metric=sg.metrics.exact_match, executor=client)  # For imports.
    clock, cpu = time.perf_counter(), time.process_time()
    assert sg.evaluate(PROGRAM, rows, metric=metric, executor=client).score.n == runs
    return time.perf_counter() - clock, time.process_time() - cpu


def main():
    server = multiprocessing.Process(target=serve, args=(urls := multiprocessing.Queue(),))
    server.start()
    try:
        dspy.configure(lm=sg.connect("m", base_url=urls.get()))
        heavy_seconds = []
        for workers in (1, 2):
            with (
                distributed.LocalCluster(
                    n_workers=workers, threads_per_worker=2, **LOOPBACK
                ) as cluster,
                distributed.Client(cluster) as client,
            ):
                heavy_seconds.append(seconds(client, heavy, HEAVY_RUNS)[0])
                _, cpu = seconds(client, sg.metrics.exact_match, LIGHT_RUNS)
    finally:
        server.terminate()
    record(
        "cluster",
        {
            "seconds on one worker and on two": [round(each, 1) for each in heavy_seconds],
            "ratio": round(heavy_seconds[0] / heavy_seconds[1], 2),
            "ms of CPU a run, for the driver and the scheduler": round(1000 * cpu / LIGHT_RUNS, 1),
        },
    )


if __name__ == "__main__":
    main()
