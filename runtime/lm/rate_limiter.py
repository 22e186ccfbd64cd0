"""How fast one model is sent requests. All threads and tasks share its pace.

There is no pace until the server turns requests away. Then they are spaced evenly: each refusal
slows them by a fifth, and each reply speeds them up, the more so the longer no refusal has come.
"""

import bisect
import itertools
import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger(__name__)

MAX_WAIT = 120.0
WINDOW = 1.0  # The seconds over which a rate is measured. The other times are multiples of it.
_LONG_WINDOW, _FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_SLEEP = 60, 0.5, 8, 0.25
_SHORTEST_SLEEP = 0.002
_SLOWER, _RECOVERY = 0.8, 1.07
_FIRST_RISE, _MORE_RISE, _MOST_RISE = 0.01, 0.004, 0.25
_LOW, _HIGH = 3, 60  # Requests in a window.
_AHEAD = 1.6  # Soon after a refusal, a high pace rises only to so many times what is admitted.
_SOON = 4  # Windows.
_ISOLATED = 20  # A refusal after so many requests without one sets no pace.
_BEFORE_A_PAUSE = 3  # Refusals in a row, after which all requests wait.
_TO_JUDGE_A_RATE = 6  # Refusals.
_MOST_REFUSED, _TO_JUDGE_A_SHARE = 33, 60  # With more of so many, the limit has fallen.
_SLOWEST, _UNLIMITED = 1 / 30, 10_000  # Requests in a window.
_MARGIN = 0.98  # Of a stated rate, since requests don't arrive as evenly as they leave.

_paces: "weakref.WeakSet[Pace]" = weakref.WeakSet()


@dataclass(eq=False)
class Turn:
    """One sending of a request."""

    number: int
    at: float
    was_refused: bool = False
    refusal: Any = None


class Pace:
    """A request takes a `ticket`, and sleeps for as long as `take_turn` says.

    Attributes:
        max_wait: The seconds for which a request waits while the server admits nothing.
        last_reply: When the server last answered a request.
    """

    def __init__(
        self,
        per_minute: float | None = None,
        max_wait: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.max_wait = MAX_WAIT if max_wait is None else max_wait
        self.last_reply = -math.inf
        self.now = clock
        self._most = _MARGIN * per_minute / 60 if per_minute else math.inf
        self._rate = self._most  # Requests a second.
        self._lock = threading.Lock()
        self._tickets, self._turns = itertools.count(), itertools.count()
        self._waiting: list[int] = []
        self._recent: deque[Turn] = deque(maxlen=_UNLIMITED)
        self._paused_until = self._slowed_at = -math.inf
        self._last_refused = -_ISOLATED - 1
        self._refusals_in_a_row = self._replies_in_a_row = 0
        self._refused_at: deque[float] = deque(maxlen=_TO_JUDGE_A_RATE)
        self._best_rate = 0.0
        self._has_told = False
        _paces.add(self)

    def ticket(self) -> int:
        """A place in the queue. A request keeps it when it is turned away."""
        return next(self._tickets)

    def take_turn(self, ticket: int) -> Turn | float:
        """The turn to send now, or else the seconds after which to ask again."""
        with self._lock:
            now, place = self.now(), bisect.bisect_left(self._waiting, ticket)
            last = self._recent[-1].at if self._recent else -math.inf
            # Those further back are due later, and pass a request whose thread is busy.
            due = max(self._paused_until, last + 1 / self._rate) + place / self._rate
            if now < due:
                if self._waiting[place : place + 1] != [ticket]:
                    self._waiting.insert(place, ticket)
                return min(max(due - now, _SHORTEST_SLEEP * WINDOW), _LONGEST_SLEEP * WINDOW)
            self._leave(ticket)
            while self._recent and self._recent[0].at < now - _LONG_WINDOW * WINDOW:
                self._recent.popleft()
            self._recent.append(turn := Turn(next(self._turns), now))
            return turn

    def leave(self, ticket: int) -> None:
        with self._lock:
            self._leave(ticket)

    def note_reply(self) -> None:
        with self._lock:
            self.last_reply = self.now()
            rise = min(_FIRST_RISE + _MORE_RISE * self._replies_in_a_row, _MOST_RISE)
            self._replies_in_a_row += 1
            faster = self._rate * (1 + rise)
            if _HIGH < faster * WINDOW < math.inf and self._is_soon_after_a_refusal:
                # Many replies come before a refusal can, and would take it far past the limit.
                ceiling = _AHEAD * max(self._admitted_in(WINDOW) / WINDOW, self._best_rate)
                faster = max(min(faster, ceiling), self._rate)
            self._rate = min(faster if faster * WINDOW < _UNLIMITED else math.inf, self._most)

    def note_nothing_left(self, seconds: float) -> None:
        """A reply's headers say that the allowance is used up for so long."""
        with self._lock:
            self._pause(min(seconds, _LONGEST_PAUSE * WINDOW))

    def note_refusal(self, turn: Turn, retry_after: float | None, refusal: Any = None) -> float:
        """Return the seconds for which this request is to wait before it asks for a turn."""
        with self._lock:
            turn.was_refused, turn.refusal = True, refusal
            gap = turn.number - self._last_refused
            self._last_refused = max(self._last_refused, turn.number)
            if self._rate == math.inf and gap > (1 if retry_after == 0 else _ISOLATED):
                return _FIRST_PAUSE * WINDOW if retry_after is None else retry_after
            self._note_best_rate(turn, may_rise=gap > 1 and self._rate < math.inf)
            if self._rate > 2 * (measured := (self._admitted_in(WINDOW) + 1) / WINDOW):
                self._lower_to(measured)  # The pace is far above what was really sent.
            if turn.at > self._slowed_at:  # Those sent at the earlier pace are no news.
                self._refusals_in_a_row = self._refusals_in_a_row + 1 if gap == 1 else 1
                self._slow_down(retry_after)
            return retry_after or 0.0

    @property
    def standing_refusal(self) -> Any:
        """The error for the latest request, if that was turned away."""
        with self._lock:
            return self._recent[-1].refusal if self._recent else None

    @property
    def in_words(self) -> str:
        if not self._waiting:
            return ""
        if (left := self._paused_until - self.now()) > WINDOW:
            return f"waiting {left:.0f} s for a rate limit"
        rate = f", at {60 * self._rate:,.0f} requests a minute" if self._rate < math.inf else ""
        return f"waiting for a rate limit{rate}"

    @property
    def _is_soon_after_a_refusal(self) -> bool:
        return self.now() < self._slowed_at + _SOON * WINDOW

    def _lower_to(self, rate: float) -> None:
        self._rate = min(max(rate, self._best_rate / 2, _SLOWEST / WINDOW), self._rate)

    def _note_best_rate(self, turn: Turn, *, may_rise: bool) -> None:
        """The most that the server has admitted between refusals, which a limit would allow again.

        An overloaded server refuses a share of the requests at any pace, and must not halt them.
        """
        self._refused_at.append(turn.at)
        latest = list(itertools.islice(reversed(self._recent), _TO_JUDGE_A_SHARE))
        is_outdated = sum(each.was_refused for each in latest) > _MOST_REFUSED
        seconds = max(self.now() - self._refused_at[0], WINDOW)
        rate = max(self._admitted_in(seconds) - 1, 0) / seconds  # A span has one at each end.
        if is_outdated or self._refusals_in_a_row >= 2 * _BEFORE_A_PAUSE:
            self._best_rate = min(rate, self._best_rate)
        elif may_rise and len(self._refused_at) == _TO_JUDGE_A_RATE:  # A first burst flatters it.
            self._best_rate = max(rate, self._best_rate)

    def _slow_down(self, retry_after: float | None) -> None:
        self._slowed_at, self._replies_in_a_row = self.now(), 0
        is_at_its_floor = self._rate * _SLOWER < self._best_rate / 2
        if is_at_its_floor and self._refusals_in_a_row == 1 and self._best_rate * WINDOW > _LOW:
            # Slowing down hasn't helped. If a limit is the cause after all, it soon refuses most.
            self._best_rate = min(self._best_rate * _RECOVERY, _UNLIMITED / WINDOW)
            self._rate = min(max(self._rate, self._best_rate / 2), self._most)
        self._lower_to(self._rate * _SLOWER)
        if retry_after and retry_after > 2 * WINDOW:
            self._pause(retry_after)
        elif self._refusals_in_a_row >= _BEFORE_A_PAUSE:
            doubled = _FIRST_PAUSE * 2 ** min(self._refusals_in_a_row - _BEFORE_A_PAUSE, 10)
            self._pause(retry_after or min(doubled, _LONGEST_PAUSE) * WINDOW)
        if not self._has_told:
            self._has_told = True
            logger.info("The server limits the rate of requests, so they wait for their turn.")

    def _admitted_in(self, seconds: float) -> int:
        since = self.now() - seconds
        recent = itertools.takewhile(lambda turn: turn.at >= since, reversed(self._recent))
        return sum(not turn.was_refused for turn in recent)

    def _pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, self.now() + min(seconds, self.max_wait))

    def _leave(self, ticket: int) -> None:
        place = bisect.bisect_left(self._waiting, ticket)
        if self._waiting[place : place + 1] == [ticket]:
            del self._waiting[place]


def waiting_in_words() -> str:
    """For a progress line. It is empty unless some model's requests are waiting."""
    return next(filter(None, (pace.in_words for pace in list(_paces))), "")
