"""The space of demo sets that Optuna draws on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import dspy

from stratagem.runtime.core.text import text_of
from stratagem.runtime.run.role import Role

if TYPE_CHECKING:
    import optuna

_NEAREST = (4, 8)
_MANY_FIELDS = 8
# A small model does best with the first, and worst shuffled.
_ORDERS = ("by label", "in turns", "by label, reversed")


class Demo(NamedTuple):
    """`label` is that of the example it came from, or a found chain's shape. Else it is empty."""

    label: str
    example: dspy.Example


class _Pick(NamedTuple):
    label: int
    position: int


def turns_of(labels: Iterable[str]) -> list[int]:
    """For each label, how often it has occurred so far. Sorted by this, labels take turns."""
    seen, turns = Counter[str](), list[int]()
    for label in labels:
        seen[label] += 1
        turns.append(seen[label])
    return turns


@dataclass
class DemoSet:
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
        """With a third fewer demos in a prompt. The labels lose theirs in turns."""
        count = self.shown * 2 // 3
        if self.nearest and count:
            return DemoSet(self.demos, count)
        turns = turns_of(demo.label for demo in self.demos)
        kept = sorted(range(len(self.demos)), key=turns.__getitem__)[:count]
        return DemoSet([self.demos[at] for at in sorted(kept)])

    def give_to(self, role: dspy.Predict) -> None:
        role.demos = [demo.example.copy() for demo in self.demos]
        if isinstance(role, Role):
            role.nearest = self.nearest


@dataclass
class DemoPool:
    """The demos that one role may show.

    Attributes:
        groups: The demos, by label.
        own: What the role shows in the program as given.
        may_go_without: Whether to try no demos at all for it.
        answer_fields: How many fields the task's answers have, those of records included.
    """

    role: str
    groups: list[list[Demo]]
    own: DemoSet
    most: int
    can_be_nearest: bool
    may_go_without: bool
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
        sizes = dict.fromkeys(min(size, self.most, total) for size in wanted)
        fixed = [f"{size} fixed" for size in sizes]
        counts = _NEAREST if self.can_be_nearest else ()
        nearest = [f"{k} nearest" for k in counts if k < total and k <= self.most]
        none = ["0 fixed"] if self.may_go_without else []
        if labels > self.most:  # No fixed set could show every label.
            return [*nearest, *fixed, *none]
        # Where there are labels, nearest demos often win, so even a small budget must reach them.
        ahead = 1 if labels > 1 else 2
        return [*fixed[:ahead], *nearest[:1], *fixed[ahead:], *nearest[1:], *none]

    def opening(self, turn: int) -> dict[str, Any]:
        """The parameters of one of the first candidates."""
        return {self.role: self.forms[turn % len(self.forms)], f"{self.role}/order": _ORDERS[0]}

    def propose(self, trial: optuna.Trial) -> DemoSet:
        count, kind = trial.suggest_categorical(self.role, self.forms).split()
        if kind == "nearest":
            return DemoSet(self.demos, int(count))
        # Labels take turns. Each slot is a parameter, so that good demos can be recognised.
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
        if (order := trial.suggest_categorical(f"{self.role}/order", _ORDERS)) != "in turns":
            chosen.sort(key=lambda pick: pick.label, reverse=order != "by label")
        return DemoSet([self.groups[label][at] for label, at in chosen])
