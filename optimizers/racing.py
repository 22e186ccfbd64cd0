"""Racing a challenger against the best program so far, on the same examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import dspy

from stratagem.optimizers.running import Outcome, Runner
from stratagem.runtime.ledger import Ledger
from stratagem.runtime.record import Usage

_LAP = 8  # Examples between looks at the standings, whatever the concurrency.
_HEADROOM = 1.1  # For repairs, and for longer inputs than those seen.


@dataclass(eq=False)
class Candidate:
    """A program, and its outcomes on a leading part of the selection examples."""

    program: dspy.Module
    summary: str
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def mean(self) -> float:
        scores = [outcome.score for outcome in self.outcomes if outcome.score is not None]
        return sum(scores) / len(scores) if scores else 0.0

    def forecast(self, examples: int, concurrency: int) -> tuple[Usage, float]:
        """The usage and the seconds that so many more examples will take."""
        spent = sum((outcome.uncached for outcome in self.outcomes), Usage())
        scale = examples / len(self.outcomes) * _HEADROOM
        usage = Usage(
            calls=math.ceil(spent.calls * scale),
            prompt_tokens=math.ceil(spent.tokens * scale),
            cost=(spent.cost or 0) * scale,
        )
        return usage, sum(outcome.seconds for outcome in self.outcomes) * scale / concurrency


@dataclass
class Race:
    """Each challenger runs in one stretch, which keeps the server's prefix cache warm.

    Attributes:
        kept_back: How many examples the winner must still be run on afterwards.
        too_dear: How many challengers were dropped only for want of budget.
    """

    runner: Runner
    ledger: Ledger
    examples: Sequence[dspy.Example]
    leader: Candidate
    kept_back: int
    too_dear: int = 0

    def has_room(self) -> bool:
        return self._affords(self.leader, len(self.examples))

    async def challenge(self, challenger: Candidate) -> float:
        """Run it until it is out or has won. Return an estimate of its score on all examples."""
        changes: list[float] = []
        for start in range(0, len(self.examples), _LAP):
            lap = self.examples[start : start + _LAP]
            challenger.outcomes += await self.runner.run(challenger.program, lap)
            changes = self._changes(challenger)
            left = len(self.examples) - len(challenger.outcomes)
            if self._is_behind(changes, left):
                break
            if not self._affords(challenger, left):
                self.too_dear += 1
                break
        else:
            if self._has_won(challenger, changes):
                self.leader = challenger
                return challenger.mean
        return self.leader.mean + sum(changes) / max(len(changes), 1)

    def _affords(self, candidate: Candidate, examples: int) -> bool:
        forecast = candidate.forecast(examples + self.kept_back, self.runner.concurrency)
        return self.ledger.affords(*forecast)

    def _changes(self, challenger: Candidate) -> list[float]:
        return [
            new.score - old.score
            for old, new in zip(self.leader.outcomes, challenger.outcomes, strict=False)
            if old.score is not None and new.score is not None
        ]

    def _is_behind(self, changes: list[float], left: int) -> bool:
        """By more than one standard error, or by more than the leader has yet to drop."""
        rest = [o.score or 0 for o in self.leader.outcomes[len(self.examples) - left :]]
        ceiling = max([1, *(o.score or 0 for o in self.leader.outcomes)])
        return -sum(changes) > min(math.hypot(*changes), ceiling * len(rest) - sum(rest))

    def _has_won(self, challenger: Candidate, changes: list[float]) -> bool:
        if 2 * len(changes) < len(self.examples):  # Too many requests failed to tell.
            return False
        if not math.isclose(sum(changes), 0, abs_tol=1e-9):
            return sum(changes) > 0
        tokens = [sum(o.uncached.tokens for o in c.outcomes) for c in (challenger, self.leader)]
        return tokens[0] < tokens[1]
