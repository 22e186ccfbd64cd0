"""Fitting a race to its budget: the sizes of the validation and test sets, and the test's cost."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import dspy

from stratagem.optimizers.budget import SearchBudget
from stratagem.optimizers.forecast import Forecast
from stratagem.optimizers.outcome import Outcome
from stratagem.optimizers.race import BATCH, Candidate, Race, Rules
from stratagem.optimizers.runner import Job, Mode, Runner
from stratagem.runtime.core.errors import BudgetExceededError

_HEADROOM = 1.1  # For repairs, and for longer inputs than those seen.
_MIN_RUNS, _MAX_RUNS = 20, 1 << 20
_PROMPT_GROWTH = 5  # How many times the tokens a prompt is expected to take once it has demos.
# Fractions of the affordable runs. The two tests also get whatever the race leaves.
_TEST_FRACTION = 0.15  # For each of them.
_VALIDATION_FRACTION, _VALIDATION_FRACTION_WITH_A_DEFAULT = 0.14, 0.2  # For one candidate.
# A perfect incumbent is confirmed on so many examples, within this fraction of the runs.
_CONFIRMING_EXAMPLES, _CONFIRMING_FRACTION = 16, 0.3


class Progress(NamedTuple):
    """The calls used by some point of the race, and the leader's mean then."""

    calls: int
    best_mean: float


class Planner:
    """Evaluates the race's candidates, and keeps back the budget for the winner's test.

    Args:
        validation: The rows that the race may use, in order.

    Attributes:
        race: Has the baseline, and as much of the validation set as the budget suits.
        before: The baseline's outcomes on as much of the test set as the budget covered.
        after: The winner's outcomes on the same examples.
    """

    def __init__(
        self,
        baseline: dspy.Module,
        validation: Sequence[dspy.Example],
        test: Sequence[dspy.Example],
        rules: Rules,
        runner: Runner,
        budget: SearchBudget,
    ) -> None:
        self.race = Race(self, [], Candidate(baseline, "the baseline"), rules)
        self.before: list[Outcome] = []
        self.after: list[Outcome] = []
        self.progress: list[Progress] = []
        self._validation, self._test, self._runner, self._budget = validation, test, runner, budget
        self._winner, self._test_size = self.race.baseline, 0
        self._forecasts: dict[tuple[Candidate, int], Forecast] = {}

    def start(self, default: Candidate | None) -> None:
        """Run the first examples. The default becomes the incumbent if it fits every limit."""
        race, first = self.race, self._validation[:2]
        self._runner.activity = "Evaluating the baseline"
        race.baseline.outcomes = _any_measured(self._run(race.baseline, first))
        if default:
            race.candidates.append(default)
            default.outcomes = self._run(default, first)
            fits = default.measured and not any(each.overflowed for each in default.outcomes)
            if fits and race.rules.allow(default) and self._affordable_runs(default) >= _MIN_RUNS:
                race.incumbent = self._winner = default
        if (runs := self._planned_runs()) < _MIN_RUNS:
            raise BudgetExceededError(
                f"The limit of {self._budget.describe()} covers about {runs} more runs of the "
                f"program, and a search needs at least {_MIN_RUNS}. Increase it; a few hundred "
                "runs work well."
            )

    def evaluate_incumbent(self) -> None:
        """Size both sets for what is left of the budget, and evaluate the incumbent in full.

        Called again with a larger budget, it extends them.
        """
        race, incumbent, runs = self.race, self.race.incumbent, self._planned_runs()
        race.ran_out_of_budget, has_default = False, incumbent is not race.baseline
        self._test_size = max(min(round(runs * _TEST_FRACTION), len(self._test)), len(self.after))
        self.before, self.after = [], []
        fraction = _VALIDATION_FRACTION_WITH_A_DEFAULT if has_default else _VALIDATION_FRACTION
        self._extend(incumbent, round(runs * fraction))
        # A perfect score ends the search, so it must not be the luck of a few examples.
        enough = min(
            _CONFIRMING_EXAMPLES, round(runs * _CONFIRMING_FRACTION), len(self._validation)
        )
        while len(incumbent.outcomes) < enough and self._runner.scale.is_perfect(
            incumbent.outcomes
        ):
            self._extend(incumbent, len(incumbent.outcomes) + 1)
        self._extend(self._winner, size := len(incumbent.outcomes))
        self._extend(race.baseline, min(BATCH, size))
        race.examples = self._validation[:size]
        race.is_underpowered = size < min(BATCH, len(self._validation))
        self.update(leader=race.leader, winner=race.winner)
        race.advance(race.baseline)  # A default can do harm, so this question comes first.

    def test(self, winner: Candidate) -> None:
        """Evaluate the baseline and the winner on as much of the test set as the budget covers."""
        self._runner.activity = "Testing the winner"
        self._budget.keep_back(Forecast())
        both = list(dict.fromkeys([winner, self.race.baseline]))
        one = sum(map(self._per_run, both), Forecast()) * _HEADROOM
        examples = self._test[: max(self._test_size, self._affordable(one))]
        outcomes = [self._run(each, examples, Mode.TEST) for each in both]
        self.after, self.before = outcomes[0], outcomes[-1]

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
        examples = self._validation[len(candidate.outcomes) : size]
        candidate.outcomes += self._run(candidate, examples)

    def _per_run(self, candidate: Candidate) -> Forecast:
        """The incumbent stands in for a candidate that has yet to run."""
        known = candidate if candidate.measured else self.race.incumbent
        if (key := (known, len(known.outcomes))) not in self._forecasts:
            concurrency = self._runner.concurrency(known.program)
            self._forecasts[key] = Forecast.per_run(known.measured, concurrency)
        return self._forecasts[key]

    def _test_forecast(self, candidate: Candidate) -> Forecast:
        """The cost of both tests, whether this candidate or the present winner comes first."""
        winner = Forecast.largest(map(self._per_run, (candidate, self._winner)))
        return (winner + self._per_run(self.race.baseline)) * self._test_size

    def _planned_runs(self) -> int:
        growth = _PROMPT_GROWTH if self.race.incumbent is self.race.baseline else 1
        runs = self._affordable_runs(self.race.incumbent, growth)
        return min(runs, self._affordable_runs(self._winner))

    def _affordable_runs(self, candidate: Candidate, growth: int = 1) -> int:
        """How many runs the budget covers, should the candidate's prompts grow so many times."""
        one = self._per_run(candidate) * _HEADROOM
        return self._affordable(replace(one, tokens=one.tokens * growth, cost=one.cost * growth))

    def _affordable(self, one: Forecast) -> int:
        return bisect.bisect(
            range(1, _MAX_RUNS), False, key=lambda n: not self._budget.affords(one * n)
        )


def _any_measured(outcomes: list[Outcome]) -> list[Outcome]:
    """The outcomes, unless none has a score: then the first error is raised."""
    if all(outcome.score is None for outcome in outcomes):
        raise next(outcome.error for outcome in outcomes if outcome.error)
    return outcomes
