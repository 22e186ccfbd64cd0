"""The space of demo sets that Optuna draws on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dspy

from stratagem.runtime.role import Role

if TYPE_CHECKING:
    import optuna

_NEAREST = (4, 8)
_ORDERS = ("by label", "in turns")  # A small model does best with the first, and worst shuffled.
_OPENING = (0, 1, 2, 0)  # Which of its forms each role takes in the first candidates.


@dataclass
class DemoPool:
    """The demos that one role may show, grouped by the label of the example they came from."""

    role: str
    groups: list[list[dspy.Example]]
    most: int
    can_be_nearest: bool

    @property
    def forms(self) -> list[str]:
        """How many demos, and whether fixed or nearest, in the order worth trying."""
        total, labels = sum(map(len, self.groups)), len(self.groups)
        wanted = (3 * labels, 2 * labels, labels) if labels > 1 else (4, 8, 2)
        sizes = dict.fromkeys(min(size, self.most, total) for size in wanted)
        fixed = [f"{size} fixed" for size in sizes]
        nearest = [f"{k} nearest" for k in _NEAREST if k < total and k <= self.most]
        return [*fixed[:2], *nearest * self.can_be_nearest, *fixed[2:]]

    def opening(self, turn: int) -> dict[str, str]:
        """The parameters of one of the first candidates."""
        form = self.forms[turn % len(self.forms)]
        return {self.role: form, f"{self.role}/order": _ORDERS[0]}

    def propose(self, trial: optuna.Trial) -> DemoSet:
        count, kind = trial.suggest_categorical(self.role, self.forms).split()
        if kind == "nearest":
            return DemoSet([demo for group in self.groups for demo in group], int(count))
        # Labels take turns. Each slot is a parameter, so that good demos can be recognised.
        slots = sorted(
            (turn, label) for label, group in enumerate(self.groups) for turn in range(len(group))
        )
        chosen: list[tuple[int, int]] = []
        for turn, label in slots[: int(count)]:
            size = len(self.groups[label])
            at = trial.suggest_categorical(f"{self.role}/{label}/{turn}", range(size))
            while (label, at) in chosen:
                at = (at + 1) % size
            chosen.append((label, at))
        if trial.suggest_categorical(f"{self.role}/order", _ORDERS) == "by label":
            chosen.sort(key=lambda pick: pick[0])
        return DemoSet([self.groups[label][at] for label, at in chosen], None)


@dataclass
class DemoSet:
    demos: list[dspy.Example]
    nearest: int | None

    def __str__(self) -> str:
        if self.nearest:
            return f"the {self.nearest} nearest of {len(self.demos)} demos"
        return f"{len(self.demos)} fixed demos"

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.nearest, tuple(map(id, self.demos))

    def give_to(self, role: dspy.Predict) -> None:
        role.demos = [demo.copy() for demo in self.demos]
        if isinstance(role, Role):
            role.nearest = self.nearest


@contextmanager
def demo_study(pools: list[DemoPool], seed: int) -> Iterator[Any]:
    """A seeded study that tries the likeliest forms of demo set first, and logs nothing."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=len(_OPENING))
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for turn in _OPENING:
            study.enqueue_trial({k: v for pool in pools for k, v in pool.opening(turn).items()})
        yield study
    finally:
        optuna.logging.set_verbosity(verbosity)
