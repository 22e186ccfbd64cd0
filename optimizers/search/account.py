"""A search's budget: what it plans with, and what it is held to."""

import math
import operator
import time
from collections.abc import Iterator
from dataclasses import replace

from stratagem.optimizers.search.store import Store
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.errors import BudgetExceededError
from stratagem.runtime.common.record import Usage
from stratagem.runtime.context.ledger import Ledger


class Account:
    """Plans go by `used`, which counts a stored reply like a new one, so that a search decides the
    same when it is replayed. Requests are admitted by the store, which knows what was really paid.

    Attributes:
        kept_back: The usage and the seconds that requests must leave for the final measurement.
        refused: Whether the store has refused a request.
    """

    def __init__(self, budget: Budget, ledger: Ledger, store: Store) -> None:
        self.used = Usage()
        self.kept_back = Usage(), 0.0
        self.refused = False
        self.ledger = ledger
        self.store = store
        self._budget = budget
        self._started = time.monotonic()

    def stages(self) -> Iterator[None]:
        """Plan with each smaller budget that the search was finished on, and then with its own.

        A search on a raised budget thus retraces all that it has paid for, and goes on from there.
        """
        whole, earlier = self._budget, self.store.budgets()
        smaller = [each for each in earlier if _is_within(each, whole) and each != whole]
        for budget in [*sorted(smaller, key=_limits), whole]:
            self._budget, self.refused = budget, False
            yield
        if whole.seconds is None and all(_is_within(each, whole) for each in earlier):
            self.store.add_budget(whole)

    @property
    def share_used(self) -> float:
        """Of the tightest limit."""
        pairs = [
            *self._against(self.used),
            (time.monotonic() - self._started, self._budget.seconds),
        ]
        return max((spent / limit for spent, limit in pairs if limit), default=0.0)

    def affords(self, usage: Usage, seconds: float) -> bool:
        return self.ledger.affords(usage, seconds) and all(
            limit is None or spent <= limit for spent, limit in self._against(self.used + usage)
        )

    def admit(self) -> None:
        usage, seconds = self.kept_back
        if usage.calls and not self.ledger.affords(replace(usage, calls=usage.calls + 1), seconds):
            raise BudgetExceededError("The rest of the budget is kept for the test.")
        self.ledger.check()
        if not self.store.admit(*(limit and limit - kept for kept, limit in self._against(usage))):
            self.refused = True
            raise BudgetExceededError(
                "This search has spent its budget. Raise it (--max-calls) to go on, or name a new "
                "storage to start afresh."
            )
        self.ledger.admit()

    def _against(self, usage: Usage) -> list[tuple[float, float | None]]:
        budget = self._budget
        return [
            (usage.calls, budget.calls),
            (usage.tokens, budget.tokens),
            (usage.cost or 0, budget.cost),
        ]


def _limits(budget: Budget) -> list[float]:
    return [math.inf if x is None else x for x in (budget.calls, budget.tokens, budget.cost)]


def _is_within(budget: Budget, other: Budget) -> bool:
    return all(map(operator.le, _limits(budget), _limits(other)))
