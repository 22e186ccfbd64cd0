"""What a tool may declare: that it is read-only, or that its calls need approval."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import dspy

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.run.hooks import Hook
from stratagem.runtime.tools.parameters import Parameters

T = TypeVar("T")
_MARK = "_stratagem_read_only"
Rule = bool | Callable[..., Any]


def read_only(function: T) -> T:
    """Declare that a tool changes nothing, so that Stratagem may call it speculatively.

        @read_only
        def order_status(order: str) -> str: ...

    It is the same as `Tool(function, side_effects=False)`, but the result can still be called.
    It takes a function, a method, any other callable, a `dspy.Tool`, a module or a `Tool`.
    """
    given: Any = function
    if isinstance(given, staticmethod | classmethod):
        return cast(T, type(given)(read_only(given.__func__)))
    if isinstance(given, dspy.Tool):
        return cast(T, given.model_copy(update={"func": read_only(given.func)}))
    if hasattr(type(given), "_as_read_only"):
        return cast(T, given._as_read_only())
    if not callable(given):
        raise InputError(f"read_only takes a function, a tool or a module, not {given!r}.")
    if isinstance(given, functools.partial):
        attributes = vars(given)
        given = functools.partial(given.func, *given.args, **given.keywords)
        vars(given).update(attributes)
    elif not isinstance(given, dspy.Module | type):
        given = _wrapped(given)
    setattr(given, _MARK, True)
    return cast(T, given)


def is_declared_read_only(function: Any) -> bool:
    """Return whether `read_only` has marked it. A subclass does not inherit the mark."""
    if isinstance(function, functools.partial) and is_declared_read_only(function.func):
        return True
    kind = type(function)
    holders = (function, kind, vars(kind).get("__call__"), vars(kind).get("forward"))
    return any(getattr(holder, "__dict__", {}).get(_MARK) is True for holder in holders)


def _wrapped(function: Any) -> Any:
    """Return a function that calls this one, so that the mark is not put on the original."""

    def call(*args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords)

    async def acall(*args: Any, **keywords: Any) -> Any:
        return await function(*args, **keywords)

    routine = function if inspect.isroutine(function) else function.__call__
    wrapper = functools.wraps(routine)(acall if inspect.iscoroutinefunction(routine) else call)
    wrapper.__name__ = getattr(function, "__name__", type(function).__name__)
    wrapper.__doc__ = inspect.getdoc(function)
    return wrapper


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
