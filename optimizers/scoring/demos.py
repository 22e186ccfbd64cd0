"""The demos that a worked example gives, or a run that was right but had to be stopped."""

from collections import defaultdict

import dspy

from stratagem.optimizers.scoring.running import Outcome, RoleDemo
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.parts import parts_of
from stratagem.runtime.core.record import Result
from stratagem.runtime.core.stop_reason import StopReason
from stratagem.runtime.core.text import answer_key, text_of
from stratagem.runtime.core.writes import call_key
from stratagem.runtime.tools.tool import side_effects_of


def taker_of_worked_examples(program: dspy.Module) -> Pattern | None:
    """The outermost pattern that takes them, since it hands them on to those inside it."""
    patterns = parts_of(program, Pattern).values()
    return next((p for p in patterns if type(p).demos_from is not Pattern.demos_from), None)


def given_demos(
    program: dspy.Module, worked: list[Worked], *, strict: bool = False
) -> dict[str, list[dspy.Example]]:
    """For each role, the demos that the worked examples give it."""
    names = {id(role): name for name, role in program.named_predictors()}
    taker, demos = taker_of_worked_examples(program), defaultdict(list)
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


def demos_of_stopped_run(program: dspy.Module, outcome: Outcome) -> list[RoleDemo]:
    """For the roles that left no trace, the run as it should have gone.

    Without demos, a small model often finds the answer and then goes on calling tools. The role
    that loops leaves no trace in such a run, so no demo would ever show it how to stop.
    """
    out = outcome.prediction
    if not (isinstance(program, Pattern) and isinstance(out, Result)):
        return []
    if out.run.stop_reason == StopReason.FINISHED or not (worked := Worked.from_run(out.run)).steps:
        return []
    traced = {demo.role for demo in outcome.demos}
    made = given_demos(program, [_shortened(worked, side_effects_of(program))])
    return [
        RoleDemo(path, dict(demo)) for path in made if path not in traced for demo in made[path]
    ]


def _shortened(worked: Worked, writers: list[str]) -> Worked:
    """Up to the first result that is the answer, and without the repeats at its end.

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
