"""Running code in Monty, a Python interpreter that has no way to the machine around it."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from stratagem.runtime.common.errors import missing_extra
from stratagem.runtime.common.text import shorten, text_of
from stratagem.runtime.sandbox import advice
from stratagem.runtime.sandbox.values import TooLargeError, plain

Function = Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[Any]]

_MOST_SUSPENSIONS = 100_000  # Monty's own count, over a session. Imports count too.


class FunctionError(Exception):
    """A host function raises it to raise a `RuntimeError` in the code that called it."""


class StopCode(Exception):
    """A host function raises it to end the code at once, and the session with it."""


@dataclass(frozen=True)
class Execution:
    """What became of a piece of code.

    Attributes:
        printed: Its output, cut to the limit.
        value: That of its last statement, if that is an expression.
        error: What went wrong, and what to do about it.
        was_reset: Whether the session's variables were lost.
    """

    printed: str
    value: Any = None
    error: str | None = None
    was_reset: bool = False

    @property
    def output(self) -> str:
        """What was printed, and then the value, as in an interactive session."""
        is_bare = self.value is None or isinstance(self.value, str)
        shown = (self.value or "") if is_bare else repr(self.value)
        text = text_of("\n".join(filter(None, [self.printed.rstrip("\n"), shown])))
        if len(text) <= advice.LONGEST_OUTPUT:
            return text
        room = advice.LONGEST_OUTPUT - len(advice.PRINT_LESS) - 1
        return f"{shorten(text, room)} {advice.PRINT_LESS}"


def require_monty() -> Any:
    try:
        import pydantic_monty
    except ImportError:
        raise missing_extra("sandbox", "Running code needs the sandbox.") from None
    return pydantic_monty


class Session:
    """Runs pieces of code that share their variables, in a process of its own.

    Args:
        variables: What the code finds defined, also after a limit has reset the session.
        functions: What the code may call, without `await`. Each takes the arguments and keywords.
        seconds: For one piece of code, less the time that the functions take.
        start: A time at which the clock stands still, and a seed for `random`. With them, the same
            code does the same again.
    """

    def __init__(
        self,
        variables: Mapping[str, Any] | None = None,
        functions: Mapping[str, Function] | None = None,
        *,
        seconds: float | None = None,
        start: tuple[datetime, int] | None = None,
    ) -> None:
        self._monty = require_monty()
        self._variables, self._functions = dict(variables or {}), dict(functions or {})
        self._seconds = seconds or advice.SECONDS
        self._policy: dict[str, Any] = {"sleep": "zero"}
        if start:
            self._policy |= {"datetime": start[0], "random_start": {"seed": start[1]}}
        self._exits = AsyncExitStack()
        self._worker: Any = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    async def run(self, code: str) -> Execution:
        """Whatever the code does, this returns. It raises only what a host function raises."""
        monty, printed = self._monty, ""

        def collect(_stream: str, text: str) -> None:
            nonlocal printed
            printed += text[: max(advice.LONGEST_OUTPUT + 2 - len(printed), 0)]

        try:
            value = await self._feed(code, collect)
            return Execution(printed, plain(value))
        except TooLargeError as error:
            return Execution(printed, error=str(error))
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            if not (fatal := advice.limit_in(error.display("type-msg"), self._seconds)):
                return Execution(printed, error=text_of(advice.explained(error)))
        except StopCode as stop:
            fatal = str(stop) or None
        except monty.MontyError as error:
            timed_out = getattr(error, "timed_out", False)
            fatal = advice.too_slow(self._seconds) if timed_out else advice.CRASHED
        await self._close()
        return Execution(printed, error=fatal, was_reset=True)

    async def _feed(self, code: str, collect: Callable[[str, str], None]) -> Any:
        """Monty pauses the code at each name, call or file that it doesn't know, and asks."""
        variables = None if self._worker else self._variables
        self._worker = self._worker or await self._open()
        paused = await self._worker.feed_start(
            code,
            inputs=variables,
            external_lookup={name: _stand_in(name) for name in self._functions},
            print_callback=collect,
        )
        calls = 0
        while not isinstance(paused, self._monty.MontyComplete):
            function = self._functions.get(getattr(paused, "function_name", ""))
            if function is None or paused.is_os_function:
                paused = await paused.resume_auto()  # It refuses all but our functions' names.
                continue
            if (calls := calls + 1) > advice.MOST_FUNCTION_CALLS:
                raise StopCode(advice.TOO_MANY_CALLS)
            try:
                outcome = {"return_value": await function(*plain((paused.args, paused.kwargs)))}
            except (FunctionError, TooLargeError) as error:
                outcome = {"exception": RuntimeError(str(error))}
            paused = await paused.resume(outcome)
        return paused.output

    async def _open(self) -> Any:
        pool = await self._exits.enter_async_context(self._monty.AsyncMonty(max_processes=1))
        limits = {
            "max_feed_duration_secs": self._seconds,
            "max_memory": advice.MEMORY,
            "max_recursion_depth": advice.RECURSION,
            "max_suspensions": _MOST_SUSPENSIONS,
        }
        checkout = pool.checkout(limits=limits, os_policy=self._policy)
        return await self._exits.enter_async_context(checkout)

    async def _close(self) -> None:
        self._worker = None
        await self._exits.aclose()


def _stand_in(name: str) -> Callable[..., None]:
    """Lets code pass a function around by its name. `_feed` answers the calls themselves."""

    def function() -> None: ...

    function.__name__ = name
    return function
