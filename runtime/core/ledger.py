"""The running account behind a budget.

Ledgers form a chain from the innermost block to the outermost. A request must be admitted by
all of them, and is charged to all of them.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import dspy

from stratagem.runtime.core.errors import BudgetExceededError, failed_request
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.stop_reason import StopReason

_LOCK = threading.Lock()
_NOTHING, _ONE_CALL = Usage(), Usage(calls=1)
_SECONDS_TO_HAND_OVER = 0.05


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of a `Budget`, which says what each of them counts."""

    calls: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    cost: float | None = None


class Ledger:
    """What a block has spent, and whether it may spend more.

    Attributes:
        hit_outer_limit: Whether a limit further out, not its own, refused it a request.
        failed_request: A request that failed in the block, if a pattern went on without it.
        cut_off: Whether the last reply charged to it ended at the token limit.
        saw_gold: Whether an evaluator in the block knew the right answer.
        waited_for_rate: Whether a request in the block waited for a rate limit.
    """

    def __init__(self, parent: Ledger | None, budget: Limits | None = None) -> None:
        self.usage = _NOTHING
        self.hit_outer_limit = False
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
        self._held = 0  # Calls kept back here or further in.
        self._credit = 0  # Those of them that this ledger may now use.
        self._dollars = 0.0
        self._most_tokens = 0
        self._most_dollars = 0.0
        self._depth: int = parent._depth if parent else 0  # How many runs it lies in.
        self._deepest = 0

    def open_run(self, seconds_before: float = 0.0) -> None:
        """Note that this is the ledger of a pattern's run, which took so long before a pause."""
        if seconds_before and self._budget and self._budget.seconds is not None:
            left = self._budget.seconds - seconds_before
            self._deadline = min(self._deadline, time.monotonic() + left)
        self._depth += 1
        for ledger in self._outer:
            ledger._deepest = max(ledger._deepest, self._depth - ledger._depth)

    @property
    def uncached(self) -> Usage:
        """What the usage would have been without cache hits."""
        return replace(self.usage, cache_hits=0) + self._saved_by_cache

    @property
    def _chain(self) -> tuple[Ledger, ...]:
        return (self, *self._outer)

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0)

    @property
    def calls_left(self) -> int | None:
        return min(
            (
                max(ledger._budget.calls - ledger.usage.calls - ledger._held, 0)
                for ledger in self._chain
                if ledger._budget and ledger._budget.calls is not None
            ),
            default=None,
        )

    def affords(self, usage: Usage, seconds: float) -> bool:
        """Whether so much more would fit every limit."""
        if self.seconds_left is not None and seconds > self.seconds_left:
            return False
        return all(ledger._has_room_for(usage) for ledger in self._chain)

    def _has_room_for(self, usage: Usage) -> bool:
        if (budget := self._budget) is None:
            return True
        return (
            _is_within(self.usage.calls + self._held + usage.calls, budget.calls)
            and _is_within(self.usage.tokens + usage.tokens, budget.tokens)
            and _is_within(self._dollars + (usage.cost or 0), budget.cost)
        )

    def check(self) -> None:
        """Raise what `admit` would, if this ledger has no calls kept back for it."""
        if self.seconds_left == 0:
            raise self.out_of_time()
        with _LOCK:
            self._check(self._chain)

    def admit(self) -> None:
        """Count a request that is about to be sent, or refuse it."""
        with _LOCK:
            if self.seconds_left == 0:
                raise self.out_of_time()
            if owner := next((ledger for ledger in self._chain if ledger._credit), None):
                self._check(self._chain[: self._chain.index(owner)])
                owner._release(1)
            else:
                self._check(self._chain)
            for ledger in self._chain:
                ledger.usage += _ONE_CALL

    def refund(self) -> None:
        """Take back the count of a request that the server never took."""
        with _LOCK:
            for ledger in self._chain:
                ledger.usage += Usage(calls=-1)

    def charge(self, reply: Usage, *, cached: bool, cut_off: bool) -> None:
        """Add the tokens and cost of an admitted request, or note a cache hit."""
        usage = Usage(cache_hits=1) if cached else reply
        with _LOCK:
            for ledger in self._chain:
                ledger.usage += usage
                if cached:
                    ledger._saved_by_cache += reply + _ONE_CALL
                ledger.cut_off = cut_off
                ledger._dollars += usage.cost or 0
                ledger._most_tokens = max(ledger._most_tokens, usage.tokens)
                ledger._most_dollars = max(ledger._most_dollars, usage.cost or 0)
        if usage.cost is None and any(
            ledger._budget and ledger._budget.cost is not None for ledger in self._chain
        ):
            warnings.warn(
                "Budget(cost=...) can't count a model whose prices are unknown. "
                "Pass prices= to connect(), or limit calls or tokens.",
                stacklevel=2,
            )

    def charge_again(self, usage: Usage, *, cut_off: bool = False) -> None:
        """Count what was spent before a pause. It has been admitted once, so nothing refuses it."""
        with _LOCK:
            if owner := next((ledger for ledger in self._chain if ledger._credit), None):
                owner._release(min(usage.calls, owner._credit))
        self.charge(usage, cached=False, cut_off=cut_off)

    def note_gold(self) -> None:
        for ledger in self._chain:
            ledger.saw_gold = True

    def note_wait_for_rate(self) -> None:
        for ledger in self._chain:
            ledger.waited_for_rate = True

    def note_survived(self, error: BaseException) -> None:
        """Note that a run goes on after this error, so that no score blames a server on it."""
        for ledger in self._chain:
            ledger.failed_request = ledger.failed_request or failed_request(error)

    def hold(self, calls: int) -> int:
        """Keep up to `calls` calls from everyone who shares a limit; return how many were free."""
        with _LOCK:
            held = 0
            while held < calls and not any(ledger._refusal() for ledger in self._chain):
                held += 1
                for ledger in self._chain:
                    ledger._held += 1
            return held

    def grant(self, calls: int) -> None:
        """Make held calls usable, for this ledger alone."""
        with _LOCK:
            self._credit += calls

    def close(self) -> None:
        """Give back what was granted and not used."""
        with _LOCK:
            self._release(self._credit)

    @asynccontextmanager
    async def on_time(self) -> AsyncIterator[None]:
        """Cancel the block at the deadline, once runs nested in it have handed over their best."""
        if (seconds := self.seconds_left) is None:
            yield
            return
        loop, timeout = asyncio.get_running_loop(), asyncio.timeout(None)
        timer = loop.call_later(
            seconds, lambda: timeout.reschedule(loop.time() + self._deepest * _SECONDS_TO_HAND_OVER)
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
        for inner, outer in zip(self._chain, self._outer, strict=False):
            inner.hit_outer_limit |= outer._deadline == self._deadline
        return BudgetExceededError(
            "The time is up. Raise Budget(seconds=...).", StopReason.TIME_LIMIT
        )

    def _release(self, calls: int) -> None:
        self._credit -= calls
        for ledger in self._chain:
            ledger._held -= calls

    def _check(self, chain: tuple[Ledger, ...]) -> None:
        for depth, ledger in enumerate(chain):
            if refusal := ledger._refusal():
                for inner in chain[:depth]:
                    inner.hit_outer_limit = True
                raise refusal

    def _refusal(self) -> BudgetExceededError | None:
        if (budget := self._budget) is None:
            return None
        # A held call is assumed to be as large as the largest so far.
        tokens = self.usage.tokens + self._held * self._most_tokens
        dollars = self._dollars + self._held * self._most_dollars
        if budget.calls is not None and self.usage.calls + self._held >= budget.calls:
            return _spent(f"calls={budget.calls}", StopReason.CALL_LIMIT)
        if budget.tokens is not None and tokens >= budget.tokens:
            return _spent(f"tokens={budget.tokens}", StopReason.TOKEN_LIMIT)
        if budget.cost is not None and dollars >= budget.cost:
            return _spent(f"cost={budget.cost}", StopReason.COST_LIMIT)
        return None


def _is_within(amount: float, limit: float | None) -> bool:
    return limit is None or amount <= limit


def _spent(limit: str, reason: StopReason) -> BudgetExceededError:
    return BudgetExceededError(f"Budget({limit}) is spent. Raise it.", reason)
