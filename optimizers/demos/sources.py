"""Where demos come from: labelled examples, worked examples, old programs, and runs that passed."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import dspy

from stratagem.data.splitting import Labelling
from stratagem.optimizers.demos.space import Demo, DemoPool, DemoSet
from stratagem.optimizers.search.preparing import discoverers
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.parts import parts_of, roles_of
from stratagem.runtime.common.task import checked_demo, is_optional, own_instructions
from stratagem.runtime.run.role import Role

if TYPE_CHECKING:
    from stratagem.optimizers.search.session import Session

logger = logging.getLogger(__name__)

GOOD_ENOUGH = 0.8
_MOST_TO_CHOOSE_FROM = 200
_BATCH = 4
_PASSES = 4
_SHOWN_MEANWHILE = 3
_ENOUGH_TO_STOP_SAMPLING = 8


def carry_over(old: dspy.Module, new: dspy.Module) -> None:
    """Give each role the demos of its namesake that still fit, and any instructions it lacks."""
    if not isinstance(old, dspy.Module):
        raise InputError(f"start must be a program, as load returns, not {old!r}.")
    before, now = (roles_of(each) for each in (old, new))
    if not (shared := [path for path in now if path in before]):
        raise InputError(
            "The program to start from has none of the student's roles. Use its pattern."
        )
    for path in shared:
        role, namesake = now[path], before[path]
        role.demos = list(filter(None, (_fitting(role, demo) for demo in namesake.demos)))
        if dropped := len(namesake.demos) - len(role.demos):
            logger.warning("%d demos of %s no longer fit, and are left out.", dropped, path)
        if isinstance(role, Role) and isinstance(namesake, Role):
            role.nearest, role.embedder = namesake.nearest, role.embedder or namesake.embedder
        if (said := own_instructions(namesake.signature)) and not own_instructions(role.signature):
            role.signature = role.signature.with_instructions(said)
    for path, part in discoverers(new).items():
        part.structure = part.structure or getattr(discoverers(old).get(path), "structure", None)


def given_demos(
    program: dspy.Module, worked: list[Worked], *, strict: bool = False
) -> dict[str, list[dspy.Example]]:
    """For each role, the demos that the worked examples give it."""
    names = {id(role): name for name, role in program.named_predictors()}
    patterns = (pattern for pattern in parts_of(program, Pattern).values())
    # The outermost that takes them, since it hands them on to those inside it.
    taker = next((p for p in patterns if type(p).demos_from is not Pattern.demos_from), None)
    demos = defaultdict(list)
    try:
        for example in worked:
            if taker is None:
                raise InputError("Worked examples are for tool patterns. Put others in trainset.")
            for role, demo in taker.demos_from(example):
                demos[names.get(id(role), "")].append(demo)
    except InputError:
        if strict:
            raise
    return demos


async def gather_pools(
    session: Session,
    program: dspy.Module,
    worked: list[Worked],
    *,
    teacher: dspy.BaseLM | None,
    most: int,
    until: float,
) -> tuple[list[DemoPool], list[str]]:
    """Each role's pool, and the names of the roles that have none because no run passed.

    A labelled example is a demo for a role whose fields it fills. Other roles get the traces of
    runs that the metric passed, made until this share of the budget is used.
    """
    examples, label_of = session.parts.pool[:_MOST_TO_CHOOSE_FROM], Labelling(session.parts.pool)
    roles, given = dict(program.named_predictors()), given_demos(program, worked)
    own, found, lacking = {}, {}, []
    for name, role in roles.items():
        own[name] = [Demo(label_of(demo), _demo(role, demo)) for demo in role.demos]
        labelled = [Demo(label_of(ex), _demo(role, ex)) for ex in examples if _fills(role, ex)]
        found[name] = [*own[name], *(Demo(label_of(d), d) for d in given[name]), *labelled]
        lacking += [name] * (not labelled)

    session.doing, successes, failures, left = "Collecting demos", 0, 0, list(examples)
    for attempt in range(_PASSES if lacking else 0):
        # Those that failed are sampled again, while successes are scarce.
        if attempt and successes >= min(most, _ENOUGH_TO_STOP_SAMPLING):
            break
        tried, left = left, []
        for start in range(0, len(tried), _BATCH):
            if successes >= most or not session.is_open(until):
                break
            for outcome in await session.bench.run(
                _maker(program, {name: found[name] for name in lacking}, teacher),
                tried[start : start + _BATCH],
                purpose="demos",
                sample=f"demos {attempt}" if attempt else None,
            ):
                passed = (outcome.score or 0) >= GOOD_ENOUGH
                successes, failures = successes + passed, failures + (not passed)
                left += [outcome.example] * (not passed)
                for name, fields in outcome.demos if passed else ():
                    if name in lacking:
                        found[name].append(
                            Demo(label_of(outcome.example), _demo(roles[name], fields))
                        )

    pools = [
        DemoPool(
            role=name,
            groups=_by_label(found[name]),
            own=DemoSet(own[name], getattr(role, "nearest", None)),
            most=most,
            can_be_nearest=isinstance(role, Role),
            may_go_without=bool(own[name]) or sum(map(bool, found.values())) > 1,
        )
        for name, role in roles.items()
        if found[name]
    ]
    return pools, [name for name in roles if failures and not (found[name] or successes)]


def _maker(program: dspy.Module, found: dict[str, list[Demo]], teacher: Any) -> dspy.Module:
    """The program that makes demos. It is shown its first successes, which bring on more."""
    maker = program.deepcopy()
    for name, role in maker.named_predictors():
        role.lm = teacher or role.lm
        role.demos = role.demos or [d.example for d in found.get(name, [])[:_SHOWN_MEANWHILE]]
    return maker


def _by_label(demos: Sequence[Demo]) -> list[list[Demo]]:
    groups: dict[str, list[Demo]] = defaultdict(list)
    for demo in demos:
        if demo not in groups[demo.label]:
            groups[demo.label].append(demo)
    return [groups[label] for label in sorted(groups)]


def _fills(role: dspy.Predict, example: dspy.Example) -> bool:
    signature = role.signature
    return any(name in example for name in signature.output_fields) and all(
        name in example or is_optional(field) for name, field in signature.fields.items()
    )


def _fitting(role: dspy.Predict, demo: Any) -> dspy.Example | None:
    try:
        return checked_demo(role.signature, demo, "It")
    except InputError:
        return None


def _demo(role: dspy.Predict, values: Any) -> dspy.Example:
    fields = {name: values[name] for name in role.signature.fields if name in values}
    demo: dspy.Example = dspy.Example(fields).with_inputs(*role.signature.input_fields)
    return demo
