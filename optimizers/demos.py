"""Where demos come from: labelled examples, worked examples, and runs that passed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import dspy

from stratagem.data.splitting import strata
from stratagem.optimizers.demo_space import DemoPool
from stratagem.optimizers.running import Runner
from stratagem.runtime.errors import InputError
from stratagem.runtime.pattern import Pattern
from stratagem.runtime.role import Role
from stratagem.runtime.task import is_optional
from stratagem.runtime.worked import Worked

_MOST_TO_CHOOSE_FROM = 200
_GOOD_ENOUGH = 0.8


def given_demos(program: dspy.Module, worked: list[Worked]) -> dict[str, list[dspy.Example]]:
    """For each role, the demos that it has and those that the worked examples give it."""
    names = {id(role): name for name, role in program.named_predictors()}
    demos = {name: list(map(dspy.Example, role.demos)) for name, role in program.named_predictors()}
    patterns = (pattern for _, pattern in program.named_sub_modules(type_=Pattern))
    # The outermost that takes them, since it hands them on to those inside it.
    taker = next((p for p in patterns if type(p).demos_from is not Pattern.demos_from), None)
    for example in worked:
        if taker is None:
            raise InputError("Worked examples are for tool patterns. Put others in trainset.")
        for role, demo in taker.demos_from(example):
            if id(role) in names:
                demos[names[id(role)]].append(demo)
    return demos


async def gather_pools(
    program: dspy.Module,
    examples: Sequence[dspy.Example],
    given: dict[str, list[dspy.Example]],
    *,
    runner: Runner,
    most: int,
    may_run: Callable[[], bool],
) -> tuple[list[DemoPool], list[str]]:
    """Each role's pool, and the names of the roles that have none because no run passed.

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
    for name, role in roles.items():
        if id(role) in lacking:
            found[id(role)] = [("", demo) for demo in given[name]]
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
            pools.append(
                DemoPool(
                    name, [groups[label] for label in sorted(groups)], most, isinstance(role, Role)
                )
            )
    return pools, [name for name, role in roles.items() if not (found[id(role)] or successes)]


def _fills(role: dspy.Predict, example: dspy.Example) -> bool:
    signature = role.signature
    return any(name in example for name in signature.output_fields) and all(
        name in example or is_optional(field) for name, field in signature.fields.items()
    )


def _demo(role: dspy.Predict, values: Any) -> dspy.Example:
    fields = {name: values[name] for name in role.signature.fields if name in values}
    demo: dspy.Example = dspy.Example(fields).with_inputs(*role.signature.input_fields)
    return demo
