"""Scoring a program on labelled examples."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import dspy

from stratagem.optimizers.scoring.embedding_ahead import EmbeddingAhead
from stratagem.optimizers.scoring.field_report import FieldReport, field_lines, field_reports
from stratagem.optimizers.scoring.progress import progress_bar
from stratagem.optimizers.scoring.running import (
    Metric,
    Outcome,
    Runner,
    caveats,
    check_side_effects,
    checked_examples,
    concurrency_for,
    for_each,
)
from stratagem.optimizers.scoring.statistics import Score, summarize
from stratagem.runtime.budget import Budget, check_budget, spending
from stratagem.runtime.cluster.opening import open_cluster
from stratagem.runtime.core.record import Usage
from stratagem.runtime.tools.tool import tools_within

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """A score over the measured examples, and each example's outcome in the order given."""

    score: Score
    outcomes: tuple[Outcome, ...] = field(repr=False)
    usage: Usage

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error]

    @property
    def fields(self) -> list[FieldReport]:
        """Each field's score and mistakes, where the metric is `fields`."""
        return field_reports(self.outcomes)

    def __str__(self) -> str:
        return "\n".join([str(self.score), *field_lines(self.fields), *caveats(self.outcomes)])


def evaluate(
    program: dspy.Module,
    examples: Iterable[dspy.Example],
    *,
    metric: Metric,
    budget: Budget | None = None,
    concurrency: int | None = None,
    progress: bool = False,
    executor: Any = None,
    allow_side_effects: bool = False,
) -> Evaluation:
    """Score any DSPy module.

    A failed request is not a wrong answer: its example is left out of the score and listed in
    `failures`. A wrong key, or five failed requests or crashes in a row, raise the error.

    Args:
        budget: For the whole evaluation, the metric's own calls included.
        concurrency: Examples in flight. By default 8, and never more than the model takes.
        progress: Whether to draw a bar on stderr.
        executor: A Dask client, whose workers then run the examples.
        allow_side_effects: Whether to run a program whose tools declare side effects.
    """
    check_budget(budget)
    check_side_effects(tools_within(program), allow_side_effects)
    checked = checked_examples(examples, "examples")
    done: dict[int, Outcome] = {}
    embedding = EmbeddingAhead(program, checked)
    with (
        open_cluster(executor) as cluster,
        spending(budget) as ledger,
        progress_bar(progress, len(checked)) as show,
    ):
        runner, at_once = Runner(metric, cluster), concurrency_for(program, concurrency, cluster)

        async def work(position: int) -> None:
            if cluster is None:
                await embedding.reach(position)
            done[position] = await runner.one(program, checked[position])
            show("Examples", len(done))

        for_each(range(len(checked)), work, at_once)
    outcomes = [done[position] for position in range(len(checked))]
    scores = [outcome.score for outcome in outcomes if outcome.score is not None]
    if not scores:
        raise next(outcome.error for outcome in outcomes if outcome.error)
    for line in caveats(outcomes):
        logger.warning(line)
    return Evaluation(summarize(scores), tuple(outcomes), ledger.usage)
