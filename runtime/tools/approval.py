"""Whether a tool call must wait for a person."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.run.hooks import Hook
from stratagem.runtime.tools.arguments import Parameters

Rule = bool | Callable[..., Any]


def check_approval(rule: Rule, tool: str, parameters: Parameters) -> None:
    if isinstance(rule, bool):
        return
    if not callable(rule):
        raise InputError(f"approval must be True, False or a function, not {rule!r}.")
    names = [*parameters.schema["properties"], *parameters.provided]
    try:
        inspect.signature(rule).bind(**_keywords_for(rule, dict.fromkeys(names)))
    except TypeError as error:
        raise InputError(
            f"The approval function of {tool} doesn't fit it: {error}. "
            f"It may take any of these by name: {', '.join(names)}."
        ) from None


async def needs_approval(rule: Rule, parameters: Parameters, args: Mapping[str, Any]) -> bool:
    """True if the call needs approval. `args` includes provided values, and may omit defaults."""
    if isinstance(rule, bool):
        return rule
    names = [*parameters.schema["properties"], *parameters.provided]
    values = {name: parameters.defaults.get(name) for name in names} | dict(args)
    return bool(await Hook("approval", lambda: rule(**_keywords_for(rule, values)))._call())


def _keywords_for(rule: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that the rule takes. A lone parameter `args` gets all, as a dict."""
    declared = inspect.signature(rule).parameters
    if any(each.kind is each.VAR_KEYWORD for each in declared.values()):
        return values
    if list(declared) == ["args"] and "args" not in values:
        return {"args": values}
    return {name: value for name, value in values.items() if name in declared}
