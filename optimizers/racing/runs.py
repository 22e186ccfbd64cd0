"""Running programs for a search: each program on each example once, among all its workers."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

import dspy

from stratagem.optimizers.racing.execution import Executor, Job, JobResult, Purpose
from stratagem.optimizers.scoring.running import Outcome, all_of, concurrency_for
from stratagem.optimizers.storage.fingerprints import program_fingerprint
from stratagem.optimizers.storage.outcomes import outcome_as_json, outcome_from_json
from stratagem.optimizers.storage.spending import Spending
from stratagem.runtime.core.text import digest

if TYPE_CHECKING:
    from stratagem.optimizers.storage.store import Store

_SECONDS_BETWEEN_LOOKS = 0.05


class Runs:
    """Hands the runs that nobody has made to the executor, and remembers the outcomes.

    Args:
        show: Is given a line on the progress, and the calls used, after each run.

    Attributes:
        doing: What the runs are for, for that line, which also has `best_mean`.
    """

    def __init__(
        self,
        executor: Executor,
        store: "Store",
        spending: Spending,
        *,
        concurrency: int | None,
        show: Callable[[str, int], None],
    ) -> None:
        self.doing = "Starting"
        self.best_mean: float | None = None
        self._executor = executor
        self._store = store
        self._spending = spending
        self._concurrency = concurrency
        self._show = show
        self._outcomes: dict[str, Outcome] = {}
        self._slots: dict[object, asyncio.Semaphore] = {}

    def at_once(self, program: dspy.Module) -> int:
        return concurrency_for(program, self._concurrency, self._executor.cluster)

    def _slots_for(self, program: dspy.Module) -> asyncio.Semaphore:
        """Candidates that run side by side share them."""
        at_once = self.at_once(program)
        key = asyncio.get_running_loop(), at_once
        return self._slots.setdefault(key, asyncio.Semaphore(at_once))

    @property
    def share_failed(self) -> float:
        """Of the runs so far, those that failed requests left unmeasured."""
        return fmean([outcome.score is None for outcome in self._outcomes.values()] or [0])

    async def run(
        self,
        program: dspy.Module,
        examples: Sequence[dspy.Example],
        *,
        purpose: Purpose = Purpose.SCORE,
        sample: str | None = None,
    ) -> list[Outcome]:
        """Raises `BudgetExceededError` unless the budget paid for them all, or it is the test."""
        fingerprint, slots = program_fingerprint(program), self._slots_for(program)
        results = await all_of(
            self._result_of(
                Job(program, example, purpose, sample),
                digest(fingerprint, dict(example), purpose, sample),
                slots,
            )
            for example in examples
        )
        refusals = [result.refusal for result in results if result.refusal]
        if refusals and purpose is not Purpose.TEST:
            raise refusals[0]
        return [result.outcome for result in results]

    async def _result_of(self, job: Job, key: str, slots: asyncio.Semaphore) -> JobResult:
        while key not in self._outcomes:
            async with slots:
                with self._store.claim(key) as is_mine:
                    if shared := self._store.outcome(key):
                        self._remember(key, outcome_from_json(shared, job.example))
                    elif is_mine:
                        result = await self._executor.execute(job)
                        if refusal := result.refusal:
                            return JobResult(
                                replace(result.outcome, score=None, error=refusal), refusal
                            )
                        self._remember(key, result.outcome)
                        self._store.share(key, lambda: outcome_as_json(self._outcomes[key]))
            if key not in self._outcomes:  # Another worker is making it.
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return JobResult(self._outcomes[key], None)

    def _remember(self, key: str, outcome: Outcome) -> None:
        self._outcomes[key] = outcome
        self._spending.count_run(outcome.usage)
        used = self._spending.used
        best = "" if self.best_mean is None else f", best {self.best_mean:.0%}"
        self._show(f"{self.doing}{best}, {used.tokens:,} tokens", used.calls)
