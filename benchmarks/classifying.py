"""A compiled Classifier beside its regression alone, on test rows that it never saw.
Goes on if interrupted."""

from functools import partial

import dspy
from common import (
    GRANITE,
    LARGEST_MODEL,
    SCRATCH,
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
from compiling import TEST, TRAIN, labels_for

import stratagem as sg
from stratagem.data import tickets
from stratagem.runtime.models.embedded.embedder import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER

METRIC = sg.metrics.exact_match
SNLI = dspy.Signature(
    "premise, hypothesis -> label", "Say how the hypothesis relates to the premise."
)


def few_banking_labels(count, seed, data):
    labels = labels_for(data, count)
    train, test = (banking(data, part, seed, labels) for part in ("train", "test"))
    return classifying(labels), train[:TRAIN], test[:TEST]


def all_banking_labels(data):
    train, test = (shuffled(rows(data / "banking77" / f"{p}.jsonl")) for p in ("train", "test"))
    labels = sorted({row["label"] for row in train})
    five_each = [row for name in labels for row in [r for r in train if r["label"] == name][:5]]
    return classifying(labels), five_each, test[:500]


def bundled_tickets(language, test, _data):
    listed = shuffled(tickets(language))
    return classifying(sorted({row["label"] for row in listed})), listed[test:], listed[:test]


def crosswoz(data):
    train, test = (rows(data / "crosswoz_zh" / f"{part}.jsonl") for part in ("train", "test"))
    return classifying(sorted({row["label"] for row in train})), train, test


def snli(data):
    train, test = (rows(data / "snli" / f"{part}.jsonl") for part in ("train", "test"))
    labels = classifying(sorted({row["label"] for row in train})).fields["label"].annotation
    return SNLI.with_updated_fields("label", labels), train, test


# Each with its rows, its model, its embedder and the calls that a compile may make.
RUNS = {
    f"banking77, {count} labels, seed {seed}": (
        partial(few_banking_labels, count, seed),
        GRANITE,
        ENGLISH_EMBEDDER,
        100,
    )
    for count in (8, 16)
    for seed in (0, 1)
} | {
    "banking77, 77 labels": (all_banking_labels, GRANITE, ENGLISH_EMBEDDER, 100),
    "SNLI": (snli, GRANITE, ENGLISH_EMBEDDER, 200),
    "tickets, English": (partial(bundled_tickets, "en", 60), LARGEST_MODEL, ENGLISH_EMBEDDER, 100),
    "tickets, Chinese": (
        partial(bundled_tickets, "zh", 40),
        LARGEST_MODEL,
        MULTILINGUAL_EMBEDDER,
        100,
    ),
    "CrossWOZ": (crosswoz, LARGEST_MODEL, MULTILINGUAL_EMBEDDER, 100),
}


def measure(name, args):
    read, args.model, embedder, calls = RUNS[name]
    task, *parts = read(args.data)
    train, test = (examples_of(task, part) for part in parts)
    embedder = sg.local_embedder(embedder)
    search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=calls), storage=SCRATCH / "searches.db")
    regression = scored(sg.Classifier(task, demos=train, embedder=embedder), test, METRIC)
    with dspy.context(lm=open_model(args)):
        program = search.compile(sg.Classifier(task, embedder=embedder), trainset=train)
        print(search.report)
        result = scored(program, test, METRIC)
    return result | {
        "regression": regression["scores"],
        "model": args.model,
        "train": len(train),
        "calls_to_compile": search.report.usage.calls,
        "chosen": search.report.chosen,
    }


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
    SCRATCH.mkdir(parents=True, exist_ok=True)
    for name in RUNS:
        if name.startswith(tuple(args.runs)):
            journal.once(partial(measure, name, args), run=name)
            if name == "SNLI":
                journal.once(partial(model_alone, name, args), alone=name)


if __name__ == "__main__":
    main()
