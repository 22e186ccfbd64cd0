"""A compiled Classifier beside its regression alone, on test rows that it never saw."""

from functools import partial

import dspy
from shared.common import (
    GRANITE,
    LARGEST_MODEL,
    Journal,
    banking,
    banking_labels,
    classifying,
    examples_of,
    open_model,
    parser,
    rows,
    scored,
    shuffled,
)
from shared.recording import compiled, recorded

import stratagem as sg
from stratagem.data import tickets
from stratagem.runtime.local.embedder import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER

METRIC, SEED, TRAIN, TEST = sg.metrics.exact_match, 1, 100, 120
SNLI = dspy.Signature(
    "premise, hypothesis -> label", "Say how the hypothesis relates to the premise."
)


def few_banking_labels(count, data):
    labels = banking_labels(data, count)
    train, test = (banking(data, part, SEED, labels) for part in ("train", "test"))
    return classifying(labels), train[:TRAIN], test[:TEST]


def all_banking_labels(data):
    train, test = (shuffled(rows(data / "banking77" / f"{p}.jsonl")) for p in ("train", "test"))
    labels = sorted({row["label"] for row in train})
    five_each = [row for name in labels for row in [r for r in train if r["label"] == name][:5]]
    return classifying(labels), five_each, test[:500]


def chinese_tickets(_data):
    listed = shuffled(tickets("zh"))
    return classifying(sorted({row["label"] for row in listed})), listed[40:], listed[:40]


def snli(data):
    train, test = (rows(data / "snli" / f"{part}.jsonl") for part in ("train", "test"))
    labels = classifying(sorted({row["label"] for row in train})).fields["label"].annotation
    return SNLI.with_updated_fields("label", labels), train, test


# Each with its rows, its model, its embedder and the calls that a compile may make.
RUNS = {
    f"banking77, {count} labels": (
        partial(few_banking_labels, count),
        GRANITE,
        ENGLISH_EMBEDDER,
        100,
    )
    for count in (8, 16)
} | {
    "banking77, 77 labels": (all_banking_labels, GRANITE, ENGLISH_EMBEDDER, 100),
    "SNLI": (snli, GRANITE, ENGLISH_EMBEDDER, 200),
    "tickets, Chinese": (chinese_tickets, LARGEST_MODEL, MULTILINGUAL_EMBEDDER, 100),
}


def measure(name, args):
    read, args.model, embedder, calls = RUNS[name]
    task, *parts = read(args.data)
    train, test = (examples_of(task, part) for part in parts)
    embedder = sg.local_embedder(embedder)
    search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=calls))
    regression = scored(sg.Classifier(task, demos=train, embedder=embedder), test, METRIC)
    with dspy.context(lm=open_model(args)):
        program, found = compiled(search, sg.Classifier(task, embedder=embedder), trainset=train)
        with recorded():
            result = scored(program, test, METRIC) | found
    return result | {"regression": regression["scores"], "model": args.model, "train": len(train)}


def model_alone(name, args):
    """With the four nearest demos, as the classifier shows them."""
    read, args.model, embedder, _ = RUNS[name]
    task, *parts = read(args.data)
    train, test = (examples_of(task, part) for part in parts)
    program = sg.FewShot(task, demos=train, nearest=4, embedder=sg.local_embedder(embedder))
    with dspy.context(lm=open_model(args)):
        return scored(program, test, METRIC)


def main():
    flags = parser(__doc__)
    flags.add_argument("--runs", nargs="+", default=[""], help="how their names begin")
    flags.add_argument("--base-url", help="a server to use in place of the embedded models")
    args, journal = flags.parse_args(), Journal("classifying")
    for name in RUNS:
        if name.startswith(tuple(args.runs)):
            journal.once(partial(measure, name, args), run=name)
            if name == "SNLI":
                journal.once(partial(model_alone, name, args), alone=name)


if __name__ == "__main__":
    main()
