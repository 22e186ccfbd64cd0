"""How often `stratagem status` finds drift in 200 banking77 requests, with and without new intents.

Each stream has its own 16 intents and 160 training rows. Its requests are test rows, of which
either none or a third are of the other 61 intents.
"""

import random
from dataclasses import replace
from statistics import fmean

import dspy
from shared.common import SCRATCH, Journal, parser, record, rows

import stratagem as sg
from stratagem.data.traffic import status
from stratagem.testing import ScriptedModel

LABELS, TRAIN, REQUESTS = 16, 160, 200


def stream(train, test, seed, unseen):
    """Return the training rows, and the requests' texts."""
    rng = random.Random(seed)
    labels = rng.sample(sorted({row["label"] for row in train}), LABELS)
    known = rng.sample([row for row in test if row["label"] in labels], REQUESTS - unseen)
    others = rng.sample([row for row in test if row["label"] not in labels], unseen)
    demos = rng.sample([row for row in train if row["label"] in labels], TRAIN)
    return demos, [row["text"] for row in rng.sample(known + others, REQUESTS)]


def drift_in(demos, texts, embedder):
    program = sg.FewShot("text -> label", demos=demos)
    with dspy.context(lm=ScriptedModel()), sg.RunLog(None) as log:
        version, run = log.register(program), program(text="-").run
        for number, text in enumerate(texts):
            log.add(
                replace(run, id=f"{number:x}", inputs={"text": text}, steps=()), version=version
            )
        return {"drifted": status(log, embedder)[0]["drift"]["drifted"]}


def main():
    flags = parser(__doc__)
    flags.add_argument("--streams", type=int, default=200)
    args, journal = flags.parse_args(), Journal("drift", SCRATCH)
    train, test = (rows(args.data / "banking77" / f"{part}.jsonl") for part in ("train", "test"))

    def share(name, embedder, unseen):
        return fmean(
            journal.once(
                lambda seed=seed: drift_in(*stream(train, test, seed, unseen), embedder),
                features=name,
                unseen=unseen,
                seed=seed,
            )["drifted"]
            for seed in range(args.streams)
        )

    result = {"streams": args.streams}
    for name, embedder in {"MiniLM": sg.local_embedder(), "n-grams": None}.items():
        result[name] = {
            "flagged_without": share(name, embedder, 0),
            "flagged_with_a_third_unseen": share(name, embedder, round(REQUESTS / 3)),
        }
    record("drift", result)


if __name__ == "__main__":
    main()
