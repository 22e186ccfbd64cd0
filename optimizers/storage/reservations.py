"""Keeping a search under its limit in dollars, though a request's cost is known only afterwards."""

import threading

from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.core.record import Usage
from stratagem.runtime.lm.usage import most_for_the_prompt, most_for_the_reply

_LEEWAY = 2  # Where nothing bounds a request, it may be so many times the largest so far.


class Reservations:
    """The most that each request in flight in this process may cost.

    Attributes:
        for_a_reply: The dearest reply that `max_tokens` allows any request so far.
    """

    def __init__(self) -> None:
        self.for_a_reply = 0.0
        self._lock = threading.Lock()
        self._held: dict[object, float] = {}
        self._longest_reply, self._dearest = 0, 0.0

    @property
    def total(self) -> float:
        with self._lock:
            return sum(self._held.values())

    def note_request(self, call: ModelCall) -> None:
        self.for_a_reply = max(self.for_a_reply, most_for_the_reply(call, 0))

    def note_reply(self, usage: Usage) -> None:
        self._longest_reply = max(self._longest_reply, usage.completion_tokens)
        self._dearest = max(self._dearest, usage.cost or 0)

    def hold(self, owner: object, call: ModelCall, dollars_left: float) -> bool:
        """False if the request would fit only without others that are in flight."""
        by_prices = most_for_the_prompt(call) + most_for_the_reply(
            call, _LEEWAY * self._longest_reply
        )
        most = max(by_prices, self._dearest) if by_prices else _LEEWAY * self._dearest
        with self._lock:
            if self._held and sum(self._held.values()) + most > dollars_left:
                return False
            self._held[owner] = most
            return True

    def release(self, owner: object) -> None:
        with self._lock:
            self._held.pop(owner, None)
