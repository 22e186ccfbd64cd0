"""Where demos come from: labelled examples, worked examples, and runs that passed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dspy
import pydantic

from stratagem.data.splitting import Labelling
from stratagem.optimizers.outcome import Outcome, RoleDemo
from stratagem.optimizers.proposers.demo_sets import Demo, DemoPool, DemoSet
from stratagem.optimizers.study import Study
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.media import holds_media
from stratagem.runtime.core.parts import SUBAGENTS, parts_of
from stratagem.runtime.core.record import Result
from stratagem.runtime.core.stop_reason import StopReason
from stratagem.runtime.core.task import is_optional
from stratagem.runtime.core.text import answer_key, text_of, words
from stratagem.runtime.core.writes import call_key
from stratagem.runtime.run.role import Role
from stratagem.runtime.tools.tool import side_effects_of

_BATCH = 4
_MIN_SENTENCE_WORDS = 12
_MAX_PASSES = 4
_SHOWN_WHILE_BOOTSTRAPPING = 3
_ENOUGH_SUCCESSES = 8  # With fewer, the examples that failed are sampled again.

Demos = dict[str, list[Demo]]  # By the role's path.


def gather_pools(
    study: Study,
    program: dspy.Module,
    *,
    traces: Sequence[list[Worked]],
    max_demos: int,
    bootstrap: bool,
) -> list[DemoPool]:
    """Return the pool of demos for each role that has any.

    A labelled example is a demo for a role whose fields it fills. The other roles get bootstrapped
    demos, within the present share of the budget.

    Args:
        traces: Found tool traces, by shape. A shape counts as a label, so that every set shows all
            of them: a few validation examples can't tell that one is missing.
    """
    examples = study.trainset
    label_of = Labelling(examples, study.split.declared)
    roles, given = dict(program.named_predictors()), demos_from_worked(program, study.demos)
    by_shape = {f"shape {at:02}": demos_from_worked(program, own) for at, own in enumerate(traces)}
    own, found, unlabelled = {}, {}, []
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
            unlabelled.append(name)
    if bootstrap and unlabelled and not study.is_private:
        _bootstrap(study, program, {name: found[name] for name in unlabelled}, label_of, max_demos)
    answer_fields = max((_count_fields(dict(each.labels())) for each in examples), default=1)
    return [
        DemoPool(
            role=name,
            groups=_by_label(found[name]),
            own=DemoSet(own[name], getattr(role, "nearest", None)),
            max_demos=max_demos,
            can_be_nearest=isinstance(role, Role) and not _have_media(found[name]),
            may_be_empty=bool(own[name]) or sum(map(bool, found.values())) > 1,
            answer_fields=answer_fields,
        )
        for name, role in roles.items()
        if found[name]
    ]


def _bootstrap(
    study: Study, program: dspy.Module, found: Demos, label_of: Labelling, wanted: int
) -> None:
    """Run the program on training examples, and add the traces of its successes to `found`."""
    roles, passing = dict(program.named_predictors()), study.passing_score
    truncated: Demos = defaultdict(list)  # They serve only where there are no others.
    successes, failures, failed = 0, 0, list(study.trainset)
    for attempt in range(_MAX_PASSES):
        if attempt and successes >= min(wanted, _ENOUGH_SUCCESSES):
            break
        waiting, failed = failed, []
        while waiting and successes < wanted and study.has_budget():
            # The first batch is small even in a wide race, since its successes help the others.
            size = _BATCH * (study.race.width if successes or failures else 1)
            batch, waiting = waiting[:size], waiting[size:]
            teacher = _teacher_program(program, found, study.teacher)
            sample = f"demos {attempt}" if attempt else None
            for outcome in study.evaluate(teacher, batch, mode="demos", sample=sample):
                if outcome.prediction is None or outcome.score is None or outcome.score < passing:
                    failures += 1
                    failed.append(outcome.example)
                    continue
                steps = [*outcome.demos, *_demos_of_stopped_run(teacher, outcome)]
                is_whole = not any(_breaks_off(fields) for _, fields in steps)
                successes += is_whole
                for name, fields in steps:
                    if name in found:
                        demo = Demo(label_of(outcome.example), _demo(roles[name], fields))
                        (found if is_whole else truncated)[name].append(demo)
    for name, demos in found.items():
        demos += [] if demos else truncated[name]
    if failures and not successes and (empty := [name for name in found if not found[name]]):
        study.note(
            "no_demos",
            f"No run of {type(program).__name__} that scored {passing:g} or more gave a demo for "
            f"{', '.join(empty)}. Check the metric, name a stronger teacher, label all of the "
            "role's fields, or give a tool pattern worked examples.",
        )


def find_tool_pattern(program: dspy.Module) -> Pattern | None:
    """The outermost pattern that takes worked examples. It passes them to those inside it."""
    patterns = parts_of(program, Pattern).values()
    return next((p for p in patterns if type(p).demos_from is not Pattern.demos_from), None)


def demos_from_worked(
    program: dspy.Module, worked: list[Worked], *, strict: bool = False
) -> dict[str, list[dspy.Example]]:
    """For each role, the demos that the worked examples give it."""
    names = {id(role): name for name, role in program.named_predictors()}
    pattern, demos = find_tool_pattern(program), defaultdict(list)
    try:
        for example in worked:
            if pattern is None:
                raise InputError("Worked examples are for tool patterns. Put others in trainset.")
            for role, demo in pattern.demos_from(example):
                demos[names.get(id(role), "")].append(demo)
    except InputError:
        if strict:
            raise
    return demos


def _demos_of_stopped_run(program: dspy.Module, outcome: Outcome) -> list[RoleDemo]:
    """Demos from a run that was right but had to be stopped, as it should have gone.

    Without demos, a small model often finds the answer and then goes on calling tools. The role
    that loops leaves no trace in such a run, so no demo would ever show it how to stop.
    """
    out = outcome.prediction
    if not (isinstance(program, Pattern) and isinstance(out, Result)):
        return []
    if out.run.stop_reason == StopReason.FINISHED or not (worked := Worked.from_run(out.run)).steps:
        return []
    traced = {demo.role for demo in outcome.demos}
    made = demos_from_worked(program, [_shortened(worked, side_effects_of(program))])
    return [
        RoleDemo(path, dict(demo)) for path in made if path not in traced for demo in made[path]
    ]


def _shortened(worked: Worked, writers: list[str]) -> Worked:
    """Cut the steps after the first result that is the answer, and the repeats at the end.

    Nothing that had an effect is left out, since the task may have asked for it.
    """
    answers = [answer_key(value) for value in (worked.outputs or {}).values()]
    calls, end, found = set(), 0, False
    for number, step in enumerate(worked.steps, 1):
        result = text_of(step.result)
        if (call := (call_key(step.tool, step.args), result)) not in calls:
            calls.add(call)
            end = number if not found or step.tool in writers else end
        found |= answers in ([answer_key(step.result)], [result])
    return worked.model_copy(update={"steps": worked.steps[:end]})


def _teacher_program(program: dspy.Module, found: Demos, teacher: Any) -> dspy.Module:
    """The program that bootstraps demos. Showing it its first successes leads to more."""
    copy = program.deepcopy()
    for name, role in copy.named_predictors():
        role.lm = teacher or role.lm
        role.demos = role.demos or [
            d.example for d in found.get(name, [])[:_SHOWN_WHILE_BOOTSTRAPPING]
        ]
    return copy


def _breaks_off(fields: dict[str, Any]) -> bool:
    """True if reasoning of some length ends in mid-sentence.

    Such a run was right by luck, and one demo of it teaches a small model to stop at any comma.
    """
    reasoning = str(fields.get("reasoning", "")).rstrip()
    return len(words(reasoning)) >= _MIN_SENTENCE_WORDS and reasoning[-1].isalpha()


def _by_label(demos: Sequence[Demo]) -> list[list[Demo]]:
    """Group the distinct demos by label."""
    groups: dict[str, dict[str, Demo]] = defaultdict(dict)
    for demo in demos:
        groups[demo.label].setdefault(text_of(demo.example), demo)
    return [list(groups[label].values()) for label in sorted(groups)]


def _have_media(demos: Sequence[Demo]) -> bool:
    """True if any holds media, of which the similarity of texts says nothing."""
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
    """Count the values in a record, at any depth. A list counts as its largest item."""
    if isinstance(value, pydantic.BaseModel | dict):
        return sum(map(_count_fields, dict(value).values()))
    if isinstance(value, list):
        return max(map(_count_fields, value), default=1)
    return 1
