"""One request's wait for a rate limit, which has a limit of its own."""

import dspy

from stratagem.runtime.common.errors import model_error
from stratagem.runtime.context.ledger import Ledger
from stratagem.runtime.requests.pace import Pace, Turn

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
        self._first_refusal = self._not_before = 0.0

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
        return wait if seconds_left is None else min(wait, seconds_left)

    def note_refusal(self, error: dspy.LMError) -> None:
        """Raise it, if the request is to wait no longer."""
        pace, now = self._pace, self._pace.now()
        self._first_refusal = self._first_refusal if self._refusals else now
        self.refusal, self._refusals = error, self._refusals + 1
        hint = None if error.retry_after is None else max(error.retry_after, 0)
        self._not_before = now + (pace.note_refusal(self._turn, hint) if self._turn else 0)
        since = self._first_refusal
        if self._refusals < _MOST_REFUSALS:
            since = max(since, pace.last_reply)
        if self._not_before - since >= pace.max_wait:
            asked = f" It asks for a wait of {hint:.0f} s." if hint else ""
            message = (
                f"{error}{asked} The most that a request waits is {pace.max_wait:g} s. "
                "Try again later, or raise max_wait= in connect."
            )
            raise model_error(
                dspy.LMRateLimitError, message, status=error.status, retry_after=error.retry_after
            ) from None

    def close(self) -> None:
        self._pace.leave(self._ticket)
