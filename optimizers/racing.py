"""Racing candidates on the same examples, so that losers are dropped early.

It is successive halving without batches (Li et al., arXiv 1810.05934): a candidate goes on to twice
the examples only while it is in the best third of those that have come as far. So the order of the
work doesn't depend on the budget, which only decides where it stops.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import dspy

from stratagem.optimizers.running import Outcome

_LAP = 8  # Examples between looks at the standings, whatever the concurrency.
_ONE_IN = 3
_ERRORS_BEHIND = 1.5
_TINY = 1e-9


@dataclass(eq=False)
class Candidate:
    """A program, and its outcomes on a leading part of the selection examples."""

    program: Any
    summary: str
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def measured(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.score is not None]

    @property
    def mean(self) -> float:
        return _mean(self.outcomes)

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
    def price(self) -> tuple[float, float]:
        """Dollars decide where they are known, and tokens otherwise."""
        return self.dollars, self.tokens


@dataclass(frozen=True)
class Rules:
    """How a winner is chosen. See `Search` for the meanings."""

    margin: float = 0.01
    max_tokens: int | None = None
    max_calls: int | None = None

    def allow(self, candidate: Candidate) -> bool:
        return candidate.tokens <= (self.max_tokens or math.inf) and candidate.calls <= (
            self.max_calls or math.inf
        )


class Track(Protocol):
    async def advance(self, candidate: Candidate, examples: Sequence[dspy.Example]) -> None:
        """Add the candidate's outcomes on these examples."""

    def affords(self, candidate: Candidate, runs: int) -> bool:
        """Whether so many more runs fit the budget, and then the test if it wins."""


class Race:
    """A candidate runs in long stretches, which keeps the server's prefix cache warm.

    Attributes:
        candidates: In the order in which they entered. The first is the program as given.
        too_dear: Whether one was held back only for want of budget.
    """

    def __init__(
        self, track: Track, examples: Sequence[dspy.Example], start: Candidate, rules: Rules
    ) -> None:
        self.candidates = [start]
        self.rules = rules
        self.too_dear = False
        self._track = track
        self.set_examples(examples)

    def set_examples(self, examples: Sequence[dspy.Example]) -> None:
        """They must begin with those that it had."""
        self.examples = examples
        self._rungs = [_LAP * 2**n for n in range(20) if _LAP * 2**n <= 0.75 * len(examples)]
        self._rungs.append(len(examples))

    @property
    def is_unbeatable(self) -> bool:
        """Whether a newcomer could win only by being cheaper."""
        return (leader := self.leader).is_perfect and self.rules.allow(leader)

    @property
    def finishers(self) -> list[Candidate]:
        """Those that ran on every example, and were measured on most."""
        return [
            each
            for each in self.candidates
            if not self.left(each) and 2 * len(each.measured) >= len(self.examples)
        ]

    @property
    def leader(self) -> Candidate:
        """The best mean among the allowed finishers. Until there is one, the start."""
        start = self.candidates[0]
        allowed = list(filter(self.rules.allow, self.finishers)) or [start]
        return min(allowed, key=lambda each: (-round(self._lead(each, start), 9), each.price))

    @property
    def winner(self) -> Candidate:
        """The cheapest within the margin of the leader that is no worse than the start."""
        leader, start = self.leader, self.candidates[0]
        close = [
            each
            for each in filter(self.rules.allow, self.finishers)
            if self._lead(each, leader) >= -self.rules.margin - _TINY
            and (self._lead(each, start) >= -_TINY or not self.rules.allow(start))
        ]
        return min(close or [leader], key=lambda each: each.price)

    def left(self, candidate: Candidate) -> int:
        return len(self.examples) - len(candidate.outcomes)

    def estimate(self, candidate: Candidate) -> float:
        """Its mean on all the examples, to judge by how it compares with the leader so far."""
        leader = self.leader
        return leader.mean + self._lead(candidate, leader)

    def has_room(self) -> bool:
        """Whether a newcomer that costs as much as the leader could be seen through."""
        return self._track.affords(self.leader, len(self.examples))

    async def enter(self, candidate: Candidate) -> None:
        """Run a newcomer on the first examples.

        One run goes ahead. It warms the cache, and shows whether the rest could be paid for.
        """
        self.candidates.append(candidate)
        await self._track.advance(candidate, self.examples[:1])
        if self._track.affords(candidate, self.left(candidate)):
            await self._track.advance(candidate, self.examples[1 : self._rungs[0]])
        else:
            self.too_dear = True

    async def promote(self) -> bool:
        """Take one candidate on to the next rung, if any has earned that."""
        leader = self.leader
        for rung, goal in zip(self._rungs[-2::-1], self._rungs[::-1], strict=False):
            field = [each for each in self.candidates if len(each.outcomes) >= rung]
            means = {each: _mean(each.outcomes[:rung]) for each in field if self.rules.allow(each)}
            for each in sorted(means, key=lambda each: (-means[each], each.price)):
                above = sum((m > means[each]) + (m >= means[each]) for m in means.values()) / 2
                if above > max(len(means) / _ONE_IN, 1):
                    break
                if await self._run(each, goal, leader):
                    return True
        return False

    async def finish(self) -> None:
        """Spend what is left on those that are level with the leader, or nearly."""
        while True:
            leader = self.leader
            hopefuls = [each for each in self.candidates if self.left(each)]
            hopefuls.sort(key=lambda each: -sum(_changes(each, leader)) / (len(each.outcomes) + 4))
            for each in hopefuls:
                if await self._run(each, len(self.examples), leader, errors=0.5):
                    break
            else:
                return

    async def complete(self, candidate: Candidate) -> None:
        """Run it on all the examples, whatever its chances, if the budget allows."""
        if self._track.affords(candidate, self.left(candidate)):
            await self._track.advance(candidate, self.examples[len(candidate.outcomes) :])

    async def _run(
        self, candidate: Candidate, goal: int, leader: Candidate, errors: float = _ERRORS_BEHIND
    ) -> bool:
        """Go on to the goal while it may win. Return whether it ran at all."""
        before = len(candidate.outcomes)
        while (done := len(candidate.outcomes)) < goal and self._may_win(candidate, leader, errors):
            if not self._track.affords(candidate, self.left(candidate)):
                self.too_dear = True
                break
            lap = self.examples[done : min(done + max(_LAP, done // 4), goal)]
            await self._track.advance(candidate, lap)
        return len(candidate.outcomes) > before

    def _may_win(self, candidate: Candidate, leader: Candidate, errors: float) -> bool:
        """Unless it trails by so many standard errors, or by more than it can make up."""
        if not (self.rules.allow(candidate) and candidate.measured):
            return False
        if not self.rules.allow(leader):
            return True
        changes = _changes(candidate, leader)
        rest = [outcome.score or 0 for outcome in leader.outcomes[len(candidate.outcomes) :]]
        ceiling = max([1, *(o.score or 0 for o in (*leader.outcomes, *candidate.outcomes))])
        slack = self.rules.margin * len(self.examples) if candidate.price < leader.price else -_TINY
        within_reach = sum(changes) + ceiling * len(rest) - sum(rest) + slack >= 0
        return within_reach and -sum(changes) <= errors * math.hypot(*changes) + max(slack, 0)

    @staticmethod
    def _lead(candidate: Candidate, other: Candidate) -> float:
        return statistics.fmean(_changes(candidate, other) or [0])


def front(candidates: Sequence[Candidate], quality: dict[Candidate, float]) -> list[Candidate]:
    """Those that no other matches for less, the cheapest first."""
    points: list[Candidate] = []
    for each in sorted(candidates, key=lambda each: (each.price, -quality[each])):
        if not points or quality[each] > quality[points[-1]] + _TINY:
            points.append(each)
    return points


def _changes(candidate: Candidate, other: Candidate) -> list[float]:
    return [
        new.score - old.score
        for new, old in zip(candidate.outcomes, other.outcomes, strict=False)
        if old.score is not None and new.score is not None
    ]


def _mean(outcomes: Sequence[Outcome]) -> float:
    return statistics.fmean([o.score for o in outcomes if o.score is not None] or [0])
