"""Demos from a run that was right, but had to be stopped.

Without demos, a small model often finds the answer and then goes on calling tools. The role that
loops leaves no trace in such a run, so no demo would ever show it how to stop.
"""

from typing import Any

import dspy

from stratagem.optimizers.demos.sources import given_demos
from stratagem.optimizers.running import Outcome
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.common.record import FINISHED, Result
from stratagem.runtime.common.text import answer_key, text_of
from stratagem.runtime.context.writes import call_key
from stratagem.runtime.tools.tool import side_effects_of


def salvaged(program: dspy.Module, outcome: Outcome) -> list[tuple[str, dict[str, Any]]]:
    """For the roles that left no trace, the run as it should have gone."""
    out = outcome.prediction
    if not (isinstance(program, Pattern) and isinstance(out, Result)):
        return []
    if out.run.stop_reason == FINISHED or not (worked := Worked.from_run(out.run)).steps:
        return []
    traced = {path for path, _ in outcome.demos}
    made = given_demos(program, [_shortened(worked, side_effects_of(program))])
    return [(path, dict(demo)) for path in made if path not in traced for demo in made[path]]


def _shortened(worked: Worked, writers: list[str]) -> Worked:
    """Up to the first result that is the answer, and without the repeats at its end.

    Nothing that had an effect is left out, since the task may have asked for it.
    """
    answers = [answer_key(value) for value in (worked.outputs or {}).values()]
    calls, end, found = set(), 0, False
    for number, step in enumerate(worked.steps, 1):
        if (call := (call_key(step.tool, step.args), text_of(step.result))) not in calls:
            calls.add(call)
            end = number if not found or step.tool in writers else end
        found |= answers in ([answer_key(step.result)], [call[1]])
    return worked.model_copy(update={"steps": worked.steps[:end]})
