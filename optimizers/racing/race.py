"""Racing candidates on the same examples, so that losers are dropped early.

Every newcomer runs one lap, and goes on at once only while it is clearly ahead. What is left at the
end goes lap by lap to whichever could still turn out best (an upper confidence bound), and paired
tests against the leader drop the rest. A race on many examples runs eight laps at a time.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import dspy

from stratagem.optimizers.racing.candidate import Candidate, mean_score
from stratagem.optimizers.racing.standings import standings
from stratagem.optimizers.scoring.running import Outcome, all_of
from stratagem.runtime.core.errors import BudgetExceededError

_LAP = 8  # Examples between looks at the standings, whatever the concurrency.
_LAPS_AT_ONCE, _FEWEST_FOR_A_WIDE_RACE = 8, 96
_OPTIMISM = 1.5  # In standard errors.
_TINY = 1e-9


@dataclass(frozen=True)
class Rules:
    """How a winner is chosen. See `Search` for the meanings."""

    margin: float = 0.01
    max_tokens: int | None = None
    max_calls: int | None = None

    def allow(self, candidate: Candidate) -> bool:
        if self.max_tokens and candidate.tokens > self.max_tokens:
            return False
        return not self.max_calls or candidate.calls <= self.max_calls


class Measurer(Protocol):
    """What a race needs: scores, and to know what the budget allows. It never calls the race."""

    async def measure(
        self, candidate: Candidate, examples: Sequence[dspy.Example]
    ) -> list[Outcome]: ...

    def affords(self, candidate: Candidate, runs: int) -> bool:
        """Whether so many more runs fit the budget, and then the test if it wins."""

    def note_standing(self, *, leader: Candidate, winner: Candidate) -> None:
        """Is told the standing after each stretch, so that it can keep back the winner's test."""


class Race:
    """A candidate runs in long stretches, which keeps the server's prefix cache warm.

    Args:
        may_widen: False for a search that began before races were wide.

    Attributes:
        candidates: In the order in which they entered. The first is the program as given.
        examples: More may be added at the end.
        ran_out_of_budget: Whether one was held back only for want of budget.
    """

    def __init__(
        self,
        measurer: Measurer,
        examples: Sequence[dspy.Example],
        start: Candidate,
        rules: Rules,
        *,
        may_widen: bool = True,
    ) -> None:
        self.candidates = [start]
        self.examples = examples
        self.rules = rules
        self.ran_out_of_budget = False
        self._measurer = measurer
        self._may_widen = may_widen
        self._leaders: dict[object, Candidate] = {}  # Each holds until the next run.

    @property
    def width(self) -> int:
        """How many laps run at once. Like every decision, it ignores the concurrency."""
        is_wide = self._may_widen and len(self.examples) >= _FEWEST_FOR_A_WIDE_RACE
        return _LAPS_AT_ONCE if is_wide else 1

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
        runs = sum(len(each.outcomes) for each in self.candidates)
        if (stage := (len(self.examples), runs)) not in self._leaders:
            allowed = list(filter(self.rules.allow, self.finishers)) or [start]
            self._leaders[stage] = min(
                allowed, key=lambda each: (-round(self._lead(each, start), 9), each.price)
            )
        return self._leaders[stage]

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

    def is_too_long(self, candidate: Candidate) -> bool:
        """Whether most of its runs overflow the context window where the start's don't."""
        pairs = zip(candidate.outcomes, self.candidates[0].outcomes, strict=False)
        overflows = sum(own.overflowed and not start.overflowed for own, start in pairs)
        return 2 * overflows > len(candidate.outcomes)

    def has_room(self) -> bool:
        """Whether a newcomer that costs as much as the leader could be seen through, and with it
        one of those that wait."""
        waiting = [self.left(each) for each in self.candidates if len(each.outcomes) > 1]
        runs = len(self.examples) + max(waiting, default=0) + (self.width - 1) * _LAP
        return self._measurer.affords(self.leader, runs)

    async def enter(self, *newcomers: Candidate, promote: bool = True, probe: bool = True) -> None:
        """Run each for one lap. With `promote`, one alone goes on for as long as it stands out, and
        several are followed by laps for the most promising of all.

        With `probe`, one run goes ahead. It warms the cache, and shows whether the rest could be
        paid for.
        """
        self.candidates += newcomers
        fit = list(newcomers)
        if probe:
            await self._advance(dict.fromkeys(fit, 1))
            fit = [each for each in fit if not self.is_too_long(each) and self._can_finish(each)]
        await self._advance(dict.fromkeys(fit, _LAP))
        if promote and len(fit) > 1:
            await self.promote()
        elif promote and fit:
            while self._stands_out(fit[0]) and self._can_finish(fit[0]):
                await self._stretch(fit[0])

    async def promote(self) -> bool:
        """Give the next laps to the most promising candidates. Return whether any was worth one."""
        leader = self.leader
        hopefuls = [c for c in self.candidates if self._may_win(c, leader) and self._can_finish(c)]
        if not hopefuls:
            return False
        scores = [[outcome.score for outcome in each.outcomes] for each in self.candidates]
        table = dict(zip(self.candidates, standings(scores, len(self.examples)), strict=True))
        goals = {each: len(each.outcomes) for each in hopefuls}

        def can_finish(candidate: Candidate, more: int = 0) -> bool:
            others = sum(goals[c] - len(c.outcomes) for c in goals if c is not candidate)
            return self._measurer.affords(candidate, self.left(candidate) + others + more)

        def upper_bound(candidate: Candidate) -> float:
            """The laps that it has been given already will narrow its error."""
            narrowing = math.sqrt(len(candidate.outcomes) / goals[candidate])
            return table[candidate].strength + _OPTIMISM * table[candidate].error * narrowing

        for _ in range(self.width):
            if not (able := [c for c in goals if goals[c] < len(self.examples) and can_finish(c)]):
                break
            # Of equals, `max` takes the first to have entered, which was proposed as the likelier.
            likeliest = max(able, key=lambda each: table[each].strength)
            # Only a finisher can win, so a gamble must leave enough to see the likeliest through.
            is_ahead = table[likeliest].strength > table[leader].strength
            must_finish = is_ahead and not can_finish(likeliest, more=_LAP)
            chosen = likeliest if must_finish else max(able, key=upper_bound)
            goals[chosen] = min(_end_of_lap(goals[chosen]), len(self.examples))
        await self._advance({c: goal for c, goal in goals.items() if goal > len(c.outcomes)})
        return True

    async def finish(self) -> None:
        """Spend what is left, until the budget ends or nobody can catch the leader."""
        while await self.promote():
            pass

    async def see_through(self, candidate: Candidate) -> None:
        """Run it lap by lap for as long as it may win."""
        while self._may_win(candidate, self.leader) and self._can_finish(candidate):
            await self._stretch(candidate)

    async def complete(self, candidate: Candidate) -> None:
        """Run it on all the examples, whatever its chances, if the budget allows."""
        if self._measurer.affords(candidate, self.left(candidate)):
            await self._advance({candidate: len(self.examples)})

    async def _advance(self, goals: Mapping[Candidate, int]) -> None:
        """Run each up to so many examples. If the budget cuts one off, none of this counts."""

        async def measured(candidate: Candidate) -> list[Outcome] | BudgetExceededError:
            examples = self.examples[len(candidate.outcomes) : goals[candidate]]
            try:
                return await self._measurer.measure(candidate, examples)
            except BudgetExceededError as refusal:
                return refusal  # The others' requests are paid for, and are let finish.

        found: dict[Candidate, list[Outcome]] = {}
        for candidate, result in zip(goals, await all_of(map(measured, goals)), strict=True):
            if isinstance(result, BudgetExceededError):
                raise result
            found[candidate] = result
        for candidate, outcomes in found.items():
            candidate.outcomes += outcomes
        if found:
            self._measurer.note_standing(leader=self.leader, winner=self.winner)

    async def _stretch(self, candidate: Candidate) -> None:
        """A lap, or in a wide race as many as its runs so far give reason for."""
        done = len(candidate.outcomes)
        more_laps = min(self.width, max(4 * done // _LAP, 1)) - 1
        await self._advance({candidate: _end_of_lap(done) + more_laps * _LAP})

    def _can_finish(self, candidate: Candidate) -> bool:
        affordable = self._measurer.affords(candidate, self.left(candidate))
        self.ran_out_of_budget |= not affordable
        return affordable

    def _stands_out(self, candidate: Candidate) -> bool:
        """Whether nobody did better this far, and it leads by more than a standard error."""
        leader, done = self.leader, len(candidate.outcomes)
        if not self._may_win(candidate, leader):
            return False
        mean = candidate.mean
        rivals = [c for c in self.candidates if len(c.outcomes) >= done and self.rules.allow(c)]
        if any(mean_score(each.outcomes[:done]) > mean for each in rivals):
            return False
        changes = _changes(candidate, leader)
        return sum(changes) > math.hypot(*changes) + _TINY or not self.rules.allow(leader)

    def _may_win(self, candidate: Candidate, leader: Candidate) -> bool:
        """Unless it trails by more than a standard error, or by more than it can make up."""
        if not (self.left(candidate) and candidate.measured and self.rules.allow(candidate)):
            return False
        if self.is_too_long(candidate):
            return False
        if not self.rules.allow(leader):
            return True
        changes = _changes(candidate, leader)
        rest = [outcome.score or 0 for outcome in leader.outcomes[len(candidate.outcomes) :]]
        ceiling = max([1, *(o.score or 0 for o in (*leader.outcomes, *candidate.outcomes))])
        slack = self.rules.margin * len(self.examples) if candidate.price < leader.price else -_TINY
        within_reach = sum(changes) + ceiling * len(rest) - sum(rest) + slack >= 0
        return within_reach and -sum(changes) <= math.hypot(*changes) + max(slack, 0)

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


def _end_of_lap(done: int) -> int:
    return (done // _LAP + 1) * _LAP


def _changes(candidate: Candidate, other: Candidate) -> list[float]:
    return [
        new.score - old.score
        for new, old in zip(candidate.outcomes, other.outcomes, strict=False)
        if old.score is not None and new.score is not None
    ]
