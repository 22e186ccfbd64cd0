"""Record how 40 demo sets do on 120 banking77 rows, for `replay`."""

import random
from functools import partial

import dspy
from shared.common import (
    BANKING_LABELS,
    SMALL_MODEL,
    Journal,
    classifying,
    examples_of,
    open_model,
    parser,
    rows,
)
from shared.meter import Meter

import stratagem as sg

SETS, EXAMPLES = 40, 120

args = parser(__doc__, SMALL_MODEL).parse_args()
task, rng = classifying(BANKING_LABELS), random.Random(0)
train = rows(args.data / "banking77" / "train.jsonl")
# A row's id is its line in the file, from 0. The rows that are scored are never demos.
by_label = [[at for at, row in enumerate(train) if row["label"] == name] for name in BANKING_LABELS]
by_label = [rng.sample(ids, len(ids)) for ids in by_label]
each = EXAMPLES // len(BANKING_LABELS)
scored = [ids[turn] for turn in range(each) for ids in by_label]


def demo_set(number):
    """One, two or three demos to a label, grouped by label or with the labels taking turns."""
    groups = [rng.sample(ids[each:], 1 + number % 3) for ids in by_label]
    return [at for group in (zip(*groups, strict=True) if number % 2 else groups) for at in group]


def measure(demos):
    shown, examples = (examples_of(task, [train[at] for at in ids]) for ids in (demos, scored))
    result = sg.evaluate(sg.FewShot(task, demos=shown), examples, metric=sg.metrics.exact_match)
    return {
        "examples": scored,
        "scores": [int(outcome.score) for outcome in result.outcomes],
        "tokens": [outcome.usage.prompt_tokens for outcome in result.outcomes],
    }


dspy.configure(lm=(lm := open_model(args)))
Meter(lm)
table = Journal("outcomes")
for demos in map(demo_set, range(SETS)):
    table.once(partial(measure, demos), demos=demos)
