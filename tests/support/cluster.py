"""A Dask cluster of worker processes on loopback, and things for them to run."""

import os
import time
from contextlib import contextmanager

import dask
import distributed

import stratagem as sg


@contextmanager
def cluster(workers=2, threads=2):
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        dask.config.set({"distributed.scheduler.http.routes": []}),
        distributed.LocalCluster(
            n_workers=workers, threads_per_worker=threads, memory_limit=0, **options
        ) as running,
        distributed.Client(running, set_as_default=False) as client,
    ):
        yield client


def where(example, prediction):
    """A metric whose feedback is the process that it ran in."""
    import dspy

    score = sg.metrics.exact_match(example, prediction)
    return dspy.Prediction(score=score, feedback=str(os.getpid()))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
