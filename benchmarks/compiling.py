"""DemoSearch against DSPy's optimizers on banking77."""

import contextlib
import io
import logging
import random
from functools import partial

import dspy
from shared.common import (
    BANKING_LABELS,
    SMALL_MODEL,
    Journal,
    banking,
    classifying,
    examples_of,
    open_model,
    parser,
    rows,
    scored,
    shuffled,
)
from shared.meter import Meter

import stratagem as sg

TRAIN, TEST = 100, 120
DEMOS = 24  # As many as our largest candidate has.
METRIC = sg.metrics.exact_match
THEIR_OPTIONS = {"metric": METRIC, "max_labeled_demos": DEMOS, "num_threads": 1}
OURS, MIPRO, THEIR_ADAPTER = "DemoSearch", "MIPROv2", "LabeledFewShot, JSONAdapter"


def labels_for(data, count):
    if count == len(BANKING_LABELS):
        return BANKING_LABELS
    every = sorted({row["label"] for row in rows(data / "banking77" / "train.jsonl")})
    return sorted(random.Random(0).sample(every, count))


def labeled(task, train, seed):
    return dspy.LabeledFewShot(k=DEMOS).compile(dspy.Predict(task), trainset=shuffled(train, seed))


def random_search(task, train, seed):
    search = dspy.BootstrapFewShotWithRandomSearch(num_candidate_programs=6, **THEIR_OPTIONS)
    return search.compile(dspy.Predict(task), **halves(train))


def mipro(task, train, seed):
    search = dspy.MIPROv2(auto="light", seed=seed, **THEIR_OPTIONS)
    return search.compile(dspy.Predict(task), **halves(train))


def halves(train):
    """MIPROv2's own split would leave 20 examples to take demos from, too few for 16 labels."""
    return {"trainset": train[: TRAIN // 2], "valset": train[TRAIN // 2 :]}


def ours(task, train, seed, calls):
    search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=calls), seed=seed, storage=":memory:")
    return search.compile(sg.FewShot(task), trainset=train)


def measure(meter, compile_, test, adapter):
    with dspy.context(adapter=adapter), contextlib.redirect_stdout(io.StringIO()):
        program = compile_()
        spent = meter.take()
        scores = scored(program, test, METRIC)["scores"]
    (role,) = program.predictors()
    return {
        "demos": getattr(role, "nearest", None) or len(role.demos),
        "nearest": bool(getattr(role, "nearest", None)),
        **spent,
        "tokens_an_input": round(meter.take()["tokens"] / len(test)),
        "scores": scores,
    }


def main():
    flags = parser(__doc__, SMALL_MODEL)
    flags.add_argument("--labels", type=int, nargs="+", default=[8, 16])
    flags.add_argument("--seeds", type=int, nargs="+", default=[1])
    flags.add_argument("--peers-only", action="store_true")
    args = flags.parse_args()
    logging.getLogger("dspy").setLevel(logging.ERROR)
    dspy.configure(lm=(lm := open_model(args, max_tokens=300)))
    meter, journal = Meter(lm), Journal("compiling")

    def line(labels, seed, name, optimizer):
        task = classifying(labels)
        train, test = (
            examples_of(task, banking(args.data, part, seed, labels)[:count])
            for part, count in (("train", TRAIN), ("test", TEST))
        )
        adapter = dspy.JSONAdapter() if name == THEIR_ADAPTER else sg.LeanAdapter()
        meter.shortcut = lm.embedded and name != THEIR_ADAPTER
        work = partial(measure, meter, partial(optimizer, task, train, seed), test, adapter)
        return journal.once(work, model=args.model, labels=len(labels), seed=seed, optimizer=name)

    for seed in args.seeds:
        for count in args.labels:
            run = partial(line, labels_for(args.data, count), seed)
            run("LabeledFewShot", labeled)
            calls = run(MIPRO, mipro)["calls"] // 4
            run("BootstrapFewShotWithRandomSearch", random_search)
            run(THEIR_ADAPTER, labeled)
            if not args.peers_only:
                run(OURS, partial(ours, calls=calls))


if __name__ == "__main__":
    main()
