"""A Classifier's batch that needs no call, beside the embedder and scikit-learn used directly."""

import time

from shared.common import banking, classifying, examples_of, parser, record, rows
from sklearn.linear_model import LogisticRegression

import stratagem as sg

TRAIN = 1000


def seconds(work):
    started = time.perf_counter()
    work()
    return round(time.perf_counter() - started, 2)


def main():
    flags = parser(__doc__)
    flags.add_argument("-n", type=int, default=10_000, help="texts in the batch")
    args = flags.parse_args()
    listed = rows(args.data / "banking77" / "train.jsonl")[: args.n]
    task = classifying(labels := sorted({row["label"] for row in listed}))
    train = examples_of(task, banking(args.data, "test", labels=labels)[:TRAIN])
    inputs = [{"text": row["text"]} for row in listed]

    embedder = sg.local_embedder()
    regression = LogisticRegression()
    regression.fit(embedder([row.text for row in train]), [row.label for row in train])
    classifier = sg.Classifier(task, demos=train, embedder=embedder)
    classifier.fit()
    times = {
        "directly": seconds(
            lambda: regression.predict_proba(embedder([i["text"] for i in inputs]))
        ),
        "Classifier": seconds(lambda: classifier.batch(inputs, disable_progress_bar=True)),
    }
    ratio = round(times["Classifier"] / times["directly"], 2)
    record("batches", {"n": len(inputs), "seconds": times, "ratio": ratio})


if __name__ == "__main__":
    main()
