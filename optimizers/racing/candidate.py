"""A program in a race, and what is known of it so far."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stratagem.optimizers.scoring.running import Outcome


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
    def tokens(self) -> float:
        """For each input, as are `calls` and `dollars`."""
        return statistics.fmean([o.uncached.tokens for o in self.measured] or [0])

    @property
    def calls(self) -> float:
        return statistics.fmean([o.uncached.calls for o in self.measured] or [0])

    @property
    def dollars(self) -> float:
        return statistics.fmean([o.uncached.cost or 0 for o in self.measured] or [0])

    @property
    def price(self) -> Price:
        return Price(self.dollars, self.tokens)


def mean_score(outcomes: Sequence[Outcome]) -> float:
    return statistics.fmean([o.score for o in outcomes if o.score is not None] or [0])
