"""Where demos come from, and the space of demo sets that Optuna draws on."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dspy

from stratagem.data.splitting import strata
from stratagem.optimizers.evaluation import Runner
from stratagem.runtime.role import Role
from stratagem.runtime.task import is_optional

if TYPE_CHECKING:
    import optuna

_NEAREST = (4, 8)
_MOST_TO_CHOOSE_FROM = 200
_GOOD_ENOUGH = 0.8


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
        unit = labels if labels > 1 else 4
        sizes = dict.fromkeys(min(unit * each, self.most, total) for each in (2, 3, 1))
        fixed = [f"{size} fixed" for size in sizes]
        nearest = [f"{k} nearest" for k in _NEAREST if self.can_be_nearest and k < total]
        nearest = [form for form in nearest if int(form.split()[0]) <= self.most]
        return [fixed[0], *nearest[:1], *fixed[1:], *nearest[1:]]

    def propose(self, trial: optuna.Trial, seed: int) -> DemoSet:
        count, kind = trial.suggest_categorical(self.role, self.forms).split()
        if kind == "nearest":
            return DemoSet([demo for group in self.groups for demo in group], int(count))
        # Labels take turns. Each slot is a parameter, so that good demos can be recognised.
        chosen: list[dspy.Example] = []
        taken: list[set[int]] = [set() for _ in self.groups]
        while len(chosen) < int(count):
            for label, (group, used) in enumerate(zip(self.groups, taken, strict=True)):
                if len(used) < len(group) and len(chosen) < int(count):
                    slot = f"{self.role}/{label}/{len(used)}"
                    at = trial.suggest_categorical(slot, range(len(group)))
                    while at in used:
                        at = (at + 1) % len(group)
                    used.add(at)
                    chosen.append(group[at])
        random.Random(seed).shuffle(chosen)
        return DemoSet(chosen, None)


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
        return self.nearest, frozenset(map(id, self.demos))

    def give_to(self, role: dspy.Predict) -> None:
        role.demos = [demo.copy() for demo in self.demos]
        if isinstance(role, Role):
            role.nearest = self.nearest


async def gather_pools(
    program: dspy.Module,
    examples: Sequence[dspy.Example],
    *,
    runner: Runner,
    most: int,
    may_run: Callable[[], bool],
) -> tuple[list[DemoPool], list[str]]:
    """Each role's pool, and the names of roles for which no run gave a demo.

    A labelled example is a demo for a role whose fields it fills. Other roles get the traces of
    runs that the metric passed.
    """
    examples = examples[:_MOST_TO_CHOOSE_FROM]
    labelled = list(zip(strata(examples), examples, strict=True))
    roles = dict(program.named_predictors())
    found: dict[int, list[tuple[str, dspy.Example]]] = {
        id(role): [(label, _demo(role, ex)) for label, ex in labelled if _fills(role, ex)]
        for role in roles.values()
    }
    lacking = {key for key, demos in found.items() if not demos}
    successes = 0
    for start in range(0, len(labelled) if lacking else 0, 4):
        if successes >= most or not may_run():
            break
        labels, batch = zip(*labelled[start : start + 4], strict=True)
        for label, outcome in zip(
            labels, await runner.run(program, batch, traced=True), strict=True
        ):
            if (outcome.score or 0) >= _GOOD_ENOUGH:
                successes += 1
                for role, inputs, outputs in outcome.trace:
                    if id(role) in lacking:
                        found[id(role)].append((label, _demo(role, {**inputs, **outputs})))

    pools = []
    for name, role in roles.items():
        groups = defaultdict(list)
        for label, demo in found[id(role)]:
            groups[label].append(demo)
        if groups:
            pools.append(DemoPool(name, list(groups.values()), most, isinstance(role, Role)))
    return pools, [name for name, role in roles.items() if not found[id(role)]]


def _fills(role: dspy.Predict, example: dspy.Example) -> bool:
    signature = role.signature
    return any(name in example for name in signature.output_fields) and all(
        name in example or is_optional(field) for name, field in signature.fields.items()
    )


def _demo(role: dspy.Predict, values: Any) -> dspy.Example:
    fields = {name: values[name] for name in role.signature.fields if name in values}
    demo: dspy.Example = dspy.Example(fields).with_inputs(*role.signature.input_fields)
    return demo
