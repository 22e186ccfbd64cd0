"""Bridges between synchronous and asynchronous code. Each carries `dspy.context` across."""

import asyncio
import atexit
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Callable[[], None]]

MAX_CANCEL_SECONDS = 5
MAX_IDLE = 16
# Event loops are reused, not closed, since a `dspy.LM` keeps its connections in one.
_idle: list[asyncio.Runner] = []
_idle_threads: list[_Inbox] = []
_io_loop: asyncio.AbstractEventLoop | None = None
_io_lock = threading.Lock()
# The event loops that can't run until the present synchronous call returns.
blocked_loops = contextvars.ContextVar[tuple[asyncio.AbstractEventLoop, ...]]("blocked", default=())


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to completion from synchronous code, also under a running event loop."""
    if in_event_loop():
        token = blocked_loops.set((*blocked_loops.get(), asyncio.get_running_loop()))
        try:
            with in_background(work) as outcome:
                return outcome.result()
        finally:
            blocked_loops.reset(token)
    try:
        runner = _idle.pop()
    except IndexError:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    try:
        return runner.run(work, context=contextvars.copy_context())
    finally:
        if asyncio.all_tasks(runner.get_loop()):
            in_thread(runner.close)  # Pending tasks may ignore cancellation, so don't wait.
        elif len(_idle) < MAX_IDLE:
            _idle.append(runner)
        else:
            runner.close()


@contextmanager
def in_background(work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
    """Run a coroutine in another thread. Leaving the block, as by Ctrl-C, cancels it."""
    started: Future[asyncio.Task[T]] = Future()

    async def drive() -> T:
        started.set_result(task := asyncio.create_task(work))
        return await task

    outcome = in_thread(lambda: run_sync(drive()))
    try:
        yield outcome
    finally:
        if not outcome.done():
            task = started.result()
            with suppress(RuntimeError):  # Its loop has just closed.
                task.get_loop().call_soon_threadsafe(task.cancel)
            wait([outcome], MAX_CANCEL_SECONDS)


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Call a function in a daemon thread, so that a hung one can't block interpreter exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    _submit(function, functools.partial(_resolve, future))
    return future


async def off_loop(function: Callable[[], T]) -> T:
    """Await a blocking function without blocking the event loop."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def report(*outcome: Any) -> None:
        with suppress(RuntimeError):  # The caller was cancelled and its loop has closed.
            loop.call_soon_threadsafe(_resolve, future, *outcome)

    _submit(function, report)
    return await future


def _resolve(future: Future[T] | asyncio.Future[T], result: T, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


def _submit(
    function: Callable[[], Any], report: Callable[[Any, BaseException | None], None]
) -> None:
    def work() -> None:
        try:
            result = function()
        except StopIteration as error:  # An asyncio future rejects it, and would never resolve.
            report(None, RuntimeError(repr(error)))
        except BaseException as error:
            report(None, error)
        else:
            report(result, None)

    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_worker, args=(inbox,), daemon=True).start()
    inbox.put(functools.partial(contextvars.copy_context().run, work))


def _worker(inbox: _Inbox) -> None:
    """Run submitted jobs. Threads are reused, since starting one costs more than most tools do."""
    while True:
        inbox.get()()
        asyncio.set_event_loop(None)  # A tool may have left one behind, closed.
        if len(_idle_threads) >= MAX_IDLE:
            return
        _idle_threads.append(inbox)


def on_io_loop(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine on the loop that holds our connections. No user code runs there."""
    global _io_loop
    with _io_lock:
        if _io_loop is None:
            _io_loop = asyncio.new_event_loop()
            threading.Thread(target=_io_loop.run_forever, name="stratagem-io", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, _io_loop)


def in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().get_loop().close()


_inherited: list[object] = []


def _reset_after_fork() -> None:
    """Reset the pools in a forked child, without closing the parent's selectors."""
    global _io_loop, _io_lock
    _inherited.extend([*_idle, _io_loop])
    _idle.clear()
    _idle_threads.clear()
    _io_loop, _io_lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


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
