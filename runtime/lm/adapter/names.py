"""Naming the adapter that a program runs under, since its prompts depend on it."""

import dspy

from stratagem.runtime.lm.adapter.lean import LeanAdapter

DEFAULT_ADAPTER = "default"
LEAN_ADAPTER = "LeanAdapter()"


def adapter_name(adapter: dspy.Adapter | None) -> str:
    if adapter is None:
        return DEFAULT_ADAPTER
    is_native = getattr(adapter, "use_native_function_calling", False)
    return f"{type(adapter).__name__}({'use_native_function_calling=True' if is_native else ''})"


def stock_adapter(name: str) -> dspy.Adapter | None:
    """Return the built-in adapter of this name, if there is one."""
    kinds = (dspy.ChatAdapter, dspy.JSONAdapter, dspy.XMLAdapter)
    known = [kind(use_native_function_calling=flag) for kind in kinds for flag in (False, True)]
    return next((each for each in (LeanAdapter(), *known) if adapter_name(each) == name), None)
