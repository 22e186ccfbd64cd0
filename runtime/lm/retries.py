"""When a request is sent again: after a failure, or after waiting for a rate limit."""

import random
from typing import Any

import dspy
from dspy.utils.exceptions import is_retryable_lm_error

from stratagem.runtime.bridge.calls import is_streamified
from stratagem.runtime.core.errors import ModelError, ResendError, model_error
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.lm.rate_limiter import Attempt, RateLimiter, delay_after_refusals

FIRST_WAIT = 0.5
MAX_WAIT = 30.0
MAX_RETRY_AFTER = 120.0
MAX_REFUSALS = 20  # After so many, a request's wait counts though others are answered.
_jitter = random.Random()


class Retries:
    """The retries of one request. It backs off exponentially, unless the server names a wait."""

    def __init__(self, retries: int, ledger: Ledger) -> None:
        self.last_failure: dspy.LMError | None = None
        self._retries = retries
        self._made = 0
        self._ledger = ledger

    def delay_after(self, error: dspy.LMError) -> float:
        """Return the seconds to wait, or raise the error as a `ModelError` if no retry follows."""
        self.last_failure = error
        if isinstance(error, ResendError):
            return 0.0
        # Part of a stream may have reached its listener, who can't take it back.
        broke_off = is_streamified() and error.status is None
        if (is_transient := getattr(error, "should_retry", None)) is None:
            is_transient = is_retryable_lm_error(error)
        if broke_off or self._made >= self._retries or not is_transient:
            if isinstance(error, ModelError):
                raise error
            ours: Any = model_error(type(error), str(error))
            vars(ours).update(vars(error))
            raise ours from error
        wait, limit = error.retry_after, MAX_RETRY_AFTER
        if wait is None:
            wait, limit = FIRST_WAIT * 2 ** min(self._made, 10), MAX_WAIT
        self._made += 1
        if self._ledger.calls_left == 0:
            return 0.0  # The budget will refuse the retry.
        delay: float = min(max(wait, 0) * _jitter.uniform(1, 1.5), limit)
        seconds_left = self._ledger.seconds_left
        return delay if seconds_left is None else min(delay, seconds_left)


class RateLimitWait:
    """One request's wait for the rate limiter. It lasts as long as the server answers others."""

    def __init__(self, limiter: RateLimiter, ledger: Ledger) -> None:
        self._limiter, self._ledger = limiter, ledger
        self._ticket = limiter.ticket()
        self._attempt: Attempt | None = None
        self._refusal: dspy.LMError | None = None
        self._refusals = 0
        self._began = self._not_before = limiter.now()

    def seconds_to_sleep(self) -> float:
        """Return 0 when the request may be sent. At the budget's deadline, this raises."""
        limiter = self._limiter
        if (seconds_left := self._ledger.seconds_left) == 0:
            late = self._ledger.out_of_time()
            if self._refusal:
                late.args = (f"{late} It was waiting for a rate limit: {self._refusal}",)
            raise late from self._refusal
        if (wait := self._not_before - limiter.now()) <= 0:
            if isinstance(granted := limiter.acquire(self._ticket), Attempt):
                self._attempt = granted
                return 0.0
            wait = granted
        self._ledger.note_wait_for_rate()
        if refusal := limiter.last_refusal:
            self._check(limiter.now() - max(self._began, limiter.last_reply), refusal)
        return wait if seconds_left is None else min(wait, seconds_left)

    def note_reply(self) -> None:
        if self._attempt:
            self._limiter.note_reply(self._attempt)

    def note_refusal(self, error: dspy.LMError) -> None:
        """Note a 429, and raise it if the request is to wait no longer."""
        limiter, retry_after = self._limiter, max(error.retry_after or 0, 0)
        self._refusal, self._refusals = error, self._refusals + 1
        self._check(retry_after if self._attempt else limiter.max_wait, error)
        if self._attempt:
            limiter.note_refusal(self._attempt, error, retry_after)
        self._not_before = limiter.now() + (retry_after or delay_after_refusals(self._refusals))
        is_singled_out = self._refusals >= MAX_REFUSALS
        since = self._began if is_singled_out else max(self._began, limiter.last_reply)
        self._check(self._not_before - since, error)

    def close(self) -> None:
        self._limiter.leave(self._ticket)

    def _check(self, seconds: float, error: dspy.LMError) -> None:
        if seconds < self._limiter.max_wait:
            return
        asked = f" It asks for a wait of {error.retry_after:.0f} s." if error.retry_after else ""
        message = (
            f"{error}{asked} A request waits for at most {self._limiter.max_wait:g} s. "
            "Try again later, or raise max_wait= in connect (--max-wait)."
        )
        details = {"status": error.status, "retry_after": error.retry_after}
        raise model_error(dspy.LMRateLimitError, message, **details) from None
