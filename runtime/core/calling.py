"""Awaiting a user's module, whether it is synchronous or not."""

import inspect
from typing import Any

import dspy

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.loops import off_loop
from stratagem.runtime.core.parts import parts_of


async def call_module(module: dspy.Module, inputs: dict[str, Any]) -> Any:
    """Await what a plain call of the module would run. Synchronous code runs in a thread."""
    if isinstance(module, dspy.Predict) and not isinstance(
        inputs.get("lm") or module.lm or dspy.settings.lm, dspy.BaseLM
    ):
        raise InputError(
            "No model is set. Call dspy.configure(lm=...) with stratagem.connect(...), "
            "stratagem.local(...) or any dspy.LM."
        )
    if compiled_for := getattr(module, "_compiled_for", None):
        compiled_for.check(module)
    if _is_async(module):
        return await module.acall(**inputs)
    returned = await off_loop(lambda: module(**inputs))
    return await returned if inspect.isawaitable(returned) else returned


def is_pattern(module: dspy.Module) -> bool:
    return hasattr(type(module), "pattern_name")


def _is_async(module: dspy.Module) -> bool:
    """True if `acall` runs the same program as a plain call, or is the only way to run it."""
    if _owner(module, "forward") is None:
        return _owner(module, "__call__") is dspy.Module
    if not _has_async_twin(module):
        return False
    if is_pattern(module) or isinstance(module, dspy.Predict):  # A pattern checks each role itself.
        return True
    parts = parts_of(module, dspy.Module).values()
    return all(_has_async_twin(part) for part in parts if _owner(part, "aforward"))


def _has_async_twin(module: dspy.Module) -> bool:
    """True if the class that defines each synchronous method also defines its async version."""
    return _owner(module, "forward") in (None, _owner(module, "aforward")) and (
        _owner(module, "__call__") is _owner(module, "acall")
    )


def _owner(module: dspy.Module, method: str) -> Any:
    """Return the instance or the class that defines the method, if any does."""
    return next((each for each in (module, *type(module).__mro__) if method in vars(each)), None)
