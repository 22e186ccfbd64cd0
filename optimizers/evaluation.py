"""Scoring a program on labelled examples."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import dspy

from stratagem.data.splitting import input_key
from stratagem.optimizers.field_report import FieldReport, field_lines, field_reports
from stratagem.optimizers.outcome import (
    Metric,
    Outcome,
    Scale,
    Scorer,
    caveats,
    check_metric,
    check_side_effects,
    checked_examples,
    concurrency_for,
    for_each,
)
from stratagem.optimizers.statistics import Score, summarize
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.budget import Budget, check_budget, spending
from stratagem.runtime.cluster.opening import open_cluster
from stratagem.runtime.core.errors import InputError, Note
from stratagem.runtime.core.loops import off_loop
from stratagem.runtime.core.record import Usage
from stratagem.runtime.lm.rate_limiter import waiting_in_words
from stratagem.runtime.tools.tool import tools_within

logger = logging.getLogger(__name__)

_PREFETCHED_INPUTS = 1000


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

    @property
    def notes(self) -> list[Note]:
        """What a reader must know beside the score."""
        notes = caveats(self.outcomes)
        if hits := self.usage.cache_hits:
            text = f"{hits} replies came from DSPy's cache, and show the model as it was then."
            notes.append(Note("replayed", text))
        return notes

    def __str__(self) -> str:
        return "\n".join([str(self.score), *field_lines(self.fields), *self.notes])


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

    A failed request is not a wrong answer: its example is listed in `failures`, and the score
    counts it as `missing`. A wrong key, or five failures or crashes in a row, raise the error.

    Args:
        budget: For the whole evaluation, the metric's own calls included.
        concurrency: Examples in flight. By default 8, and never more than the model takes.
        progress: Whether to draw a bar on stderr.
        executor: A Dask client, whose workers then run the examples.
        allow_side_effects: Whether to run a program whose tools declare side effects.
    """
    check_budget(budget)
    concurrency_for(program, concurrency)
    check_side_effects(tools_within(program), allow_side_effects)
    checked = checked_examples(examples, "examples")
    done: dict[int, Outcome] = {}
    prefetcher = Prefetcher(program, checked)
    with (
        open_cluster(executor) as cluster,
        spending(budget) as ledger,
        progress_bar(progress, len(checked)) as show,
    ):
        scorer = Scorer(metric, cluster)

        async def work(position: int) -> None:
            if cluster is None:
                await prefetcher.reach(position)
            done[position] = await scorer.run(program, checked[position])
            show("Examples", len(done))

        for_each(range(len(checked)), work, concurrency_for(program, concurrency, cluster))
    outcomes = tuple(done[position] for position in range(len(checked)))
    if all(outcome.score is None for outcome in outcomes):
        raise next(outcome.error for outcome in outcomes if outcome.error)
    Scale().observe(outcomes)
    for note in caveats(outcomes):
        logger.warning(note)
    return Evaluation(summarize([outcome.score for outcome in outcomes]), outcomes, ledger.usage)


def oracle(
    examples: Iterable[dspy.Example], metric: Metric
) -> Callable[[dict[str, Any], dspy.Prediction], dspy.Prediction]:
    """Create an evaluator that scores an answer against its example's label, with no feedback.

    Production has no labels, so a score reached with it is an upper bound. Runs, evaluations and
    reports say that it was used.
    """
    check_metric(metric)
    listed = checked_examples(examples, "examples")
    names = sorted(listed[0].inputs().keys())
    by_input = {input_key(example, names): example for example in listed}

    def evaluator(inputs: dict[str, Any], prediction: dspy.Prediction) -> dspy.Prediction:
        if (example := by_input.get(input_key(inputs, names))) is None:
            raise InputError("The oracle has no example with this input. Give it every example.")
        return dspy.Prediction(score=float(metric(example, prediction)), saw_gold=True)

    return evaluator


class Prefetcher:
    """Tells a pattern of the next inputs of a long job, which it may prepare for together."""

    def __init__(self, program: dspy.Module, inputs: Sequence[Any]) -> None:
        self._program, self._inputs = program, inputs
        self._announced = 0
        self._lock = asyncio.Lock()

    async def reach(self, position: int) -> None:
        """Await this before running the program on the input at this position."""
        async with self._lock:
            if isinstance(pattern := self._program, Pattern) and position >= self._announced:
                self._announced = position + _PREFETCHED_INPUTS
                await off_loop(lambda: pattern.prefetch(self._inputs[position : self._announced]))


@contextmanager
def progress_bar(shown: bool, total: int | None) -> Iterator[Callable[[str, int], None]]:
    """Draw a bar on stderr. Yield a function that takes the activity and how much is done."""
    if not shown:
        yield lambda activity, done: None
        return
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Waiting(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(waiting_in_words())

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        Waiting(),
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=True,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda activity, done: bar.update(task, description=activity, completed=done)
