"""Scoring an answer with the user's evaluator."""

import copy
import math
from collections.abc import Callable
from typing import Any, SupportsFloat

import dspy

from stratagem.runtime.authoring.task_view import Task
from stratagem.runtime.authoring.unit_tests import UnitTests
from stratagem.runtime.budget import spending
from stratagem.runtime.core.checks import check_number
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.record import Step, Verdict
from stratagem.runtime.core.task import SignatureLike
from stratagem.runtime.core.text import text_of
from stratagem.runtime.run.branches import aside
from stratagem.runtime.run.hooks import Hook, remembered
from stratagem.runtime.run.run import Run
from stratagem.runtime.run.watching import inside

_ROLE = "evaluator"


class Evaluator:
    """An external check on a pattern's answers.

    Args:
        function: `function(inputs, prediction)`, sync or async. It returns a bool, a number, or
            `dspy.Prediction(score=, feedback=)`, with `saw_gold=True` if it knew the right answer,
            and `crashed=True` if the answer failed to run.
        threshold: The lowest score that passes.
    """

    def __init__(self, function: Callable[..., Any], threshold: float = 1.0) -> None:
        check_number("threshold", threshold, least=-math.inf)
        self.threshold = threshold
        self._hook = Hook(_ROLE, function)

    def task_for(self, signature: SignatureLike | dspy.Module) -> Any:
        """Return the task as this evaluator needs it. For `unit_tests`, its code is fenced.

        A module is only checked, since its prompts may have been tuned.
        """
        if not isinstance(tests := self._hook.function, UnitTests):
            return signature
        task = tests.task_for(Task(signature).signature)
        return signature if isinstance(signature, dspy.Module) else task

    async def judge(self, run: Run, answer: dspy.Prediction) -> Verdict:
        """Record and return the verdict. Any model calls that it takes are on the run's budget."""
        inputs = copy.deepcopy(dict(run.inputs))
        prediction = answer.copy(**copy.deepcopy(run.outputs(answer)))
        with spending(context=aside(sample=None), trace=[]) as ledger:
            try:
                with inside(_ROLE):
                    async with ledger.on_time():
                        details = await self._ask(run, inputs, prediction)
            except BaseException:
                if ledger.usage.calls:
                    run.record(Step(role=_ROLE, usage=ledger.usage))
                raise
        score = details["score"]
        verdict = Verdict(
            role=_ROLE,
            usage=ledger.usage,
            score=float(score),
            passed=score if isinstance(score, bool) else float(score) >= self.threshold,
            feedback=details["feedback"],
            saw_gold=details["saw_gold"],
            crashed=details.get("crashed", False),  # A paused run's journal may lack it.
        )
        if verdict.saw_gold:
            ledger.note_gold()
        run.record(verdict)
        return verdict

    async def _ask(self, run: Run, inputs: dict[str, Any], prediction: dspy.Prediction) -> Any:
        if isinstance(tests := self._hook.function, UnitTests):
            return _read(await tests.check(run, inputs, prediction))

        async def ask() -> dict[str, Any]:
            return _read(await self._hook._call(inputs, prediction))

        return await remembered(_ROLE, ask)


def _read(returned: Any) -> dict[str, Any]:
    details = dict(returned) if isinstance(returned, dspy.Prediction) else {"score": returned}
    if not (isinstance(score := details.get("score"), SupportsFloat) and math.isfinite(score)):
        raise InputError(
            f"The evaluator returned {returned!r}. "
            "Return a bool, a number or dspy.Prediction(score=..., feedback=...)."
        )
    return {
        "score": score if isinstance(score, bool) else float(score),
        "feedback": text_of(details.get("feedback") or ""),
        "saw_gold": bool(details.get("saw_gold")),
        "crashed": bool(details.get("crashed")),
    }
