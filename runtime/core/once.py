"""Work that is done once, for whichever threads and tasks need it first."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from stratagem.runtime.core.loops import in_background


class Once:
    """Runs work once across threads and tasks. If a caller fails or is cancelled, another tries."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ended: Future[None] | None = None

    async def until(self, done: Callable[[], bool], work: Callable[[], Awaitable[None]]) -> None:
        """Return once `done()` is true. One caller does the work, and the others wait for it."""
        while not done():
            with self._lock:
                busy = self._ended if self._ended and not self._ended.done() else None
                if not busy:
                    self._ended = ended = Future[None]()
                    ended.set_running_or_notify_cancel()  # So that no waiter can cancel it.
            if busy:
                await asyncio.wrap_future(busy)
            else:
                await _run_detached(done, work, ended)

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, ()


async def _run_detached(
    done: Callable[[], bool], work: Callable[[], Awaitable[None]], ended: Future[None]
) -> None:
    """Run the work in a thread, since a synchronous waiter may be blocking the caller's loop."""

    async def attempt() -> None:
        if not done():
            await work()

    with in_background(attempt()) as outcome:
        outcome.add_done_callback(lambda _: ended.set_result(None))
        await asyncio.wrap_future(outcome)
