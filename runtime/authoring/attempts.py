"""Making, judging and ranking the attempts of a pattern that retries."""

from dataclasses import dataclass, replace
from typing import Any

import dspy

from stratagem.runtime.authoring.judging import Evaluator
from stratagem.runtime.core.errors import BudgetExceededError, ReplyError
from stratagem.runtime.core.record import Result, RunRecord, Verdict
from stratagem.runtime.core.stop_reason import OUT_OF_ATTEMPTS, OUT_OF_BUDGET, StopReason
from stratagem.runtime.run.run import Run


@dataclass
class Attempt:
    """One attempt at the task.

    Attributes:
        answer: None if it failed, in which case `error` says how.
        record: Its run, if a pattern made it.
        verdict: How it was judged, once it has been.
    """

    answer: dspy.Prediction | None
    error: ReplyError | BudgetExceededError | None = None
    record: RunRecord | None = None
    verdict: Verdict | None = None

    @property
    def passed(self) -> bool:
        """True if it has been judged and has passed."""
        return self.verdict is not None and self.verdict.passed

    @property
    def stop_reason(self) -> str:
        """Why its own run ended."""
        if self.error:
            return self.error.reason
        return self.record.stop_reason if self.record else StopReason.FINISHED

    @property
    def was_cut_short(self) -> bool:
        """True if a limit ended it early. Using up its own retries does not count."""
        return self.stop_reason != StopReason.FINISHED and self.stop_reason not in OUT_OF_ATTEMPTS


class Attempts:
    """The attempts of one run. It makes them, has them judged, and keeps the best.

    If a limit or an unusable reply ends the loop, the run returns the best so far.
    """

    def __init__(self, run: Run, evaluator: Evaluator | None = None) -> None:
        self._run = run
        self._evaluator = evaluator
        self._last: Attempt | None = None

    async def make(
        self, module: dspy.Module, /, *, fresh: bool = False, restored: bool = False, **fields: Any
    ) -> Attempt:
        """Ask a role or a module in a branch of its own, and survive a bad reply or a limit.

        `fresh` and `restored` are those of `Run.branch`.
        """
        try:
            with self._run.branch(fresh=fresh, restored=restored):
                answer = await self._run.ask(module, **fields)
        except (ReplyError, BudgetExceededError) as error:
            self._run._ledger.note_survived(error)
            self._last = Attempt(None, error, error.run)
            return self._last
        return self.add(answer)

    def add(self, answer: dspy.Prediction) -> Attempt:
        """Count an answer that was made in some other way. Until it is judged, it ranks lowest."""
        self._run.offer(answer)
        self._last = Attempt(answer, record=answer.run if isinstance(answer, Result) else None)
        return self._last

    async def judge(self, attempt: Attempt) -> None:
        """Rank it by the evaluator's verdict. One that failed or was cut short never passes."""
        if attempt.answer is not None and self._evaluator:
            verdict = await self._evaluator.judge(self._run, attempt.answer)
            self.rank(
                attempt, replace(verdict, passed=verdict.passed and not attempt.was_cut_short)
            )

    def rank(self, attempt: Attempt, verdict: Verdict, *tie_breaks: float) -> None:
        """Rank it by your own verdict: passed, then score, then these. The later wins a tie."""
        attempt.verdict = verdict
        self._run.offer(attempt.answer, (verdict.passed, verdict.score, *tie_breaks), verdict)

    def stop(self, reason: str) -> None:
        """Set the stop reason of a loop that ends without a pass, unless the budget ended it."""
        if self._last and self._last.stop_reason in OUT_OF_BUDGET:
            self._run.stop_reason = self._last.stop_reason
        elif self._run.stop_reason == StopReason.FINISHED:
            self._run.stop_reason = reason

    def best(self) -> dspy.Prediction:
        """Return the best answer. If every attempt failed, raise the last one's error."""
        if self._run.best is None and self._last and self._last.error:
            raise self._last.error
        return self._run.best
