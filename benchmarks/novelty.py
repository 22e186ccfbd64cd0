"""How often a Classifier marks off-topic texts, other intents and its own intents unsure."""

from statistics import fmean

import dspy
from shared.common import (
    banking,
    banking_labels,
    classifying,
    examples_of,
    parser,
    record,
    rows,
    shuffled,
)

import stratagem as sg

LABELS, TRAIN, OTHERS = 16, 160, 600


def shares(program, texts):
    """`newly_unsure` are those that the probability of the answer alone would have left sure."""
    inputs = [dspy.Example(text=text).with_inputs("text") for text in texts]
    runs = [out.run for out in program.batch(inputs, num_threads=1, disable_progress_bar=True)]
    were_sure = [max(run.probabilities.values()) >= 0.8 for run in runs]
    newly = [run.unsure and was_sure for run, was_sure in zip(runs, were_sure, strict=True)]
    return {
        "n": len(runs),
        "unsure": round(fmean(run.unsure for run in runs), 3),
        "novel": round(fmean(run.confidence == 0 for run in runs), 3),
        "newly_unsure": round(fmean(newly), 3),
    }


def main():
    data = parser(__doc__).parse_args().data
    labels = banking_labels(data, LABELS)
    task, test = classifying(labels), shuffled(rows(data / "banking77" / "test.jsonl"))
    train = examples_of(task, banking(data, "train", labels=labels)[:TRAIN])
    texts = {
        "in scope": [row["text"] for row in test if row["label"] in labels],
        "other intents": [row["text"] for row in test if row["label"] not in labels][:OTHERS],
        "off topic": sorted({row["premise"] for row in rows(data / "snli" / "test.jsonl")}),
    }
    result = {"labels": LABELS, "train": TRAIN}
    for name, embedder in {"MiniLM": sg.local_embedder(), "n-grams": None}.items():
        search = sg.DemoSearch(sg.metrics.exact_match)  # With no model, it makes no calls.
        program = search.compile(sg.Classifier(task, embedder=embedder), trainset=train)
        result[name] = {kind: shares(program, listed) for kind, listed in texts.items()}
    record("novelty", result)


if __name__ == "__main__":
    main()
