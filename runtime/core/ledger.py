"""The account behind a budget: what a block has spent, and what its requests have reserved.

Ledgers form a chain from the innermost block to the outermost. A request reserves the most that it
can cost in all of them before it is sent, and is charged to all of them afterwards.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import dspy

from stratagem.runtime.core.errors import BudgetExceededError, failed_request
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.stop_reason import StopReason

_LOCK = threading.Lock()
_NOTHING, _ONE_CALL = Usage(), Usage(calls=1)
_HANDOVER_SECONDS = 0.05
_REASONS = {
    "calls": StopReason.CALL_LIMIT,
    "tokens": StopReason.TOKEN_LIMIT,
    "seconds": StopReason.TIME_LIMIT,
    "cost": StopReason.COST_LIMIT,
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of a `Budget`, which says what each of them counts."""

    calls: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    cost: float | None = None


class Rate(NamedTuple):
    """A request's worst case in one unit, which is tokens or dollars.

    Attributes:
        prompt: The upper bound for the prompt.
        per_token: The amount for each token of the reply.
        final_answer: The amount to keep back for each call that a pattern holds for its answer.
    """

    prompt: float
    per_token: float
    final_answer: float = 0.0


@dataclass(frozen=True)
class Reservation:
    """What a request asks to set aside.

    Attributes:
        rates: By the name of the limit, "tokens" or "cost".
        max_tokens: The longest reply that it wants. It gets less when no more is left.
        min_tokens: The shortest reply that is worth sending it for.
        exclusive: Whether its rates are only a guess, so that it must be alone in flight.
        loop: The event loop that has to run for it to finish, if any.
    """

    rates: dict[str, Rate]
    max_tokens: int
    min_tokens: int
    exclusive: bool = False
    loop: object = None


class Ledger:
    """Counts what a block spends, and admits a request only if it fits every budget around it.

    Attributes:
        outer_refusal: Why a budget further out, not its own, refused it a request, if one did.
        kept_back: What requests must leave unspent of its own budget.
        failed_request: A request that failed in the block, if a pattern went on without it.
        cut_off: Whether the last reply charged to it ended at the token limit.
        saw_gold: Whether an evaluator in the block knew the right answer.
        waited_for_rate: Whether a request in the block waited for a rate limit.
    """

    def __init__(self, parent: Ledger | None, budget: Limits | None = None) -> None:
        self.usage = self.kept_back = _NOTHING
        self.outer_refusal: BudgetExceededError | None = None
        self.failed_request: dspy.LMError | None = None
        self.cut_off = False
        self.saw_gold = False
        self.waited_for_rate = False
        self._budget = budget
        self._saved_by_cache = _NOTHING
        self._outer: tuple[Ledger, ...] = parent._chain if parent else ()
        self._deadline: float = parent._deadline if parent else math.inf
        if budget and budget.seconds is not None:
            self._deadline = min(self._deadline, time.monotonic() + budget.seconds)
        self._held = 0  # Calls held for a final answer, here or further in.
        self._credit = 0  # Those of them that this ledger may now use.
        self._dollars = 0.0  # Unlike `usage.cost`, never None.
        self._in_flight: dict[Ledger, tuple[dict[str, float], object]] = {}
        self._reserved: dict[str, float] = {}  # The worst case of its own request.
        self._forfeited = defaultdict[str, float](float)
        self._depth: int = parent._depth if parent else 0  # How many runs it lies in.
        self._deepest = 0

    @property
    def _chain(self) -> tuple[Ledger, ...]:
        return (self, *self._outer)

    def open_run(self, seconds_before: float = 0.0) -> None:
        """Mark this as the ledger of a pattern's run, which took so long before a pause."""
        if seconds_before and self._budget and self._budget.seconds is not None:
            left = self._budget.seconds - seconds_before
            self._deadline = min(self._deadline, time.monotonic() + left)
        self._depth += 1
        for ledger in self._outer:
            ledger._deepest = max(ledger._deepest, self._depth - ledger._depth)

    def also_charge(self, payer: Ledger) -> None:
        """Put this ledger under a second chain as well, such as that of a search."""
        self._outer += payer._chain

    def restore(self, usage: Usage) -> None:
        """Count what an earlier process spent of this budget. Outer ledgers are not charged."""
        self.usage += usage
        self._dollars += usage.cost or 0

    @property
    def uncached(self) -> Usage:
        """What the usage would have been without cache hits."""
        return replace(self.usage, cache_hits=0) + self._saved_by_cache

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0)

    @property
    def calls_left(self) -> int | None:
        left = self.left("calls")
        return None if left is None else int(left)

    def left(self, unit: str) -> float | None:
        """What the tightest budget has left in "calls", "tokens" or "cost". None if unlimited."""
        return min((max(each._room(unit), 0) for each in self._limiting(unit)), default=None)

    def affords(self, usage: Usage, seconds: float) -> bool:
        """True if so much more would fit every limit."""
        if self.seconds_left is not None and seconds > self.seconds_left:
            return False
        amounts = _amounts(usage).items()
        return all(each._room(unit) >= n for unit, n in amounts for each in self._limiting(unit))

    def check(self) -> None:
        """Raise `BudgetExceededError` if any limit has been reached."""
        with _LOCK:
            self._check(self._chain)

    def reserve(self, request: Reservation, blocked: Collection[object] = ()) -> int | None:
        """Set aside the worst case of this ledger's one request, until `release`.

        Args:
            blocked: The event loops that can't run while the caller waits.

        Returns:
            The longest reply that is paid for, or None if requests in flight must finish first.

        Raises:
            BudgetExceededError: If too little is left, and waiting would free nothing.
        """
        with _LOCK:
            granted, is_final = request.max_tokens, any(each._credit for each in self._chain)
            for unit, rate in request.rates.items():
                for ledger in self._limiting(unit):
                    others = ledger._in_flight.values()
                    room = ledger._room(unit) - sum(amounts.get(unit, 0) for amounts, _ in others)
                    room -= rate.prompt + (0 if is_final else ledger._held * rate.final_answer)
                    is_short = room < request.max_tokens * rate.per_token
                    if is_short or request.exclusive:
                        if any(loop is None or loop not in blocked for _, loop in others):
                            return None
                        if room < request.min_tokens * rate.per_token:
                            raise self._refusal(ledger, unit, "has too little left for a request")
                    if is_short:
                        granted = min(granted, int(room / rate.per_token))
            self._reserved = {
                unit: rate.prompt + granted * rate.per_token for unit, rate in request.rates.items()
            }
            amounts = {k: math.inf if request.exclusive else n for k, n in self._reserved.items()}
            for ledger in self._chain:
                ledger._in_flight[self] = amounts, request.loop
            return granted

    def release(self) -> None:
        """Give back what `reserve` set aside. Call it after the request has been charged."""
        with _LOCK:
            for ledger in self._chain if self in self._in_flight else ():
                ledger._in_flight.pop(self, None)

    def forfeit(self) -> None:
        """Keep the reservation of an abandoned request, which the server may still bill."""
        with _LOCK:
            for ledger in self._chain if self in self._in_flight else ():
                ledger._in_flight.pop(self, None)
                for unit, amount in self._reserved.items():
                    ledger._forfeited[unit] += amount

    def admit(self) -> None:
        """Count a request that is about to be sent, or raise `BudgetExceededError`."""
        with _LOCK:
            owner = next((ledger for ledger in self._chain if ledger._credit), None)
            self._check([each for each in self._chain if not owner or each not in owner._chain])
            if owner:
                owner._unhold(1)
            for ledger in self._chain:
                ledger.usage += _ONE_CALL

    def refund(self) -> None:
        """Take back the count of a request that the server never took."""
        with _LOCK:
            for ledger in self._chain:
                ledger.usage += Usage(calls=-1)

    def charge(self, reply: Usage, *, cached: bool, cut_off: bool) -> None:
        """Add the tokens and cost of an admitted request, or count a cache hit."""
        usage = Usage(cache_hits=1) if cached else reply
        with _LOCK:
            for ledger in self._chain:
                ledger.usage += usage
                if cached:
                    ledger._saved_by_cache += reply + _ONE_CALL
                ledger.cut_off = cut_off
                ledger._dollars += usage.cost or 0

    def charge_again(self, usage: Usage, *, cut_off: bool = False) -> None:
        """Count what was spent before a pause. It has been admitted once, so nothing refuses it."""
        with _LOCK:
            if owner := next((ledger for ledger in self._chain if ledger._credit), None):
                owner._unhold(min(usage.calls, owner._credit))
        self.charge(usage, cached=False, cut_off=cut_off)

    def note_gold(self) -> None:
        for ledger in self._chain:
            ledger.saw_gold = True

    def note_wait_for_rate(self) -> None:
        for ledger in self._chain:
            ledger.waited_for_rate = True

    def note_survived(self, error: BaseException) -> None:
        """Record that a run continues after this error, so that a failed request isn't scored."""
        for ledger in self._chain:
            ledger.failed_request = ledger.failed_request or failed_request(error)

    def hold(self, calls: int) -> int:
        """Keep up to `calls` calls from everyone who shares a limit; return how many were free."""
        with _LOCK:
            left = self.calls_left
            held = calls if left is None else min(calls, left)
            for ledger in self._chain:
                ledger._held += held
            return held

    def grant(self, calls: int) -> None:
        """Make held calls usable, for this ledger alone."""
        with _LOCK:
            self._credit += calls

    def close(self) -> None:
        """Give back what was granted and not used."""
        with _LOCK:
            self._unhold(self._credit)

    @asynccontextmanager
    async def on_time(self) -> AsyncIterator[None]:
        """Cancel the block at the deadline, once runs nested in it have handed over their best."""
        if (seconds := self.seconds_left) is None:
            yield
            return
        loop, timeout = asyncio.get_running_loop(), asyncio.timeout(None)
        timer = loop.call_later(
            seconds, lambda: timeout.reschedule(loop.time() + self._deepest * _HANDOVER_SECONDS)
        )
        try:
            async with timeout:
                yield
        except TimeoutError:
            if timeout.expired():
                raise self.out_of_time() from None
            raise
        finally:
            timer.cancel()

    def out_of_time(self) -> BudgetExceededError:
        """The error for the deadline, in the name of the budget that set it."""
        owner = [each for each in self._chain if each._deadline == self._deadline][-1]
        return self._refusal(owner, "seconds", "has passed, so the time is up")

    def _limiting(self, unit: str) -> list[Ledger]:
        return [each for each in self._chain if getattr(each._budget, unit, None) is not None]

    def _room(self, unit: str) -> float:
        """What is left of its own limit in this unit."""
        spent = _amounts(self.usage) | {"cost": self._dollars}
        limit: float = getattr(self._budget, unit)
        held = self._held if unit == "calls" else 0
        return limit - spent[unit] - self._forfeited[unit] - held - _amounts(self.kept_back)[unit]

    def _unhold(self, calls: int) -> None:
        self._credit -= calls
        for ledger in self._chain:
            ledger._held -= calls

    def _check(self, ledgers: Collection[Ledger]) -> None:
        if self.seconds_left == 0:
            raise self.out_of_time()
        for ledger in ledgers:
            for unit in ("calls", "tokens", "cost") if ledger._budget else ():
                if getattr(ledger._budget, unit) is not None and ledger._room(unit) <= 0:
                    raise self._refusal(ledger, unit, "is spent")

    def _refusal(self, owner: Ledger, unit: str, problem: str) -> BudgetExceededError:
        limit = f"Budget({unit}={getattr(owner._budget, unit):g})"
        error = BudgetExceededError(f"{limit} {problem}. Increase it.", _REASONS[unit])
        for inner in self._chain[: self._chain.index(owner)]:
            inner.outer_refusal = error
        return error


def _amounts(usage: Usage) -> dict[str, float]:
    return {"calls": usage.calls, "tokens": usage.tokens, "cost": usage.cost or 0}
