"""What happens around every request, from top to bottom.

1. A resumed run or a search that has the reply already gets it back, and nothing is sent.
2. Unless DSPy's cache holds the reply, the budgets reserve the most that the request can cost, and
   admit it. If that fits only without the requests in flight, it waits for them.
3. It waits for the rate limiter.
4. A span is opened for tracing.
5. The request is sent within the deadline, and streamed if somebody listens.
6. Its tokens are charged to the budgets, and a search stores the reply.
7. After a transient failure, it waits and goes back to step 2. If it was rate
   limited, that was no call, and it goes back to step 3.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import dspy
from dspy.lm15 import Request
from dspy.utils.exceptions import AdapterParseError

from stratagem.runtime.bridge.calls import ModelCall, ModelReply
from stratagem.runtime.bridge.converters import request_to_dict
from stratagem.runtime.bridge.retention import add_to_history, remove_from_cache
from stratagem.runtime.core.context import Context, current, using
from stratagem.runtime.core.errors import BudgetExceededError, FlaggedError
from stratagem.runtime.core.journal import Entry
from stratagem.runtime.core.ledger import Ledger, Limits, Rate, Reservation
from stratagem.runtime.core.loops import in_event_loop, in_thread
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.response_cache import StoredReply
from stratagem.runtime.lm.deltas import CountedChunks
from stratagem.runtime.lm.reservations import Reserver
from stratagem.runtime.lm.retries import RateLimitWait, Retries
from stratagem.runtime.lm.servers import server_of
from stratagem.runtime.lm.telemetry import Span, chat_span, describe_chat
from stratagem.runtime.lm.usage import usage_of, usage_of_broken_stream

_POLL_SECONDS = 0.01
_AGAIN = object()


@dataclass(frozen=True)
class Relayed:
    """What a call returned or raised on a cluster's driver, and what it spent there."""

    value: Any
    usage: Usage
    uncached: Usage
    cut_off: bool


def send(call: ModelCall) -> Any:
    with closing(request := _Request(call)):
        # A call that blocks an event loop can't wait for the requests of that loop.
        while not (stored := request.find_stored()) and not (request.claim() or in_event_loop()):
            time.sleep(_POLL_SECONDS)
        if stored:
            return request.replay(stored)
        request.prepare()
        while True:
            request.look_in_cache(asynchronous=False)
            while seconds := request.seconds_until_admitted(is_async=False):
                time.sleep(seconds)
            with chat_span(call, cached=request.cached) as span:
                try:
                    value, delay = request.charge(request.send(), span), 0.0
                except dspy.LMError as error:
                    value, delay = _AGAIN, request.delay_after(error, span)
            if value is not _AGAIN:
                return value
            time.sleep(delay)


async def send_async(call: ModelCall) -> Any:
    """Take the steps of `send`. DSPy keeps async calls apart, down to their cache keys."""
    with closing(request := _Request(call)):
        while not (stored := request.find_stored()) and not request.claim():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        if stored:
            return request.replay(stored)
        request.prepare()
        while True:
            if call.may_be_cached:
                await asyncio.to_thread(request.look_in_cache, asynchronous=True)
            while seconds := request.seconds_until_admitted(is_async=True):  # noqa: ASYNC110
                await asyncio.sleep(seconds)
            with chat_span(call, cached=request.cached) as span:
                try:
                    value, delay = request.charge(await request.send_async(), span), 0.0
                except dspy.LMError as error:
                    value, delay = _AGAIN, request.delay_after(error, span)
            if value is not _AGAIN:
                return value
            await asyncio.sleep(delay)


def relay(call: ModelCall, ask: Callable[[ModelCall, Limits], Relayed]) -> Any:
    """On a cluster's worker: only the run's own limits are here, and `ask` has the driver do the
    rest within them."""
    with closing(_Request(call)) as request:
        return request.relay(ask)


def _note_cache_key(key: str) -> None:
    for keys in current().cache_keys:
        keys.append(key)


@contextmanager
def uncached_if_unusable() -> Iterator[None]:
    """Drop the block's replies from DSPy's cache if it ends in an unusable one."""
    context, keys = current(), list[str]()
    try:
        with using(context.but(cache_keys=(*context.cache_keys, keys))):
            yield
    except AdapterParseError:
        for key in keys:
            remove_from_cache(key)
        raise


def _journal_entry_for(prompt: Any, context: Context) -> Entry | None:
    if context.journal is None:
        return None
    sample = context.journal.within(context.sample)

    def identity() -> Any:
        """Without the model and its options: a run may be resumed on another server."""
        if not isinstance(prompt, Request):
            return "request", prompt, sample
        parts = request_to_dict(prompt)
        return "request", [parts.get("system"), parts.get("messages")], sample

    return context.journal.begin(identity)


class _Request:
    """One request's state, with a method for each step."""

    def __init__(self, call: ModelCall) -> None:
        self.cached = False
        self._call = call
        self._context = context = current()
        self._ledger = Ledger(context.ledger)
        self._retries = Retries(call.lm.num_retries, self._ledger)
        self._entry = context.stored_replies.entry_for(call) if context.stored_replies else None
        self._journal_entry = _journal_entry_for(call.prompt, context)
        self._server = server_of(call.lm)
        self._server.fit(call)
        self._waiting = RateLimitWait(self._server.limiter, self._ledger)
        self._reserver: Reserver | None = None
        self._is_counted_but_not_sent = False
        self._polls = 0

    def find_stored(self) -> StoredReply | None:
        if self._journal_entry and self._journal_entry.earlier:
            return StoredReply.from_json(self._journal_entry.earlier)
        return self._entry.find() if self._entry else None

    def replay(self, stored: StoredReply) -> Any:
        """Return a cached reply, and charge the run as at first so that its limits bind alike."""
        if self._journal_entry and self._journal_entry.earlier:
            self._ledger.charge_again(stored.usage, cut_off=stored.cut_off)
        else:
            if not stored.cached:
                self._ledger.admit()
            self._ledger.charge(stored.usage, cached=stored.cached, cut_off=stored.cut_off)
        if isinstance(stored.value, Exception):
            raise stored.value
        return self._delivered(stored.value)

    def relay(self, ask: Callable[[ModelCall, Limits], Relayed]) -> Any:
        ledger = self._ledger
        tokens, cost = ledger.left("tokens"), ledger.left("cost")
        if tokens is not None or cost is not None:
            # The driver may spend all that is left, so the run's other requests wait.
            everything = Reservation({"tokens": Rate(0, 0), "cost": Rate(0, 0)}, 1, 1, True)
            while ledger.reserve(everything) is None:
                time.sleep(_POLL_SECONDS)
            tokens, cost = ledger.left("tokens"), ledger.left("cost")
        ledger.admit()
        retries = ledger.calls_left
        limits = Limits(
            calls=None if retries is None else retries + 1,
            tokens=None if tokens is None else int(tokens),
            seconds=ledger.seconds_left,
            cost=cost,
        )
        answer = ask(self._call, limits)
        ledger.refund()
        if answer.usage.cache_hits:
            ledger.charge(replace(answer.uncached, calls=0), cached=True, cut_off=answer.cut_off)
        else:
            ledger.charge(answer.usage, cached=False, cut_off=answer.cut_off)
        if isinstance(answer.value, Exception):
            raise ledger.out_of_time() if ledger.seconds_left == 0 else answer.value
        return self._delivered(answer.value)

    def claim(self) -> bool:
        return self._entry is None or self._entry.claim()

    def prepare(self) -> None:
        """After a cache miss, put the request under every budget that pays for it."""
        if self._entry:
            self._ledger.also_charge(self._entry.ledger)
        self._reserver = Reserver.if_needed(self._call, self._server.billing, self._ledger)

    def close(self) -> None:
        self._waiting.close()
        self._refund()
        self._ledger.release()
        if self._entry:
            self._entry.release()

    def _refund(self) -> None:
        if self._is_counted_but_not_sent:
            self._is_counted_but_not_sent = False
            self._ledger.refund()
            self._pay(Usage(calls=-1))

    def _pay(self, usage: Usage) -> None:
        if self._entry:
            self._entry.pay(usage)

    def look_in_cache(self, *, asynchronous: bool) -> None:
        """DSPy's cache holds a reply under its `max_tokens`, which a budget may have set."""
        look = functools.partial(
            self._call.look_in_cache, asynchronous=asynchronous, note_key=_note_cache_key
        )
        if not self._is_counted_but_not_sent:
            self.cached = look() or bool(self._reserver and self._reserver.set_limit() and look())

    def seconds_until_admitted(self, *, is_async: bool) -> float:
        """Return 0 once the budgets and the rate limiter have admitted the request."""
        if self.cached:
            return 0.0
        if not self._is_counted_but_not_sent and not self._admit(is_async):
            self._polls += 1
            return _POLL_SECONDS * min(self._polls, 10)
        seconds = self._waiting.seconds_to_sleep()
        self._is_counted_but_not_sent = bool(seconds)
        return seconds

    def _admit(self, is_async: bool) -> bool:
        try:
            if self._ledger.seconds_left == 0:
                raise self._ledger.out_of_time()
            if self._reserver and not self._reserver.reserve(is_async=is_async):
                return False
            self._ledger.admit()
        except BudgetExceededError as refusal:
            if (failure := self._retries.last_failure) is None:
                raise
            message = f"{refusal} Its last request failed: {failure}"
            raise BudgetExceededError(message, refusal.reason) from failure
        self._is_counted_but_not_sent = True
        self._pay(Usage(calls=1))
        return True

    def send(self) -> ModelReply:
        if (seconds := self._ledger.seconds_left) is None:
            return self._call.send()
        reply = in_thread(self._call.send)  # A synchronous request can only be left behind.
        if not wait([reply], seconds).done:
            self._ledger.forfeit()
            raise self._ledger.out_of_time()
        return reply.result()

    async def send_async(self) -> ModelReply:
        listener = self._context.stream_listener
        chunks = None if listener is None else CountedChunks(listener)
        try:
            async with self._ledger.on_time():
                return await self._call.send_async(chunks)
        except BaseException as error:
            if chunks and chunks.texts:  # They are billed, though the server's count never came.
                usage = usage_of_broken_stream(self._call, chunks.texts)
                usage = self._reserver.with_cost(usage) if self._reserver else usage
                self._ledger.charge(usage, cached=False, cut_off=False)
                self._pay(usage)
                self._ledger.release()
            elif isinstance(error, asyncio.CancelledError | BudgetExceededError):
                self._ledger.forfeit()
            raise

    def charge(self, reply: ModelReply, span: Span) -> Any:
        """Return the reply's value, or `_AGAIN` if a budget's `max_tokens` has cut it off."""
        lm, reserver, total, cut_off = self._call.lm, self._reserver, Usage(), False
        if not self.cached:
            self._waiting.note_reply()
        for exchange in reply.exchanges:
            usage, cut_off = usage_of(exchange, lm), exchange.finish_reason == "length"
            if not self.cached:
                usage = reserver.learn(usage) if reserver else usage
                self._pay(usage)
            total += usage
            self._ledger.charge(usage, cached=self.cached, cut_off=cut_off)
            add_to_history(lm, exchange, in_a_pattern=self._context.in_a_pattern)
            describe_chat(span, exchange, None if self.cached else usage)
        self._ledger.release()
        if reserver and cut_off and reserver.should_extend(total):
            return _AGAIN
        if self._entry:
            self._entry.save(StoredReply(reply.value, total, self.cached, cut_off))
        if reserver and not self.cached:
            reserver.check_priced()
        return self._delivered(reply.value)

    def _note_outcome(self, value: Any) -> None:
        if self._journal_entry:
            ledger = self._ledger
            self._journal_entry.end(
                StoredReply(value, ledger.usage, cut_off=ledger.cut_off).as_json
            )

    def _delivered(self, value: Any) -> Any:
        self._note_outcome(value)
        if self._context.replies is not None:
            self._context.replies.append(value)
        return value

    def delay_after(self, error: dspy.LMError, span: Span) -> float:
        """Return the seconds to wait before the next try. If there is to be none, this raises."""
        span.fail(error := self._server.classify(error, self._call))
        if isinstance(error, dspy.LMTimeoutError):
            self._ledger.forfeit()
        elif not isinstance(error, dspy.LMRateLimitError):
            self._ledger.release()
        if self._reserver and self._reserver.should_shorten(error):
            return 0.0
        if self._entry and isinstance(error, dspy.ContextWindowExceededError | FlaggedError):
            self._entry.save(StoredReply(error, Usage()))  # It would only be refused again.
        self._note_outcome(error)  # Unless a retry does better.
        if isinstance(error, dspy.LMRateLimitError):
            self._is_counted_but_not_sent = not self.cached
            if getattr(error, "should_retry", None) is not False:
                self._waiting.note_refusal(error)
                return 0.0
            self._refund()
            self._ledger.release()
        return self._retries.delay_after(error)
