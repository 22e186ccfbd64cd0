"""Sets of demos: the space that Optuna draws them from, and changing one to suit its errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import dspy

from stratagem.data.splitting import Labelling
from stratagem.optimizers.outcome import Outcome
from stratagem.runtime.core.text import text_of
from stratagem.runtime.retrieval.index import Index
from stratagem.runtime.run.role import Role

if TYPE_CHECKING:
    import optuna

MAX_DEMOS = 24  # The default.
_NEAREST = (4, 8)
_MANY_FIELDS = 8
_ADDED_AT_ONCE = 2
# A small model does best with the first, and worst shuffled.
_ORDERS = ("by label", "interleaved", "by label, reversed")


class Demo(NamedTuple):
    """A demo, with the label of its example or the shape of its tool trace, if it has either."""

    label: str
    example: dspy.Example


class _Pick(NamedTuple):
    label: int
    position: int


def occurrence_numbers(labels: Iterable[str]) -> list[int]:
    """Number each label's occurrences from 1. Sorting by that interleaves the labels."""
    seen, turns = Counter[str](), list[int]()
    for label in labels:
        seen[label] += 1
        turns.append(seen[label])
    return turns


@dataclass
class DemoSet:
    """A role's demos. It shows them all, or the `nearest` so many to each input."""

    demos: list[Demo]
    nearest: int | None = None

    def __str__(self) -> str:
        if self.nearest:
            return f"the {self.nearest} nearest of {len(self.demos)} demos"
        return f"{len(self.demos)} fixed demos" if self.demos else "no demos"

    @property
    def size(self) -> float:
        """About how many characters it adds to a prompt."""
        whole = sum(len(text_of(demo.example)) for demo in self.demos)
        return whole * min((self.nearest or 1e9) / max(len(self.demos), 1), 1)

    @property
    def shown(self) -> int:
        return min(self.nearest or len(self.demos), len(self.demos))

    def shortened(self) -> DemoSet:
        """A set with a third fewer demos in a prompt, taken evenly from the labels."""
        count = self.shown * 2 // 3
        if self.nearest and count:
            return DemoSet(self.demos, count)
        turns = occurrence_numbers(demo.label for demo in self.demos)
        kept = sorted(range(len(self.demos)), key=turns.__getitem__)[:count]
        return DemoSet([self.demos[at] for at in sorted(kept)])

    def assign_to(self, role: dspy.Predict) -> None:
        role.demos = [demo.example.copy() for demo in self.demos]
        if isinstance(role, Role):
            role.nearest = self.nearest


@dataclass
class DemoPool:
    """The demos that one role may show.

    Attributes:
        groups: The demos, by label.
        own: What the role shows in the baseline.
        may_be_empty: Whether to try no demos at all for it.
        answer_fields: How many fields the task's answers have, those of records included.
    """

    role: str
    groups: list[list[Demo]]
    own: DemoSet
    max_demos: int
    can_be_nearest: bool
    may_be_empty: bool
    answer_fields: int

    @property
    def demos(self) -> list[Demo]:
        return [demo for group in self.groups for demo in group]

    @property
    def forms(self) -> list[str]:
        """How many demos, and whether fixed or nearest, in the order worth trying."""
        total, labels = len(self.demos), len(self.groups)
        if labels > 1:
            wanted = (3 * labels, 2 * labels, labels)
        elif self.answer_fields > _MANY_FIELDS:  # A few demos would leave some fields unshown.
            wanted = (16, 8, 4)
        else:
            wanted = (4, 8, 2)
        sizes = dict.fromkeys(min(size, self.max_demos, total) for size in wanted)
        fixed = [f"{size} fixed" for size in sizes]
        counts = _NEAREST if self.can_be_nearest else ()
        nearest = [f"{k} nearest" for k in counts if k < total and k <= self.max_demos]
        none = ["0 fixed"] if self.may_be_empty else []
        if labels > self.max_demos:  # No fixed set could show every label.
            return [*nearest, *fixed, *none]
        # Where there are labels, nearest demos often win, so even a small budget must reach them.
        ahead = 1 if labels > 1 else 2
        return [*fixed[:ahead], *nearest[:1], *fixed[ahead:], *nearest[1:], *none]

    def initial(self, turn: int) -> dict[str, Any]:
        """The parameters of one of the first candidates, before Optuna samples any."""
        return {self.role: self.forms[turn % len(self.forms)], f"{self.role}/order": _ORDERS[0]}

    def propose(self, trial: optuna.Trial) -> DemoSet:
        count, kind = trial.suggest_categorical(self.role, self.forms).split()
        if kind == "nearest":
            return DemoSet(self.demos, int(count))
        # Labels are interleaved. Each slot is a parameter, so that good demos can be recognised.
        slots = sorted(
            (turn, label) for label, group in enumerate(self.groups) for turn in range(len(group))
        )
        chosen: list[_Pick] = []
        for turn, label in slots[: int(count)]:
            size = len(self.groups[label])
            at = trial.suggest_categorical(f"{self.role}/{label}/{turn}", range(size))
            while _Pick(label, at) in chosen:
                at = (at + 1) % size
            chosen.append(_Pick(label, at))
        if (order := trial.suggest_categorical(f"{self.role}/order", _ORDERS)) != "interleaved":
            chosen.sort(key=lambda pick: pick.label, reverse=order != "by label")
        return DemoSet([self.groups[label][at] for label, at in chosen])


def with_new_labels(pool: DemoPool) -> DemoSet:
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
    return DemoSet(_trimmed(demos, max(pool.max_demos, len(own.demos)), Counter()))


def adapted_to_errors(
    pool: DemoPool, best: DemoSet, failures: Sequence[Outcome], label_of: Labelling, attempt: int
) -> DemoSet:
    """Add the demos most like the examples that failed, from the labels that are missed most.

    At the limit on size, the labels that are wrongly given most lose a demo. Those of the labels
    that are missed move towards the input, where a small model follows them more. A further
    `attempt` on the same set takes the next failures.
    """
    if best.nearest or not failures:
        return best
    missed = Counter(label_of(failure.example) for failure in failures)
    given = Counter(label_of(failure.prediction or {}) for failure in failures)
    # Each label's first failure comes before any label's second.
    turns = occurrence_numbers(label_of(failure.example) for failure in failures)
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
    return DemoSet(_trimmed(demos, pool.max_demos, given))


def _trimmed(demos: list[Demo], limit: int, too_often: Counter[str]) -> list[Demo]:
    while len(demos) > limit:
        counts = Counter(demo.label for demo in demos)
        label = max(counts, key=lambda each: (counts[each] > 1, too_often[each], counts[each]))
        demos.remove(next(demo for demo in demos if demo.label == label))
        too_often[label] = min(too_often[label] - 1, 0)
    return demos


def _text(example: dspy.Example, names: Sequence[str]) -> str:
    return "\n".join(text_of(example[name]) for name in names if name in example)
