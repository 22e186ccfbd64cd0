"""One request's wait for a rate limit, which has a limit of its own."""

import dspy

from stratagem.runtime.core.errors import ModelError, model_error
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.lm.rate_limiter import Pace, Turn

_MOST_REFUSALS = 20


class Waiting:
    """It goes on while the server answers other requests, since its own turn will then come."""

    def __init__(self, pace: Pace, ledger: Ledger) -> None:
        self.refusal: dspy.LMError | None = None
        self._pace = pace
        self._ledger = ledger
        self._ticket = pace.ticket()
        self._turn: Turn | None = None
        self._refusals = 0
        self._began = self._not_before = pace.now()

    def seconds_to_sleep(self) -> float:
        """0 when it is this request's turn. At the budget's deadline, this raises."""
        if (seconds_left := self._ledger.seconds_left) == 0:
            late = self._ledger.out_of_time()
            if self.refusal:
                late.args = (f"{late} It was waiting for a rate limit: {self.refusal}",)
            raise late from self.refusal
        if (wait := self._not_before - self._pace.now()) <= 0:
            turn = self._pace.take_turn(self._ticket)
            if isinstance(turn, Turn):
                self._turn = turn
                return 0.0
            wait = turn
        self._ledger.note_wait_for_rate()
        since = max(self._began, self._pace.last_reply)
        if (refusal := self._pace.standing_refusal) and self._is_too_long(self._pace.now() - since):
            raise self._giving_up(refusal)
        return wait if seconds_left is None else min(wait, seconds_left)

    def note_refusal(self, error: dspy.LMError) -> None:
        """Raise it, if the request is to wait no longer."""
        pace = self._pace
        self.refusal, self._refusals = error, self._refusals + 1
        hint = None if error.retry_after is None else max(error.retry_after, 0)
        if self._turn is None or self._is_too_long(hint or 0):
            raise self._giving_up(error) from None
        self._not_before = pace.now() + pace.note_refusal(self._turn, hint, error)
        is_singled_out = self._refusals >= _MOST_REFUSALS
        since = self._began if is_singled_out else max(self._began, pace.last_reply)
        if self._is_too_long(self._not_before - since):
            raise self._giving_up(error) from None

    def _is_too_long(self, seconds: float) -> bool:
        return seconds >= self._pace.max_wait

    def _giving_up(self, error: dspy.LMError) -> ModelError:
        asked = f" It asks for a wait of {error.retry_after:.0f} s." if error.retry_after else ""
        message = (
            f"{error}{asked} The most that a request waits is {self._pace.max_wait:g} s. "
            "Try again later, or raise max_wait= in connect."
        )
        details = {"status": error.status, "retry_after": error.retry_after}
        return model_error(dspy.LMRateLimitError, message, **details)

    def close(self) -> None:
        self._pace.leave(self._ticket)
