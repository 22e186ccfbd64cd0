"""A program in a race, and what is known of it so far."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stratagem.optimizers.scoring.running import Outcome
from stratagem.runtime.core.record import Usage


class Price(NamedTuple):
    """For one input. Dollars decide where they are known, and tokens otherwise."""

    dollars: float
    tokens: float


@dataclass(eq=False)
class Candidate:
    """A program, and its outcomes on a leading part of the selection examples."""

    program: Any
    summary: str
    outcomes: list[Outcome] = field(default_factory=list)
    number: int = 1
    _prices: dict[int, Price] = field(default_factory=dict, init=False, repr=False)

    @property
    def measured(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.score is not None]

    @property
    def mean(self) -> float:
        return mean_score(self.outcomes)

    @property
    def is_perfect(self) -> bool:
        return all(outcome.score == 1 for outcome in self.outcomes)

    @property
    def price(self) -> Price:
        """It is worked out anew only after a run, since the race asks for it very often."""
        if (runs := len(self.outcomes)) not in self._prices:
            usages = [outcome.uncached for outcome in self.measured] or [Usage()]
            self._prices[runs] = Price(
                dollars=statistics.fmean(usage.cost or 0 for usage in usages),
                tokens=statistics.fmean(usage.tokens for usage in usages),
            )
        return self._prices[runs]

    @property
    def tokens(self) -> float:
        """For each input, as are `calls`."""
        return self.price.tokens

    @property
    def calls(self) -> float:
        return statistics.fmean([o.uncached.calls for o in self.measured] or [0])


def mean_score(outcomes: Sequence[Outcome]) -> float:
    return statistics.fmean([o.score for o in outcomes if o.score is not None] or [0])
