"""Validation of options, with errors that name the valid values."""

import difflib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from stratagem.runtime.core.errors import InputError

_METRICS = ("fields", "judge")
_FACTORIES = (*_METRICS, "local_embedder", "oracle", "unit_tests")
_DSPY_NAMES = {
    "auto": "budget",
    "display_progress": "progress",
    "max_bootstrapped_demos": "max_demos",
    "max_iters": "max_steps",
    "max_labeled_demos": "max_demos",
    "max_metric_calls": "budget",
    "num_threads": "concurrency",
    "prompt_model": "teacher",
    "reflection_lm": "teacher",
}

P = ParamSpec("P")
R = TypeVar("R")
Class = TypeVar("Class", bound=type)


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raise InputError unless the value is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(name: str, value: object, least: float, most: float = math.inf) -> None:
    """Raise InputError unless the value is a finite number within the bounds."""
    if isinstance(value, bool) or not (
        isinstance(value, int | float) and math.isfinite(value) and least <= value <= most
    ):
        lower = f" of at least {least}" if least > -math.inf else ""
        upper = f" and at most {most}" if most < math.inf else ""
        raise InputError(f"{name} must be a number{lower}{upper}, not {value!r}.")


def check_function(name: str, value: object, such_as: str = "") -> None:
    """Raise InputError if the value is not callable, or is an uncalled factory such as `judge`."""
    if not callable(value):
        example = such_as and f" such as {such_as}"
        raise InputError(f"{name} must be a function{example}, not {value!r}.")
    own_name = getattr(value, "__name__", None)
    if own_name in _FACTORIES and value.__module__.startswith("stratagem."):
        path = f"metrics.{own_name}" if own_name in _METRICS else own_name
        raise InputError(f"Call {own_name} to get the {name}: {name}={path}(...).")


def explains_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Make the TypeError for a misspelt or misplaced argument say what the function takes."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:  # Not from its body.
                error.args = (f"{error}. {_advice(function, kwargs)}",)
            raise

    return call


def explains_options(cls: Class) -> Class:
    """Apply `explains_arguments` to a class's constructor."""
    cls.__init__ = explains_arguments(cls.__init__)  # type: ignore[misc]
    return cls


def _advice(function: Callable[..., Any], given: dict[str, Any]) -> str:
    parameters = inspect.signature(function).parameters
    for name in given.keys() - parameters.keys():
        if close := difflib.get_close_matches(_DSPY_NAMES.get(name, name), parameters, 1, 0.8):
            return f"Use {close[0]}= in place of {name}=."
    named = [f"{name}=" for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY]
    return f"Pass its options by name: {', '.join(named) or 'it has none'}."
