"""Fitting a race to its budget: the sizes of the validation and test sets, and the test's cost."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import dspy

from stratagem.data.splitting import Split
from stratagem.optimizers.budget import SearchBudget
from stratagem.optimizers.forecast import Forecast
from stratagem.optimizers.outcome import Outcome
from stratagem.optimizers.race import Candidate, Race, Rules
from stratagem.optimizers.runner import Job, Mode, Runner
from stratagem.runtime.core.errors import BudgetExceededError

_HEADROOM = 1.1  # For repairs, and for longer inputs than those seen.
_MIN_RUNS, _MAX_RUNS = 20, 1 << 20
_PROMPT_GROWTH = 5  # How many times the tokens a prompt is expected to take once it has demos.
# Fractions of the affordable runs: for each of the two tests, and for one full validation.
_TEST_FRACTION, _VALIDATION_FRACTION = 0.2, 0.13
# A perfect baseline is confirmed on so many examples, within this fraction of the runs.
_CONFIRMING_EXAMPLES, _CONFIRMING_FRACTION = 16, 0.3


class Progress(NamedTuple):
    """The calls used by some point of the race, and the leader's mean then."""

    calls: int
    best_mean: float


class Planner:
    """Evaluates the race's candidates, and keeps back the budget for the winner's test.

    Attributes:
        race: Has the baseline, and as much of the validation set as the budget suits.
        before: The baseline's outcomes on as much of the test set as the budget suits.
        after: The winner's outcomes on the same examples, once it has been tested.
    """

    def __init__(
        self, program: dspy.Module, split: Split, rules: Rules, runner: Runner, budget: SearchBudget
    ) -> None:
        self.race = Race(self, [], Candidate(program, "the baseline"), rules)
        self.before: list[Outcome] = []
        self.after: list[Outcome] = []
        self.progress: list[Progress] = []
        self._split, self._runner, self._budget = split, runner, budget
        self._winner = self.race.baseline
        self._forecasts: dict[tuple[Candidate, int], Forecast] = {}

    def evaluate_baseline(self) -> None:
        """Size both sets for what is left of the budget, and evaluate the baseline on them.

        Called again with a larger budget, it extends them.
        """
        race, baseline, validation = self.race, self.race.baseline, self._split.validation
        winner, self.after, race.ran_out_of_budget = self._winner, [], False
        self._runner.activity = "Evaluating the baseline"
        if is_first := not baseline.outcomes:
            baseline.outcomes = _any_measured(self._run(baseline, validation[:2]))
        runs = min(self._affordable_runs(baseline, _PROMPT_GROWTH), self._affordable_runs(winner))
        if is_first and runs < _MIN_RUNS:
            raise BudgetExceededError(
                f"The limit of {self._budget.describe()} covers about {runs} more runs of the "
                f"program, and a search needs at least {_MIN_RUNS}. Increase it; a few hundred "
                "runs work well."
            )
        test = self._split.test[: max(round(runs * _TEST_FRACTION), len(self.before))]
        before = _any_measured(self._run(baseline, test, Mode.TEST))
        size = max(round(runs * _VALIDATION_FRACTION), len(baseline.outcomes))
        self._extend(baseline, size)
        # A perfect score ends the search, so it must not be the luck of a few examples.
        enough = min(_CONFIRMING_EXAMPLES, round(runs * _CONFIRMING_FRACTION), len(validation))
        while len(baseline.outcomes) < enough and self._runner.scale.is_perfect(baseline.outcomes):
            self._extend(baseline, len(baseline.outcomes) + 1)
        self._extend(winner, len(baseline.outcomes))
        self.before, race.examples = before, validation[: len(baseline.outcomes)]
        self.update(leader=race.leader, winner=race.winner)

    def test_winner(self) -> None:
        """Evaluate the winner on the test set, with the budget that was kept back."""
        self._runner.activity = "Testing the winner"
        self._budget.keep_back(Forecast())
        self.after = self._run(self.race.winner, [each.example for each in self.before], Mode.TEST)

    def evaluate(self, work: Mapping[Candidate, Sequence[dspy.Example]]) -> list[list[Outcome]]:
        self._budget.keep_back(Forecast.largest(map(self._test_forecast, work)))
        number = self.race.candidates.index(next(iter(work))) + 1
        self._runner.activity = f"Candidate {number}, best {self.race.leader.mean:.0%}"
        return self._runner.run(*(Job(each.program, own) for each, own in work.items()))

    def affords(self, candidate: Candidate, runs: int) -> bool:
        work = self._per_run(candidate) * runs + self._test_forecast(candidate)
        return self._budget.affords(work * _HEADROOM)

    def update(self, *, leader: Candidate, winner: Candidate) -> None:
        self.progress.append(Progress(self._budget.used.calls, leader.mean))
        self._winner = winner
        self._budget.keep_back(self._test_forecast(winner))

    def _run(
        self, candidate: Candidate, examples: Sequence[dspy.Example], mode: Mode = Mode.SCORE
    ) -> list[Outcome]:
        return self._runner.run(Job(candidate.program, examples, mode))[0]

    def _extend(self, candidate: Candidate, size: int) -> None:
        examples = self._split.validation[len(candidate.outcomes) : size]
        candidate.outcomes += self._run(candidate, examples)

    def _per_run(self, candidate: Candidate) -> Forecast:
        """The baseline stands in for a candidate that has yet to run."""
        known = candidate if candidate.measured else self.race.baseline
        if (key := (known, len(known.outcomes))) not in self._forecasts:
            concurrency = self._runner.concurrency(known.program)
            self._forecasts[key] = Forecast.per_run(known.measured, concurrency)
        return self._forecasts[key]

    def _test_forecast(self, candidate: Candidate) -> Forecast:
        """The cost of the test, whether this candidate or the present winner comes first."""
        return Forecast.largest(map(self._per_run, (candidate, self._winner))) * len(self.before)

    def _affordable_runs(self, candidate: Candidate, growth: int = 1) -> int:
        """How many runs the budget covers, should the candidate's prompts grow so many times."""
        one = self._per_run(candidate) * _HEADROOM
        one = replace(one, tokens=one.tokens * growth, cost=one.cost * growth)
        runs, step = 0, _MAX_RUNS
        while step:
            runs += step if self._budget.affords(one * (runs + step)) else 0
            step //= 2
        return runs


def _any_measured(outcomes: list[Outcome]) -> list[Outcome]:
    """The outcomes, unless none has a score: then the first error is raised."""
    if all(outcome.score is None for outcome in outcomes):
        raise next(outcome.error for outcome in outcomes if outcome.error)
    return outcomes
