"""Sessions of Monty, a Python interpreter with no access to the host."""

import asyncio
import atexit
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Self

from stratagem.runtime.core.errors import missing_extra
from stratagem.runtime.core.limits import MAX_VALUE_DEPTH
from stratagem.runtime.core.loops import off_loop
from stratagem.runtime.core.text import shorten, text_of
from stratagem.runtime.tools.sandbox import advice

Function = Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[Any]]

MAX_SUSPENSIONS = 100_000  # Monty's count of host calls in a session, imports included.
MAX_WALL_SECONDS = 600.0  # Stops a worker that hangs without using CPU time.
MAX_CHARACTERS = 2_000_000
CHARACTERS_PER_ITEM = 10
MAX_BITS = 10_000


class FunctionError(Exception):
    """Raised by a host function to raise a `RuntimeError` in the code that called it."""


class StopCode(Exception):
    """Raised by a host function to stop the code and reset the session."""


@dataclass(frozen=True)
class Execution:
    """The result of running a piece of code.

    Attributes:
        printed: Its output, truncated to the limit.
        value: The value of its last statement, if that is an expression.
        error: What went wrong, and what to do about it.
        was_reset: Whether the session's variables were lost.
        failed_assertion: Whether the error is an `AssertionError`.
    """

    printed: str
    value: Any = None
    error: str | None = None
    was_reset: bool = False
    failed_assertion: bool = False

    @property
    def output(self) -> str:
        """What was printed, and then the value, as in an interactive session."""
        is_bare = self.value is None or isinstance(self.value, str)
        shown = (self.value or "") if is_bare else repr(self.value)
        text = text_of("\n".join(filter(None, [self.printed.rstrip("\n"), shown])))
        if len(text) <= advice.MAX_OUTPUT_LENGTH:
            return text
        length = advice.MAX_OUTPUT_LENGTH - len(advice.PRINT_LESS) - 1
        return f"{shorten(text, length)} {advice.PRINT_LESS}"


def require_monty() -> Any:
    try:
        import pydantic_monty
    except ImportError:
        raise missing_extra("sandbox", "Running code needs the sandbox.") from None
    return pydantic_monty


class Session:
    """Runs pieces of code that share their variables, in a process of its own.

    Args:
        variables: Predefined variables, which are restored after a reset.
        functions: Host functions that the code calls without `await`. Each takes `args, kwargs`.
        seconds: The limit on one piece of code, excluding host functions. It is CPU time on Linux,
            and wall time elsewhere, where Monty has no CPU clock.
        start: A frozen time and a seed for `random`, which make the code deterministic.
        modules: The source of further modules that the code may import, by name.
        source_line: Gives the line that an error quotes for a traceback frame, or None to skip it.

    Attributes:
        printed: The output so far of the latest piece of code.
    """

    def __init__(
        self,
        variables: Mapping[str, Any] | None = None,
        functions: Mapping[str, Function] | None = None,
        *,
        seconds: float | None = None,
        start: tuple[datetime, int] | None = None,
        modules: Mapping[str, str] | None = None,
        source_line: Callable[[Any], str | None] | None = None,
    ) -> None:
        self.printed = ""
        self._monty = require_monty()
        self._variables, self._functions = dict(variables or {}), dict(functions or {})
        self._files = {f"/{name}.py": source for name, source in (modules or {}).items()}
        self._source_line = source_line
        self._seconds = seconds or advice.MAX_SECONDS
        self._policy: dict[str, Any] = {"sleep": "zero"}
        if start:
            self._policy |= {"datetime": start[0], "random_start": {"seed": start[1]}}
        self._worker: _Worker | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    async def run(self, code: str) -> Execution:
        """Run the code and return its result or error. Only a host function's exception raises."""
        monty, self.printed = self._monty, ""
        try:
            value = await self._feed(code)
            return Execution(self.printed, to_plain(value))
        except TooLargeError as error:
            return Execution(self.printed, error=str(error))
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            if not (fatal := advice.limit_message(error.display("type-msg"), self._seconds)):
                message = advice.format_error(error, self._source_line)
                failed = isinstance(error.exception(), AssertionError)
                return Execution(self.printed, error=text_of(message), failed_assertion=failed)
        except StopCode as stop:
            fatal = str(stop) or None
        except monty.MontyError as error:
            timed_out = getattr(error, "timed_out", False)
            fatal = advice.timeout_message(self._seconds) if timed_out else advice.CRASHED
        await self._close()
        return Execution(self.printed, error=fatal, was_reset=True)

    def _collect(self, _stream: str, text: str) -> None:
        self.printed += text[: max(advice.MAX_OUTPUT_LENGTH + 2 - len(self.printed), 0)]

    def _read_module(self, *, name: str, args: tuple[Any, ...], **_: Any) -> Any:
        if name == "Path.read_text" and str(args[0]) in self._files:
            return self._files[str(args[0])]
        return self._monty.NOT_HANDLED

    async def _feed(self, code: str) -> Any:
        """Run the code, answering Monty each time it suspends at an unknown name, call or file."""
        if self._worker and self._worker.is_killed:
            await self._close()
        worker, variables = self._worker, None
        if worker is None:
            worker, variables = _Worker(), self._variables
            self._worker = worker
            await worker.call(worker.open, self._seconds, self._policy)
        paused = await worker.call(
            worker.session.feed_start,
            code,
            inputs=variables,
            external_lookup={name: _placeholder(name) for name in self._functions},
            print_callback=self._collect,
            os=self._read_module,
        )
        calls = 0
        while not isinstance(paused, self._monty.MontyComplete):
            function = self._functions.get(getattr(paused, "function_name", ""))
            if function is None or paused.is_os_function:
                paused = await worker.call(paused.resume_auto)  # Refuses what we did not provide.
                continue
            if (calls := calls + 1) > advice.MAX_FUNCTION_CALLS:
                raise StopCode(advice.TOO_MANY_CALLS)
            try:
                outcome = {"return_value": await function(*to_plain((paused.args, paused.kwargs)))}
            except (FunctionError, TooLargeError) as error:
                outcome = {"exception": RuntimeError(str(error))}
            paused = await worker.call(paused.resume, outcome)
        return paused.output

    async def _close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await asyncio.shield(worker.call(worker.close))


class _Worker:
    """A Monty process, driven through the blocking API from our own threads.

    `AsyncMonty` completes calls on native threads that can't be joined. If one of them asks for
    the GIL while the interpreter is finalizing, the process aborts.
    """

    def __init__(self) -> None:
        self.session: Any = None
        self.pid: int | None = None
        self.lock = threading.Lock()  # Held during each call into Monty.
        self._exits = ExitStack()
        self.is_killed = False
        self._may_run_at_exit = threading.current_thread() is threading.main_thread()

    async def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call into Monty without blocking the event loop. Cancelling kills the process."""
        try:
            return await off_loop(partial(self._locked, partial(function, *args, **kwargs)))
        except asyncio.CancelledError:
            self.kill()
            raise

    def _locked(self, function: Callable[[], Any]) -> Any:
        with self.lock:
            _busy.add(self)
            try:
                if self._may_run_at_exit or not _exiting.is_set():
                    return function()
            finally:
                _busy.discard(self)
        return threading.Event().wait()  # A daemon thread, which ends with the interpreter.

    def open(self, seconds: float, policy: dict[str, Any]) -> None:
        if self.is_killed:
            return
        pool = require_monty().Monty(
            max_processes=1,
            min_processes=0,
            execution_clock="cpu" if sys.platform == "linux" else "wall",
            request_timeout=MAX_WALL_SECONDS,
        )
        limits = {
            "max_feed_duration_secs": seconds,
            "max_memory": advice.MAX_MEMORY,
            "max_recursion_depth": advice.MAX_DEPTH,
            "max_suspensions": MAX_SUSPENSIONS,
        }
        checkout = self._exits.enter_context(pool).checkout(limits=limits, os_policy=policy)
        self.session = self._exits.enter_context(checkout)
        self.pid = self.session.worker_pid

    def close(self) -> None:
        self.session = self.pid = None
        self._exits.close()

    def kill(self) -> None:
        self.is_killed = True
        if pid := self.pid:
            self.pid = None
            with suppress(OSError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


_busy = set[_Worker]()
_exiting = threading.Event()


@atexit.register
def _stop_workers() -> None:
    """Interrupt the calls in progress and wait for them, so none returns during finalization."""
    _exiting.set()
    for worker in list(_busy):
        worker.kill()
        with worker.lock:
            pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_busy.clear)


def _placeholder(name: str) -> Callable[..., None]:
    """Make a value for a host function's name, so that code can pass it. `_feed` answers calls."""

    def function() -> None: ...

    function.__name__ = name
    return function


class TooLargeError(ValueError):
    """A value exceeds the limits. The message is written for the model."""

    def __init__(self) -> None:
        super().__init__(
            "That value is too large or too deep to leave the sandbox. Use less of it."
        )


def to_plain(value: Any) -> Any:
    """Copy a value, converting instances of sandbox classes to dicts.

    A list can reference another many times, so the sandbox's memory limit does not bound its
    serialized size.
    """
    remaining = MAX_CHARACTERS

    def copy(item: Any, depth: int) -> Any:
        nonlocal remaining
        remaining -= CHARACTERS_PER_ITEM + (len(item) if isinstance(item, str | bytes) else 0)
        is_huge_number = isinstance(item, int) and item.bit_length() > MAX_BITS
        if remaining < 0 or depth > MAX_VALUE_DEPTH or is_huge_number:
            raise TooLargeError
        item = item.attributes if type(item).__name__ == "MontyClassProxy" else item
        if isinstance(item, dict):
            pairs = [(copy(k, depth + 1), copy(v, depth + 1)) for k, v in item.items()]
            return {_hashable(key): child for key, child in pairs}
        if isinstance(item, set | frozenset):
            return {_hashable(copy(child, depth + 1)) for child in item}
        if isinstance(item, list | tuple):
            children = [copy(child, depth + 1) for child in item]
            return children if isinstance(item, list) else tuple(children)
        return item

    return copy(value, 0)


def _hashable(item: Any) -> Any:
    try:
        hash(item)
    except TypeError:
        return repr(item)
    return item
