"""Awaiting the user's modules and functions, be they synchronous or not."""

import inspect
from collections.abc import Callable
from typing import Any

import dspy

from stratagem.runtime.common.errors import InputError, StratagemError
from stratagem.runtime.common.loops import off_loop


async def call_module(module: dspy.Module, inputs: dict[str, Any]) -> dspy.Prediction:
    """Await any module. One that is only synchronous runs in a thread."""
    if isinstance(module, dspy.Predict) and not isinstance(
        inputs.get("lm") or module.lm or dspy.settings.lm, dspy.BaseLM
    ):
        raise InputError(
            "No model is set. Call dspy.configure(lm=...) with stratagem.connect(...), "
            "stratagem.local(...) or any dspy.LM."
        )
    if compiled_for := getattr(module, "_compiled_for", None):
        compiled_for.check(module)
    if hasattr(module, "aforward"):
        prediction: dspy.Prediction = await module.acall(**inputs)
        return prediction
    return await off_loop(lambda: module(**inputs))


class Hook:
    """A function of the user's that a pattern calls. Copies of the pattern share it."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError(f"{name} must be a function, not {function!r}.")
        self.name = name
        self.function = function

    async def __call__(self, *args: Any) -> Any:
        try:
            if inspect.iscoroutinefunction(self.function):
                return await self.function(*args)
            result = await off_loop(lambda: self.function(*args))
            return await result if inspect.isawaitable(result) else result
        except (StratagemError, dspy.LMError):
            raise
        except Exception as error:
            raise InputError(f"Your {self.name} function raised {error!r}. Fix it.") from error

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hook":
        return self
