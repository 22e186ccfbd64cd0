"""Asking the model about rows during a search, within its budget."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import dspy

from stratagem.modules.classifier import Classifier
from stratagem.modules.classifying.asking import Opinion, ask_model, shortlist_of
from stratagem.modules.classifying.examples import Examples
from stratagem.optimizers.classifying.rows import Row
from stratagem.optimizers.racing.execution import Purpose
from stratagem.optimizers.racing.runs import Runs
from stratagem.optimizers.scoring.running import Outcome
from stratagem.optimizers.storage.spending import Forecast, Spending
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.errors import BudgetExceededError
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.task import checked_inputs, unused_name
from stratagem.runtime.core.text import digest
from stratagem.runtime.run.run import Run

_BATCH = 32  # Rows between looks at the budget, whatever the concurrency.


@dataclass(frozen=True)
class Form:
    """A prompt's form: how many demos it shows, and how many labels it lists."""

    demos: int
    shortlist: int


class Consultant:
    """Asks the model as the finished classifier will, but with demos from the other folds only.

    Attributes:
        outcomes: Of every run so far.
    """

    def __init__(
        self, classifier: Classifier, folds: Sequence[Examples], runs: Runs, spending: Spending
    ) -> None:
        self.outcomes: list[Outcome] = []
        self._classifier, self._folds = classifier, folds
        self._runs, self._spending = runs, spending
        self._was_refused = False

    async def ask(self, rows: Sequence[Row], form: Form, *, until: float) -> None:
        """Ask about the rows in their order, until this share of the budget is used."""
        waiting = [row for row in rows if row.outcome is None]
        while count := self.affords(min(len(waiting), _BATCH), until):
            batch, waiting = waiting[:count], waiting[count:]
            program = _Asking(self._classifier, self._finder(batch), form)
            examples = [row.example for row in batch]
            outcomes = await self._runs.run(program, examples, purpose=Purpose.TEST)
            for row, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome.error, BudgetExceededError) and outcome.score is None:
                    self._was_refused = True
                    continue
                self.outcomes.append(outcome)
                row.outcome = outcome
                if row.was_asked and outcome.prediction is not None:
                    row.opinion = Opinion(**outcome.prediction[program.field])

    def affords(self, count: int, until: float) -> int:
        """How many of so many rows can be asked about. The first shows what one costs."""
        if self._was_refused or self._spending.share_used >= until:
            return 0
        if not self.outcomes:
            return min(count, 1)
        spent = sum((outcome.usage for outcome in self.outcomes), Usage())
        seconds = sum(outcome.seconds for outcome in self.outcomes)
        seconds /= self._runs.at_once(self._classifier)
        for fewer in range(count, 0, -1):
            scale = fewer / len(self.outcomes)
            usage = Usage(
                calls=max(round(spent.calls * scale), fewer),
                prompt_tokens=math.ceil(spent.tokens * scale),
                cost=(spent.cost or 0) * scale,
            )
            forecast = Forecast(usage, seconds * scale)
            if self._spending.share_after(forecast) <= until and self._spending.affords(forecast):
                return fewer
        return 0

    def _finder(self, rows: Sequence[Row]) -> Callable[[Any], tuple[Row, Examples]]:
        task = self._classifier.signature
        by_inputs = {
            digest(checked_inputs(task, dict(row.example.inputs()))): (row, self._folds[row.fold])
            for row in rows
        }
        return lambda inputs: by_inputs[digest(dict(inputs))]


class _Asking(Pattern):
    """Gives the model's own answer, and its opinion as data that other workers can read."""

    def __init__(
        self, classifier: Classifier, find: Callable[[Any], tuple[Row, Examples]], form: Form
    ) -> None:
        super().__init__(classifier.signature)
        self.predict = classifier.predict
        self.field = unused_name("opinion", self.signature.fields)
        self._find, self._form = find, form

    def settings(self) -> dict[str, Any]:
        return asdict(self._form)

    async def solve(self, run: Run) -> dspy.Prediction:
        row, examples = self._find(run.inputs)
        shortlist = shortlist_of(row.scores, self._form.shortlist)
        demos = await asyncio.to_thread(examples.nearest, run.inputs, shortlist, self._form.demos)
        opinion = await ask_model(run, self.predict, examples, shortlist, demos)
        answer = {examples.labels.output.name: examples.labels.answer(opinion.chosen)}
        return dspy.Prediction(answer | {self.field: asdict(opinion)})


def unasked(rows: Sequence[Row]) -> list[Row]:
    """Copies to ask about in another form."""
    return [replace(row, outcome=None, opinion=None) for row in rows]
