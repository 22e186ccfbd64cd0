"""The attempts at one request: what each costs, and whether another follows."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import dspy
from dspy.clients.call_result import usage_dict
from dspy.clients.execution import IGNORED_CACHE_KEYS, prepare
from dspy.lm15 import Response
from dspy.utils.exceptions import is_retryable_lm_error

from stratagem.runtime.common.errors import BudgetExceededError, ModelError, model_error
from stratagem.runtime.common.record import Usage
from stratagem.runtime.context.ledger import Ledger
from stratagem.runtime.requests.retention import add_to_history, note_cache_key
from stratagem.runtime.requests.telemetry import Span, describe_chat, span

FIRST_WAIT = 0.5
LONGEST_WAIT = 30.0
_BYTES_IN_A_TOKEN = 3.5
_jitter = random.Random()


class ResendError(ModelError):
    """The server refused an option that the engine now leaves out, so send again at once."""


class Recording(NamedTuple):
    """A request's reply, or the context overflow that it ended in."""

    reply: Any
    usage: Usage
    cached: bool
    cut_off: bool


class Slot(Protocol):
    """A request's place in the store of a search, which also holds it to the search's budget."""

    def find(self) -> Recording | None: ...
    def admit(self) -> None: ...
    def keep(self, recording: Recording) -> None: ...


class Attempts:
    """Each attempt runs on a copy of the model with DSPy's own retries off."""

    def __init__(
        self, lm: dspy.BaseLM, prompt: Any, options: dict[str, Any], *, asynchronous: bool
    ) -> None:
        self.ledger = Ledger()
        self.delay = 0.0
        self.options = dict(options)
        self.may_be_cached = lm.cache if options.get("cache") is None else options["cache"]
        # DSPy's cache key leaves the server out, but takes the rollout id in.
        if self.may_be_cached and (server := getattr(lm, "server_id", None)):
            rollout = options.get("rollout_id", lm.kwargs.get("rollout_id"))
            self.options["rollout_id"] = f"{server}/{rollout}"
        self._lm = lm
        self._prompt = prompt
        self._asynchronous = asynchronous
        self._retries = 0
        self._failure: dspy.LMError | None = None
        self._reply: Any = None
        tape = dspy.settings.get("stratagem_tape")
        self._slot: Slot | None = tape.slot(lm, prompt, options) if tape else None

    def replayed(self) -> Any:
        """The reply that a search has stored, if any. The run is charged as it was then."""
        if not (recording := self._slot and self._slot.find()):
            return None
        if not recording.cached:
            self.ledger.admit()
        self.ledger.charge(recording.usage, cached=recording.cached, cut_off=recording.cut_off)
        if isinstance(recording.reply, Exception):
            raise recording.reply
        return recording.reply

    def got(self, reply: Any) -> Any:
        self._reply = reply
        return reply

    def is_cached(self) -> bool:
        if not self.may_be_cached:
            return False
        options = dict(self.options)
        call = prepare(
            self._copy(),
            self._prompt,
            options,
            cache=options.pop("cache", None),
            rollout_id=options.pop("rollout_id", None),
            asynchronous=self._asynchronous,
        )
        note_cache_key(dspy.cache.cache_key(request := call.key(self._lm), IGNORED_CACHE_KEYS))
        return call.cache and dspy.cache.get(request, IGNORED_CACHE_KEYS) is not None

    @contextmanager
    def next(self, *, cached: bool) -> Iterator[Any]:
        """Yield the model to call. A failure worth another attempt is swallowed."""
        if not cached:
            self._admit()
        entries: list[dict[str, Any]] = []
        lm = self._copy()
        lm.update_history = entries.append  # The only place where DSPy tells a request's cost.
        with span("chat", "gen_ai.request.model", lm.model) as chat:
            chat.set({"gen_ai.provider.name": _provider(lm), "stratagem.cache_hit": cached})
            try:
                with dspy.context(disable_history=False):
                    yield lm
            except dspy.LMError as error:
                chat.fail(error)
                if self._slot and isinstance(error, dspy.ContextWindowExceededError):
                    self._slot.keep(Recording(error, Usage(), cached=False, cut_off=False))
                self._plan_retry(error)
            else:
                self._charge(entries, chat, cached=cached)

    def _charge(self, entries: list[dict[str, Any]], chat: Span, *, cached: bool) -> None:
        usage, cut_off = Usage(), False
        for entry in entries:
            cut_off = getattr(entry["response"], "finish_reason", None) == "length"
            usage += (spent := self._usage(entry))
            self.ledger.charge(spent, cached=cached, cut_off=cut_off)
            add_to_history(self._lm, entry)
            describe_chat(chat, entry, Usage() if cached else spent)
        if self._slot:
            self._slot.keep(Recording(self._reply, usage, cached, cut_off))

    def _copy(self) -> Any:
        lm = copy.copy(self._lm)
        lm.num_retries = 0
        lm._warned_zero_temp_rollout = True  # Our rollout ids matter at any temperature.
        return lm

    def _admit(self) -> None:
        try:
            self.ledger.admit()
            if self._slot:
                self._slot.admit()
        except BudgetExceededError as refusal:
            if self._failure is None:
                raise
            message = f"{refusal} Its last request failed: {self._failure}"
            raise BudgetExceededError(message, refusal.reason) from self._failure

    def _plan_retry(self, error: dspy.LMError) -> None:
        self._failure = error
        if isinstance(error, ResendError):
            self.delay = 0.0
            return
        # Part of a stream may have reached its listener, who can't take it back.
        streaming = dspy.settings.send_stream is not None and error.status is None
        if streaming or self._retries >= self._lm.num_retries or not is_retryable_lm_error(error):
            if isinstance(error, ModelError):
                raise error
            ours: Any = model_error(type(error), str(error))
            vars(ours).update(vars(error))
            raise ours from error
        wait = error.retry_after
        if wait is None:
            wait = FIRST_WAIT * 2 ** min(self._retries, 10)
        self._retries += 1
        self.delay = min(max(wait, 0) * _jitter.uniform(1, 1.5), LONGEST_WAIT)
        if (seconds := self.ledger.seconds_left) is not None:
            self.delay = min(self.delay, seconds)
        if self.ledger.calls_left == 0:
            self.delay = 0.0

    def _usage(self, entry: dict[str, Any]) -> Usage:
        reported, response = entry["usage"], entry["response"]
        if not reported and isinstance(response, Response):  # DSPy blanks a cache hit's usage.
            reported = usage_dict(response)
        prompt, completion = reported.get("prompt_tokens"), reported.get("completion_tokens")
        estimated = prompt is None or completion is None
        if estimated:
            prompt = _guess_tokens([message["content"] for message in entry["messages"]])
            completion = _guess_tokens(entry["outputs"])
        if prices := getattr(self._lm, "prices", None):
            entry["cost"] = (prompt * prices[0] + completion * prices[1]) / 1e6
        cached = (reported.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Usage(0, 0, prompt, completion, cached, entry["cost"], estimated)


def _provider(lm: dspy.BaseLM) -> str:
    """The conventions name a compatible server by the API that it speaks."""
    return "openai" if getattr(lm, "server_id", None) else str(lm.model.partition("/")[0])


def _guess_tokens(texts: list[Any]) -> int:
    return sum(1 + int(len(str(text).encode()) / _BYTES_IN_A_TOKEN) for text in texts)
