"""Work that is done once, for whichever threads and tasks need it first."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from stratagem.runtime.core.loops import in_background


class Once:
    """One caller works while the others wait. If it fails or gives up, the next one tries."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ended: Future[None] | None = None

    async def until(self, done: Callable[[], bool], work: Callable[[], Awaitable[None]]) -> None:
        """Return once `done()` is true. One caller does the work, and the others wait for it."""
        while not done():
            with self._lock:
                busy = self._ended if self._ended and not self._ended.done() else None
                if not busy:
                    self._ended = mine = Future[None]()
                    mine.set_running_or_notify_cancel()  # So that no waiter can cancel it.
            if busy:
                await asyncio.wrap_future(busy)
            else:
                await _apart(done, work, mine)

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, ()


async def _apart(
    done: Callable[[], bool], work: Callable[[], Awaitable[None]], ended: Future[None]
) -> None:
    """In a thread of its own, since a synchronous waiter may be blocking the caller's loop."""

    async def attempt() -> None:
        if not done():
            await work()

    with in_background(attempt()) as outcome:
        outcome.add_done_callback(lambda _: ended.set_result(None))
        await asyncio.wrap_future(outcome)
