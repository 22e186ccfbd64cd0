"""The errors that Stratagem raises."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import dspy
import pydantic
from dspy.utils.exceptions import AdapterParseError, DSPyError

if TYPE_CHECKING:
    from stratagem.runtime.common.record import RunRecord


class StratagemError(Exception):
    """The base of all our errors. `run` is the record of the run that it ended, if any."""

    run: RunRecord | None = None


class InputError(StratagemError, ValueError):
    """An argument, signature, data file or artifact can't be used as it is."""


class StorageError(InputError):
    """A search's storage can't be used."""


class BudgetExceededError(StratagemError):
    """A limit was reached before there was an answer. `reason` is the stop reason."""

    def __init__(self, message: str, reason: str = "call_limit") -> None:
        super().__init__(message)
        self.reason = reason


class ReplyError(StratagemError, AdapterParseError):
    """The model replied, but not with the fields that were asked for."""

    reason = "bad_reply"

    def __init__(self, message: str, signature: Any = None, reply: str = "") -> None:
        DSPyError.__init__(self, message)
        # DSPy's optimizers read these from a parse error.
        self.adapter_name = "LeanAdapter"
        self.signature = signature
        self.lm_response = reply
        self.parsed_result = None


class ModelError(StratagemError, dspy.LMError):
    """A request failed.

    It is also an instance of DSPy's error for the cause, so `except dspy.LMAuthError` and
    `except dspy.ContextWindowExceededError` work too.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self).__bases__[-1]
        return model_error, (kind, ""), {**vars(self), "args": self.args}


def model_error(kind: Any, message: str, **details: Any) -> ModelError:
    """A `ModelError` that is also of DSPy's class `kind`."""
    error: ModelError = _both(kind)(message=message, **details)
    return error


@functools.cache
def _both(kind: Any) -> Any:
    return type("ModelError", (ModelError, kind), {"__module__": __name__})


def missing_extra(extra: str, need: str) -> InputError:
    return InputError(f"{need} In a clone of Stratagem, run: pip install '.[{extra}]'")


def explain(error: pydantic.ValidationError, most: int = 5) -> str:
    """Pydantic's findings on one line, without its links and without the offending values."""
    findings = [
        ": ".join(filter(None, [".".join(map(str, item["loc"])), item["msg"]]))
        for item in error.errors()[:most]
    ]
    return "; ".join(findings)


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse an option that isn't a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(name: str, value: object, least: float, most: float = math.inf) -> None:
    """Refuse an option that isn't a finite number within bounds."""
    if isinstance(value, bool) or not (
        isinstance(value, int | float) and math.isfinite(value) and least <= value <= most
    ):
        bounds = f" of at least {least}" * (least > -math.inf)
        bounds += f" and at most {most}" * (most < math.inf)
        raise InputError(f"{name} must be a number{bounds}, not {value!r}.")


def check_texts(name: str, values: object) -> None:
    """Refuse an option that isn't a list of texts, none of them blank."""
    if not isinstance(values, list | tuple) or not all(
        isinstance(value, str) and value.strip() for value in values
    ):
        raise InputError(f"{name} must be a list of texts, not {values!r}.")
