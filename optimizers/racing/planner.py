"""Measuring a race's candidates within the search's budget."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import dspy

from stratagem.optimizers.racing.candidate import Candidate
from stratagem.optimizers.racing.runs import Runs
from stratagem.optimizers.scoring.running import Outcome
from stratagem.optimizers.storage.spending import Forecast, Spending
from stratagem.runtime.core.record import Usage

_HEADROOM = 1.1  # For repairs, and for longer inputs than those seen.
_MOST_RUNS = 1 << 20


class Progress(NamedTuple):
    """The calls used by some point of the race, and the leader's mean then."""

    calls: int
    best_mean: float


class Planner:
    """Forecasts what runs will take from those made so far, and keeps back the final test.

    Args:
        start: The program as given, which stands in for a candidate that has yet to run.

    Attributes:
        test_size: How many examples the winner will be tested on.
        winner: The candidate that would be tested if the race ended now.
    """

    def __init__(self, runs: Runs, spending: Spending, start: Candidate) -> None:
        self.test_size = 0
        self.winner = start
        self.progress: list[Progress] = []
        self._runs = runs
        self._spending = spending
        self._start = start
        self._at_once: dict[Candidate, int] = {}

    async def measure(
        self, candidate: Candidate, examples: Sequence[dspy.Example]
    ) -> list[Outcome]:
        self.keep_back_test_of(candidate)
        self._runs.doing = f"Candidate {candidate.number}"
        return await self._runs.run(candidate.program, examples)

    def affords(self, candidate: Candidate, runs: int) -> bool:
        return self._spending.affords(self._forecast(candidate, runs) + self._test(candidate))

    def note_standing(self, *, leader: Candidate, winner: Candidate) -> None:
        self.progress.append(Progress(self._spending.used.calls, leader.mean))
        self._runs.best_mean = leader.mean
        self.winner = winner
        self.keep_back_test_of(winner)

    def keep_back_test_of(self, candidate: Candidate) -> None:
        """Without the headroom, so that work which was found affordable isn't refused."""
        test = self._test(candidate)
        bare = Usage(
            calls=int(test.usage.calls / _HEADROOM),
            prompt_tokens=int(test.usage.tokens / _HEADROOM),
            cost=(test.usage.cost or 0) / _HEADROOM,
        )
        self._spending.kept_back = Forecast(bare, test.seconds)

    def runs_afforded(self, candidate: Candidate, *, growth: int) -> int:
        """How often the budget pays for running it, should its prompts grow so many times."""
        runs, step = 0, _MOST_RUNS
        while step:
            forecast = self._forecast(candidate, runs + step)
            usage = forecast.usage
            grown = replace(
                usage, prompt_tokens=usage.tokens * growth, cost=(usage.cost or 0) * growth
            )
            if self._spending.affords(Forecast(grown, forecast.seconds)):
                runs += step
            step //= 2
        return runs

    def _forecast(self, candidate: Candidate, runs: int) -> Forecast:
        seen = candidate.measured or self._start.measured
        spent, scale = sum((each.usage for each in seen), Usage()), runs / len(seen) * _HEADROOM
        usage = Usage(
            # A program that has needed no call so far, as a classifier may, can need one next.
            calls=math.ceil(max(spent.calls, len(seen)) * scale),
            prompt_tokens=math.ceil(spent.tokens * scale),
            cost=(spent.cost or 0) * scale,
        )
        seconds = sum(each.seconds for each in seen) * scale
        if candidate not in self._at_once:
            self._at_once[candidate] = self._runs.at_once(candidate.program)
        return Forecast(usage, seconds / self._at_once[candidate])

    def _test(self, candidate: Candidate) -> Forecast:
        """What the test will take, if this candidate or the present winner comes first."""
        both = [self._forecast(each, self.test_size) for each in (candidate, self.winner)]
        usage = Usage(
            calls=max(each.usage.calls for each in both),
            prompt_tokens=max(each.usage.tokens for each in both),
            cost=max(each.usage.cost or 0 for each in both),
        )
        return Forecast(usage, max(each.seconds for each in both))
