"""What a search has spent, and whether it may spend more. Nothing else adds up its usage."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from stratagem.optimizers.storage.reservations import Reservations
from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.errors import BudgetExceededError
from stratagem.runtime.core.ledger import Ledger, Limits
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.response_cache import StoredReply

if TYPE_CHECKING:  # It brings in SQLAlchemy, which loading a program must not pay for.
    from stratagem.optimizers.storage.store import Store

_MOST_OVER_MEAN = 6
_NEAR_THE_END = 0.7


@dataclass(frozen=True)
class Forecast:
    """What some work is expected to take."""

    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0

    def __add__(self, other: "Forecast") -> "Forecast":
        return Forecast(self.usage + other.usage, self.seconds + other.seconds)


class Spending:
    """A search plans by `used`, which counts a stored reply like a new one, so that it decides the
    same when it is replayed. It is held to `paid`, which the store keeps over all its processes.

    Attributes:
        ledger: This process's share, by which the deadline and the budgets around the search bind.
        kept_back: What requests must leave for the final measurement.
        was_refused: Whether a request was refused because `paid` had reached the budget.
        in_flight: Who is fetching each reply. Others that want it wait, and so never pay for it.
    """

    def __init__(self, budget: Budget, ledger: Ledger, store: "Store") -> None:
        self.used = Usage()
        self.kept_back = Forecast()
        self.was_refused = False
        self.in_flight: dict[str, object] = {}
        self.ledger = ledger
        self.reservations = Reservations()
        self._store = store
        self._budget = budget
        self._started = time.monotonic()

    @property
    def paid(self) -> Usage:
        return self._store.usage()

    @property
    def counts_only_calls(self) -> bool:
        return self._budget == Budget(calls=self._budget.calls)

    @property
    def calls_lost(self) -> int:
        """Those that failed, if the budget is near its end."""
        paid, most = self.paid.calls, self._budget.calls
        return self._store.failures() if most and paid >= _NEAR_THE_END * most else 0

    @property
    def share_used(self) -> float:
        """Of the tightest limit."""
        return self.share_after(Forecast())

    def share_after(self, forecast: Forecast) -> float:
        used, budget = self.used + forecast.usage, self._budget
        return max(
            _share(used.calls, budget.calls),
            _share(used.tokens, budget.tokens),
            _share(used.cost or 0, budget.cost),
            _share(time.monotonic() - self._started + forecast.seconds, budget.seconds),
        )

    def affords(self, forecast: Forecast) -> bool:
        total = self.used + forecast.usage
        # The last request needs room for the most that it may cost, not for its likely cost.
        mean = (self.used.cost or 0) / max(self.used.calls, 1)
        room = _MOST_OVER_MEAN * mean + self.reservations.for_a_reply
        needed = Limits(calls=total.calls, tokens=total.tokens, cost=(total.cost or 0) + room)
        fits_ledger = self.ledger.affords(forecast.usage, forecast.seconds)
        return fits_ledger and _is_within(needed, self._budget)

    def reserve(self, owner: object, call: ModelCall) -> bool:
        """Whether the request may go on to be admitted, or must wait for others to end."""
        if self._budget.cost is None:
            return True
        left = self._budget.cost - (self.paid.cost or 0) - (self.kept_back.usage.cost or 0)
        return self.reservations.hold(owner, call, left)

    def admit(self) -> None:
        """Count a request that is about to be sent, or refuse it."""
        kept, budget = self.kept_back.usage, self._budget
        with_this = replace(kept, calls=kept.calls + 1)
        if kept.calls and not self.ledger.affords(with_this, self.kept_back.seconds):
            raise BudgetExceededError("The rest of the budget is kept for the test.")
        self.ledger.check()
        if not self._store.admit(
            calls=_less(budget.calls, kept.calls),
            tokens=_less(budget.tokens, kept.tokens),
            cost=_less(budget.cost, (kept.cost or 0) + self.reservations.total),
        ):
            self.was_refused = True
            raise BudgetExceededError(
                "This search has spent its budget. Raise it (--max-calls or --max-cost) to go on, "
                "or name a new storage to start afresh."
            )
        self.ledger.admit()

    def refund(self) -> None:
        self._store.refund()
        self.ledger.refund()

    def count_reply(self, reply: StoredReply, *, is_new: bool) -> None:
        """Pay for a reply that has just arrived. A stored one, or a cache hit, is free."""
        is_paid = is_new and not reply.cached
        self.reservations.note_reply(reply.usage)
        if is_paid:
            self._store.add_usage(reply.usage)
        self.ledger.charge(reply.usage, cached=not is_paid, cut_off=False)

    def count_run(self, usage: Usage) -> None:
        """Add a finished run, made here or by another worker, to what the search plans by."""
        self.used += usage

    @staticmethod
    def usage_of(replies: Iterable[StoredReply]) -> Usage:
        """What a run's replies cost, whenever that was paid."""
        return sum((replace(reply.usage, calls=1) for reply in replies), Usage())

    def stages(self) -> Iterator[None]:
        """Plan with each smaller budget that the search was finished on, and then with its own.

        A search on a raised budget thus retraces all that it has paid for, and goes on from there.
        """
        whole, earlier = self._budget, self._store.budgets()
        smaller = [each for each in earlier if _is_within(each, whole) and each != whole]
        for budget in [*sorted(smaller, key=_amounts), whole]:
            self._budget, self.was_refused = budget, False
            yield
        if whole.seconds is None and all(_is_within(each, whole) for each in earlier):
            self._store.add_budget(whole)


def _share(spent: float, limit: float | None) -> float:
    return spent / limit if limit else 0.0


def _less(limit: float | None, kept: float) -> float | None:
    return limit - kept if limit else limit


def _amounts(limits: Limits) -> list[float]:
    return [math.inf if x is None else x for x in (limits.calls, limits.tokens, limits.cost)]


def _is_within(limits: Limits, other: Limits) -> bool:
    return all(mine <= its for mine, its in zip(_amounts(limits), _amounts(other), strict=True))
