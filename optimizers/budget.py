"""A search's budget: what has been used, and how the rest is divided."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stratagem.optimizers.forecast import Forecast
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.ledger import Ledger, Limits
from stratagem.runtime.core.record import Usage

if TYPE_CHECKING:
    from stratagem.optimizers.store import Store

# The last request needs room for its worst case, which is about so many times the mean.
_WORST_CASE = 6


class SearchBudget:
    """Plans a search's spending. The ledgers enforce it, as they do for any `Budget`.

    Plans count a replayed reply like a new one, so that a resumed search decides as before.

    Args:
        process: The ledger of this call of `compile`, under any budgets around it.

    Attributes:
        used: What the search's distinct replies cost, whenever that was paid.
        ledger: What the search has really paid, over all its restarts.
        limits: The budget of the present round.
        reserved: The fraction of that which is set aside for later proposers.
    """

    def __init__(self, budget: Budget, process: Ledger, store: "Store") -> None:
        self.used = Usage()
        self.ledger = Ledger(process, budget)
        self.ledger.restore(store.usage())
        self.limits = self._whole = budget
        self.reserved = 0.0
        self._process, self._store = process, store
        self._started = time.monotonic()
        self._share_ends_at = 1.0

    @contextmanager
    def share(self, fraction: float) -> Iterator[None]:
        """Give a block this fraction of what is left of the present share."""
        outer, used = self._share_ends_at, self._fraction_used(Forecast())
        self._share_ends_at = used + (outer - used) * fraction
        try:
            yield
        finally:
            self._share_ends_at = outer

    def fits_share(self, forecast: Forecast) -> bool:
        """True if the present share has not ended, and won't be exceeded by this work."""
        end = self._share_ends_at
        return self._fraction_used(Forecast()) < end and self._fraction_used(forecast) <= end

    def affords(self, forecast: Forecast) -> bool:
        """True if this work fits the whole budget, and every budget around the search."""
        used, more = self.used, forecast.usage
        last = 1 + _WORST_CASE / max(used.calls, 1)
        needed = Limits(
            calls=used.calls + more.calls,
            tokens=math.ceil(used.tokens * last + more.tokens),
            cost=(used.cost or 0) * last + (more.cost or 0),
        )
        limits = [limit * (1 - self.reserved) for limit in _amounts(self.limits)]
        fits = all(amount <= limit for amount, limit in zip(_amounts(needed), limits, strict=True))
        return fits and self._process.affords(more, forecast.seconds)

    def keep_back(self, forecast: Forecast) -> None:
        """Refuse any request that would leave less than this of the present round's budget."""
        self.ledger.kept_back = forecast.usage

    def rounds(self) -> Iterator[None]:
        """Plan with each smaller budget that the search was completed with, and then its own.

        A search whose budget was increased thus replays all that it has paid for, and continues.
        """
        whole, earlier = self._whole, self._store.budgets()
        smaller = [each for each in earlier if _is_within(each, whole) and each != whole]
        for limits in (*sorted(smaller, key=_amounts), whole):
            self.limits = limits
            yield
        if whole.seconds is None and all(_is_within(each, whole) for each in earlier):
            self._store.add_budget(whole)

    def describe(self) -> str:
        """The limit that is nearest to being reached, such as "300 calls"."""
        fractions = self._fractions(Forecast())
        unit = max(fractions, key=fractions.__getitem__, default="calls")
        limit = getattr(self.limits, unit) or 0
        return f"${limit:g}" if unit == "cost" else f"{limit:,g} {unit}"

    def _fraction_used(self, forecast: Forecast) -> float:
        return max(self._fractions(forecast).values(), default=0.0)

    def _fractions(self, forecast: Forecast) -> dict[str, float]:
        used = self.used + forecast.usage
        seconds = time.monotonic() - self._started + forecast.seconds
        spent = {"calls": used.calls, "tokens": used.tokens, "cost": used.cost, "seconds": seconds}
        limits = {unit: limit for unit, limit in vars(self.limits).items() if limit}
        return {unit: (spent[unit] or 0) / limit for unit, limit in limits.items()}


def _amounts(limits: Limits) -> list[float]:
    return [math.inf if x is None else x for x in (limits.calls, limits.tokens, limits.cost)]


def _is_within(limits: Limits, other: Limits) -> bool:
    return all(mine <= its for mine, its in zip(_amounts(limits), _amounts(other), strict=True))
