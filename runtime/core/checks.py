"""Validation of options, with errors that name the valid values."""

import math

from stratagem.runtime.core.errors import InputError

_METRICS = ("fields", "judge")
_FACTORIES = (*_METRICS, "local_embedder", "oracle", "unit_tests")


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
