"""Whether a failed request is sent again, and when."""

import random
from typing import Any

import dspy
from dspy.utils.exceptions import is_retryable_lm_error

from stratagem.runtime.bridge.calls import is_streamified
from stratagem.runtime.core.errors import ModelError, ResendError, model_error
from stratagem.runtime.core.ledger import Ledger

FIRST_WAIT = 0.5
LONGEST_WAIT = 30.0
LONGEST_NAMED_WAIT = 120.0
_jitter = random.Random()


class Retries:
    """The retries of one request. The waits double, unless the server names one."""

    def __init__(self, most: int, ledger: Ledger) -> None:
        self.last_failure: dspy.LMError | None = None
        self._most = most
        self._made = 0
        self._ledger = ledger

    def delay_after(self, error: dspy.LMError) -> float:
        """The seconds to wait. If no retry follows, the error is raised as a `ModelError`."""
        self.last_failure = error
        if isinstance(error, ResendError):
            return 0.0
        # Part of a stream may have reached its listener, who can't take it back.
        broke_off = is_streamified() and error.status is None
        if (may_pass := getattr(error, "should_retry", None)) is None:
            may_pass = is_retryable_lm_error(error)
        if broke_off or self._made >= self._most or not may_pass:
            if isinstance(error, ModelError):
                raise error
            ours: Any = model_error(type(error), str(error))
            vars(ours).update(vars(error))
            raise ours from error
        wait, longest = error.retry_after, LONGEST_NAMED_WAIT
        if wait is None:
            wait, longest = FIRST_WAIT * 2 ** min(self._made, 10), LONGEST_WAIT
        self._made += 1
        if self._ledger.calls_left == 0:
            return 0.0  # The budget will refuse the retry.
        delay: float = min(max(wait, 0) * _jitter.uniform(1, 1.5), longest)
        seconds_left = self._ledger.seconds_left
        return delay if seconds_left is None else min(delay, seconds_left)
