"""Where demos come from: labelled examples, worked examples, and runs that passed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dspy
import pydantic

from stratagem.data.splitting import Labelling
from stratagem.optimizers.proposing.demos.space import Demo, DemoPool, DemoSet
from stratagem.optimizers.racing.execution import Purpose
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.demos import given_demos
from stratagem.optimizers.scoring.grades import GOOD_ENOUGH
from stratagem.optimizers.scoring.running import Outcome
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.media import holds_media
from stratagem.runtime.core.parts import SUBAGENTS
from stratagem.runtime.core.task import is_optional
from stratagem.runtime.core.text import text_of, words
from stratagem.runtime.run.role import Role

_BATCH = 4
_A_SENTENCE = 12  # Words.
_PASSES = 4
_SHOWN_MEANWHILE = 3
_ENOUGH_TO_STOP_SAMPLING = 8


def good_enough_for(outcomes: Sequence[Outcome]) -> float:
    """The score that makes a run a demo. It is lower under a metric that none of these satisfy."""
    best = max((outcome.score or 0 for outcome in outcomes), default=0)
    return round(GOOD_ENOUGH * best, 3) if 0 < best < GOOD_ENOUGH else GOOD_ENOUGH


async def gather_pools(
    session: Session,
    program: dspy.Module,
    worked: list[Worked],
    *,
    chains: Sequence[list[Worked]],
    teacher: dspy.BaseLM | None,
    most: int,
    good_enough: float,
    until: float,
    bootstrap: bool = True,
) -> tuple[list[DemoPool], list[str]]:
    """Each role's pool, and the names of the roles that have none because no run passed.

    A labelled example is a demo for a role whose fields it fills. Other roles get the traces of
    runs that scored `good_enough` or more, made until this share of the budget is used, unless
    `bootstrap` is off. `chains` has found chains by shape. A shape counts as a label, so that every
    set shows all of them: a few selection examples can't tell that one is missing.
    """
    examples = session.parts.pool
    label_of = Labelling(examples, session.parts.declared)
    roles, given = dict(program.named_predictors()), given_demos(program, worked)
    by_shape = {f"shape {at:02}": given_demos(program, own) for at, own in enumerate(chains)}
    own, found, lacking = {}, {}, []
    for name, role in roles.items():
        found[name] = [Demo(shape, d) for shape, demos in by_shape.items() for d in demos[name]]
        shape_of = {text_of(demo.example): demo.label for demo in found[name]}
        own[name] = [
            Demo(shape_of.get(text_of(d), label_of(d)), _demo(role, d)) for d in role.demos
        ]
        # A sub-agent does another task, even if its fields have the same names.
        fitting = [] if f"{SUBAGENTS}[" in name else [ex for ex in examples if _fills(role, ex)]
        labelled = [Demo(label_of(ex), _demo(role, ex)) for ex in fitting]
        found[name] += [*own[name], *(Demo(label_of(d), d) for d in given[name]), *labelled]
        if not labelled:
            lacking.append(name)

    session.runs.doing, successes, failures, left = "Collecting demos", 0, 0, list(examples)
    broken_off = defaultdict[str, list[Demo]](list)  # They serve only where there are no others.
    for attempt in range(_PASSES if lacking and bootstrap else 0):
        # Those that failed are sampled again, while successes are scarce.
        if attempt and successes >= min(most, _ENOUGH_TO_STOP_SAMPLING):
            break
        tried, left = left, []
        while tried and successes < most and session.is_open(until):
            # The first batch is small in any race, since its successes help the others.
            size = _BATCH * (session.race.width if successes or failures else 1)
            batch, tried = tried[:size], tried[size:]
            for outcome in await session.runs.run(
                _maker(program, {name: found[name] for name in lacking}, teacher),
                batch,
                purpose=Purpose.DEMOS,
                sample=f"demos {attempt}" if attempt else None,
            ):
                if (outcome.score or 0) < good_enough:
                    failures += 1
                    left.append(outcome.example)
                    continue
                is_whole = not any(_breaks_off(fields) for _, fields in outcome.demos)
                successes += is_whole
                for name, fields in outcome.demos:
                    if name in lacking:
                        demo = Demo(label_of(outcome.example), _demo(roles[name], fields))
                        (found if is_whole else broken_off)[name].append(demo)
    found = {name: demos or broken_off[name] for name, demos in found.items()}

    answer_fields = max((_count_fields(dict(each.labels())) for each in examples), default=1)
    pools = [
        DemoPool(
            role=name,
            groups=_by_label(found[name]),
            own=DemoSet(own[name], getattr(role, "nearest", None)),
            most=most,
            can_be_nearest=isinstance(role, Role) and not _have_media(found[name]),
            may_go_without=bool(own[name]) or sum(map(bool, found.values())) > 1,
            answer_fields=answer_fields,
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


def _breaks_off(fields: dict[str, Any]) -> bool:
    """Whether reasoning of some length ends in a word, with no stop.

    Such a run was right by luck, and one demo of it teaches a small model to stop at any comma.
    """
    reasoning = str(fields.get("reasoning", "")).rstrip()
    return len(words(reasoning)) >= _A_SENTENCE and reasoning[-1].isalpha()


def _by_label(demos: Sequence[Demo]) -> list[list[Demo]]:
    """Each demo once."""
    groups: dict[str, dict[str, Demo]] = defaultdict(dict)
    for demo in demos:
        groups[demo.label].setdefault(text_of(demo.example), demo)
    return [list(groups[label].values()) for label in sorted(groups)]


def _have_media(demos: Sequence[Demo]) -> bool:
    """Likeness is measured on text, so it says nothing of images."""
    return any(holds_media(value) for demo in demos for value in demo.example.values())


def _fills(role: dspy.Predict, example: dspy.Example) -> bool:
    signature = role.signature
    return any(name in example for name in signature.output_fields) and all(
        name in example or is_optional(field) for name, field in signature.fields.items()
    )


def _demo(role: dspy.Predict, values: Any) -> dspy.Example:
    fields = {name: values[name] for name in role.signature.fields if name in values}
    demo: dspy.Example = dspy.Example(fields).with_inputs(*role.signature.input_fields)
    return demo


def _count_fields(value: Any) -> int:
    """The values in a record, at any depth. A list counts as its largest item."""
    if isinstance(value, pydantic.BaseModel | dict):
        return sum(map(_count_fields, dict(value).values()))
    if isinstance(value, list):
        return max(map(_count_fields, value), default=1)
    return 1
