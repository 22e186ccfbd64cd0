"""Record how 40 demo sets do on 120 banking77 rows, for `replay.py`. Goes on if interrupted."""

import json
import random
from typing import Literal

import dspy
from common import BANKING_LABELS, RESULTS, SMALL_MODEL, open_model, parser, rows

import stratagem as sg

SETS, EXAMPLES = 40, 120
TABLE = RESULTS / "outcomes.jsonl"

args = parser(__doc__, SMALL_MODEL).parse_args()
train = rows(args.data / "banking77" / "train.jsonl")
rng = random.Random(0)
# A row's id is its line in the file, from 0. The rows that are scored are never demos.
by_label = [[at for at, row in enumerate(train) if row["label"] == name] for name in BANKING_LABELS]
by_label = [rng.sample(ids, len(ids)) for ids in by_label]
each = EXAMPLES // len(BANKING_LABELS)
scored = [ids[turn] for turn in range(each) for ids in by_label]


def demo_set(number):
    """One, two or three demos to a label, grouped by label or with the labels taking turns."""
    groups = [rng.sample(ids[each:], 1 + number % 3) for ids in by_label]
    return [at for group in (zip(*groups, strict=True) if number % 2 else groups) for at in group]


def example(at):
    return dspy.Example(text=train[at]["text"], label=train[at]["label"]).with_inputs("text")


task = dspy.Signature("text -> label").with_updated_fields("label", type_=Literal[BANKING_LABELS])
sets = [demo_set(number) for number in range(SETS)]
done = len(rows(TABLE)) if TABLE.exists() else 0
dspy.configure(lm=open_model(args))
for demos in sets[done:]:
    program = sg.FewShot(task, demos=map(example, demos))
    result = sg.evaluate(program, map(example, scored), metric=sg.metrics.exact_match)
    line = {
        "demos": demos,
        "examples": scored,
        "scores": [outcome.score and int(outcome.score) for outcome in result.outcomes],
        "tokens": [outcome.usage.tokens for outcome in result.outcomes],
    }
    with TABLE.open("a") as file:
        print(json.dumps(line, separators=(",", ":")), file=file)
    print(len(demos), "demos:", result.score, flush=True)
