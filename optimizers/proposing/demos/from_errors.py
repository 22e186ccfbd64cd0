"""Proposing the next demo set from the errors of the best one."""

from collections import Counter
from collections.abc import Sequence

import dspy

from stratagem.data.splitting import Labelling
from stratagem.optimizers.proposing.demos.space import Demo, DemoPool, DemoSet, turns_of
from stratagem.optimizers.scoring.running import Outcome
from stratagem.runtime.core.text import text_of
from stratagem.runtime.retrieval.index import Index

_ADDED_AT_ONCE = 2


def completed(pool: DemoPool) -> DemoSet:
    """The role's own demos, and as many again for each label that has none."""
    own = pool.own
    if own.nearest:
        return DemoSet(pool.demos, own.nearest)
    counts = Counter(demo.label for demo in own.demos)
    each = round(len(own.demos) / len(counts)) if counts else 0
    demos = list(own.demos)
    for group in pool.groups:
        if group[0].label not in counts:
            demos += group[:each]
    return DemoSet(_trimmed(demos, max(pool.most, len(own.demos)), Counter()))


def improved(
    pool: DemoPool, best: DemoSet, failures: Sequence[Outcome], label_of: Labelling, attempt: int
) -> DemoSet:
    """Add the demos most like the examples that failed, from the labels that are missed most.

    At the limit on size, the labels that are wrongly given most lose a demo. Those of the labels
    that are missed move towards the input, where a small model heeds them more. A further `attempt`
    on the same set goes on to the next failures.
    """
    if best.nearest or not failures:
        return best
    missed = Counter(label_of(failure.example) for failure in failures)
    given = Counter(label_of(failure.prediction or {}) for failure in failures)
    # Each label's first failure comes before any label's second.
    turns = turns_of(label_of(failure.example) for failure in failures)
    order = sorted(
        range(len(failures)), key=lambda at: (turns[at], -missed[label_of(failures[at].example)])
    )
    examples = [failures[at].example for at in order]

    demos = list(best.demos)
    for at in range(attempt * _ADDED_AT_ONCE, (attempt + 1) * _ADDED_AT_ONCE):
        failed = examples[at % len(examples)]
        label, names = label_of(failed), failed.inputs().keys()
        spare = [demo for demo in pool.demos if label in (demo.label, "") and demo not in demos]
        if spare:
            index = Index([_text(demo.example, names) for demo in spare], loose=True)
            alike = [place for place, demo in enumerate(demos, 1) if demo.label == label]
            nearest = spare[index.ranked(_text(failed, names))[0].position]
            demos.insert(max(alike, default=len(demos)), nearest)
    last = best.demos[-1].label if best.demos else None  # It would lose the most by a move.
    demos.sort(key=lambda demo: (demo.label == last, demo.label in missed))
    given.subtract(missed)
    return DemoSet(_trimmed(demos, pool.most, given))


def _trimmed(demos: list[Demo], most: int, too_often: Counter[str]) -> list[Demo]:
    while len(demos) > most:
        counts = Counter(demo.label for demo in demos)
        label = max(counts, key=lambda each: (counts[each] > 1, too_often[each], counts[each]))
        demos.remove(next(demo for demo in demos if demo.label == label))
        too_often[label] = min(too_often[label] - 1, 0)
    return demos


def _text(example: dspy.Example, names: Sequence[str]) -> str:
    return "\n".join(text_of(example[name]) for name in names if name in example)
