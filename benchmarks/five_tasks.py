"""DemoSearch on five tasks, beside what costs no calls and beside DSPy's optimizers."""

import contextlib
import io
import logging
import random
from functools import cache, partial
from typing import NamedTuple

import cold_start
import dspy
import extracting
import structures
from publishing.searches import five_tasks
from shared.common import (
    GRANITE,
    Journal,
    banking,
    classifying,
    examples_of,
    open_model,
    parser,
    rows,
    shuffled,
)
from shared.meter import Meter
from shared.tasks import WORD_PROBLEM, in_order

import stratagem as sg
from stratagem.optimizers.proposers.demo_sets import MAX_DEMOS
from stratagem.optimizers.proposers.demo_sources import assign_defaults

TRAIN, TEST, NEAREST, FIXED = 100, 120, 8, 16
embedder = cache(sg.local_embedder)


class Task(NamedTuple):
    student: dspy.Module
    metric: object
    train: list
    test: list


def labels(data):
    every = sorted({row["label"] for row in rows(data / "banking77" / "train.jsonl")})
    drawn = sorted(random.Random(1).sample(every, 16))
    task = classifying(drawn)
    train, test = (examples_of(task, banking(data, part, 2, drawn)) for part in ("train", "test"))
    return Task(sg.FewShot(task), sg.metrics.exact_match, train[:TRAIN], test[:TEST])


def slots(data):
    task, train, test = extracting.read(data)
    return Task(sg.FewShot(task), extracting.METRIC, train, test)


def word_problems(data):
    examples = examples_of(WORD_PROBLEM, in_order(data / "svamp" / "test.jsonl"))[400:]
    student = sg.ChainOfThought(WORD_PROBLEM)
    return Task(student, sg.metrics.numeric, examples[:TRAIN], examples[TRAIN:][:TEST])


def bbh(data):
    task, train, _ = structures.read("date_understanding", data)
    listed = examples_of(task, in_order(data / "bbh" / "date_understanding.jsonl"))
    return Task(sg.ChainOfThought(task), sg.metrics.exact_match, train, listed[:100] + listed[230:])


def atlas(data):
    examples = shuffled(cold_start.WORLD.examples)
    agent = cold_start.AGENTS["ReWOO"](cold_start.TASK, tools=cold_start.TOOLS)
    return Task(
        agent, cold_start.METRIC, examples[: cold_start.TRAIN], examples[cold_start.TRAIN :]
    )


def with_embedder(task):
    student = task.student.deepcopy()
    for role in student.predictors():
        role.embedder = embedder()
    return student


def default(task, calls):
    assign_defaults(student := with_embedder(task), task.train, MAX_DEMOS)
    return student


def labeled(task, calls):
    return dspy.LabeledFewShot(k=FIXED).compile(task.student, trainset=task.train)


def knn(task, calls):
    """It bootstraps for each input only where the rows lack a field, such as the reasoning."""
    needed = 0 if isinstance(task.student, sg.FewShot) else 4
    options = {
        "metric": task.metric,
        "max_bootstrapped_demos": needed,
        "max_labeled_demos": NEAREST,
    }
    return dspy.KNNFewShot(NEAREST, task.train, embedder(), **options).compile(task.student)


def mipro(task, calls):
    """Its own split would leave a fifth of the rows to take demos from, too few for 16 labels."""
    search = dspy.MIPROv2(task.metric, auto="light", max_labeled_demos=FIXED, num_threads=1)
    half = len(task.train) // 2
    return search.compile(task.student, trainset=task.train[:half], valset=task.train[half:])


def ours(task, calls):
    search = sg.DemoSearch(task.metric, budget=sg.Budget(calls=calls), storage=":memory:")
    program = search.compile(with_embedder(task), trainset=task.train)
    logging.getLogger(__name__).warning("%s", search.report)
    return program


TASKS = {each.__name__: each for each in (labels, slots, word_problems, bbh, atlas)}
PROGRAMS = {
    "The default": default,
    "LabeledFewShot": labeled,
    "KNNFewShot": knn,
    "MIPROv2": mipro,
    "DemoSearch": ours,
}


def measure(meter, task, compile_, calls):
    with dspy.context(adapter=sg.LeanAdapter()), contextlib.redirect_stdout(io.StringIO()):
        program = compile_(task, calls)
        spent = meter.take()
        result = sg.evaluate(program, task.test, metric=task.metric, concurrency=1)
    if result.score.missing:
        raise next(each.error for each in result.outcomes if each.score is None)
    tokens = round(meter.take()["tokens"] / len(task.test))
    return spent | {
        "tokens_an_input": tokens,
        "scores": [round(o.score, 3) for o in result.outcomes],
    }


def main():
    flags = parser(__doc__, GRANITE)
    flags.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    flags.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    flags.add_argument("--calls", type=int, default=120, help="for each DemoSearch")
    args, journal = flags.parse_args(), Journal("five_tasks")
    logging.getLogger("dspy").setLevel(logging.ERROR)
    dspy.configure(lm=(lm := open_model(args, max_tokens=400, seed=0)))
    meter = Meter(lm)
    meter.shortcut = False
    for name in args.tasks:
        task = TASKS[name](args.data)
        for program in args.only:
            run = partial(measure, meter, task, PROGRAMS[program], args.calls)
            journal.once(run, model=args.model, task=name, program=program)
    print(five_tasks(args.model))


if __name__ == "__main__":
    main()
