"""Making one run of a search, in this process or on a worker."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING

import dspy

from stratagem.optimizers.scoring.demos import demos_of_stopped_run
from stratagem.optimizers.scoring.running import Metric, Outcome, Runner
from stratagem.optimizers.storage.replies import RunReplies
from stratagem.optimizers.storage.spending import Spending
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import BudgetExceededError
from stratagem.runtime.core.record import Usage

if TYPE_CHECKING:
    from stratagem.optimizers.storage.store import Store
    from stratagem.runtime.cluster.driver import Cluster


class Purpose(StrEnum):
    SCORE = "score"
    DEMOS = "demos"  # Its trace is kept, and the metric is asked whether it may be a demo.
    TRACE = "trace"  # Its trace is kept.
    TEST = "test"  # Its prompts are kept, and if the budget refuses it, it stays unmeasured.
    OUTPUTS = "outputs"  # The metric is left out.


@dataclass(frozen=True)
class Job:
    """`sample` makes its requests samples, apart from those under any other name."""

    program: dspy.Module
    example: dspy.Example
    purpose: Purpose
    sample: str | None


@dataclass(frozen=True)
class JobResult:
    """The outcome's `usage` is here what its replies cost, those to the metric too.

    Attributes:
        refusal: Why the search's budget refused the run a request, if it did.
    """

    outcome: Outcome
    refusal: BudgetExceededError | None


class Executor:
    def __init__(
        self, metric: Metric, store: "Store", spending: Spending, cluster: "Cluster | None"
    ) -> None:
        self.cluster = cluster
        self._runner = Runner(metric, cluster)
        self._store = store
        self._spending = spending

    async def execute(self, job: Job) -> JobResult:
        replies, for_demos = RunReplies(self._store, self._spending), job.purpose is Purpose.DEMOS
        # The run has ledgers of its own, so that its limits bind in a replay as they did at first.
        context = current().but(ledger=None, stored_replies=replies, sample=job.sample)
        try:
            async with self._spending.ledger.on_time():
                with using(context, disable_history=True):
                    outcome = await self._runner.one(
                        job.program,
                        job.example,
                        traced=job.purpose in (Purpose.DEMOS, Purpose.TRACE),
                        as_demo=for_demos,
                        scored=job.purpose is not Purpose.OUTPUTS,
                    )
        except BudgetExceededError as refusal:
            unmeasured = Outcome(job.example, None, None, refusal, Usage(), Usage(), seconds=0.0)
            return JobResult(unmeasured, refusal)
        more_demos = demos_of_stopped_run(job.program, outcome) if for_demos else []
        outcome = replace(
            outcome,
            demos=outcome.demos + more_demos,
            usage=Spending.usage_of(replies.received),
            seconds=outcome.seconds + replies.replayed_seconds,
            prompts=replies.prompts if job.purpose is Purpose.TEST else [],
        )
        return JobResult(outcome, replies.refusal)
