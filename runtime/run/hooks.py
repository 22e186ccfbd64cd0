"""The user's functions that a pattern calls, and calling them only once across a pause."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

import dspy

from stratagem.runtime.core.checks import check_function
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import InputError, StratagemError
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.loops import off_loop
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.text import is_data


class Hook:
    """A function of the user's that a pattern calls. Copies of the pattern share it.

    A resumed run doesn't call it again, and is given its earlier result as JSON data.

    Args:
        gives_result: With False, what it returns is dropped.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], *, gives_result: bool = True
    ) -> None:
        check_function(name, function)
        self.name = name
        self.function = function
        self._gives_result = gives_result

    async def __call__(self, *args: Any) -> Any:
        return await remembered(self.name, lambda: self._call(*args))

    async def _call(self, *args: Any) -> Any:
        try:
            if inspect.iscoroutinefunction(self.function):
                result = self.function(*args)
            else:
                result = await off_loop(lambda: self.function(*args))
            result = await result if inspect.isawaitable(result) else result
        except (StratagemError, dspy.LMError):
            raise
        except Exception as error:
            raise InputError(f"Your {self.name} function raised {error!r}. Fix it.") from error
        return result if self._gives_result else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hook":
        return self


async def remembered(name: str, work: Callable[[], Awaitable[Any]]) -> Any:
    """Do the work, unless the run did it before a pause. What it spent counts either way."""
    context = current()
    if (journal := context.journal) is None:
        return await work()
    position, ledger = context.position_name, Ledger(context.ledger)
    entry = journal.begin(lambda: ("hook", name, journal.within(position)), position)
    if entry.earlier:
        ledger.charge_again(Usage(**entry.earlier["usage"]))
        return entry.earlier["value"]
    with using(context.but(journal=entry.inner, ledger=ledger)):
        value = await work()

    def outcome() -> dict[str, Any]:
        if not is_data(value):
            raise InputError(
                f"The run can't pause for approval, since your {name} function returned a "
                f"{type(value).__name__}. Return JSON data, which a paused run's state can hold."
            )
        return {"value": value, "usage": asdict(ledger.usage)}

    entry.end(outcome)
    return value
