"""The errors that Stratagem raises."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dspy
import pydantic
from dspy.utils.exceptions import AdapterParseError, DSPyError
from pydantic_core import core_schema

from stratagem.runtime.core.stop_reason import StopReason

if TYPE_CHECKING:
    from stratagem.runtime.core.record import RunRecord


class StratagemError(Exception):
    """The base class of Stratagem's errors.

    Attributes:
        run: The record of the run that it ended, if any.
        state: If it ended a resumed run, the state to resume from, with the calls made since.
    """

    run: RunRecord | None = None
    state: str | None = None


class InputError(StratagemError, ValueError):
    """An argument, signature, data file or artifact can't be used as it is."""


class StorageError(InputError):
    """A search's storage can't be used."""


class BudgetExceededError(StratagemError):
    """A limit was reached before there was an answer. `reason` is the stop reason."""

    def __init__(self, message: str, reason: str = StopReason.CALL_LIMIT.value) -> None:
        super().__init__(message)
        self.reason = str(reason)


@dataclass(frozen=True)
class PendingCall:
    """A tool call that waits for a person."""

    id: str
    tool: str
    args: dict[str, Any]


class ApprovalNeeded(StratagemError):
    """The run has paused before tool calls that a person must approve. `resume` continues it.

    Attributes:
        calls: Each has an `id`, the `tool`'s name and the `args`.
        state: JSON text. It holds the inputs, the model's replies and the tools' results.
    """

    reason = StopReason.APPROVAL_NEEDED.value
    state: str

    def __init__(self, calls: Sequence[PendingCall] = (), state: str = "") -> None:
        super().__init__(calls, state)
        self.calls = list(calls)
        self.state = state

    def __repr__(self) -> str:
        return f"ApprovalNeeded({self.calls})"  # The state is too long and too private for a log.

    def __str__(self) -> str:
        tools = ", ".join(dict.fromkeys(call.tool for call in self.calls)) or "a tool"
        return f"The run waits for approval to call {tools}. Pass its state to stratagem.resume."


class ReplyError(StratagemError, AdapterParseError):
    """The model replied, but not with the fields that were asked for."""

    reason = StopReason.BAD_REPLY.value

    def __init__(self, message: str, signature: Any = None, reply: str = "") -> None:
        DSPyError.__init__(self, message)
        # DSPy's optimizers read these from a parse error.
        self.adapter_name = "LeanAdapter"
        self.signature = signature
        self.lm_response = reply
        self.parsed_result = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A role's signature is a class made at run time, which another process can't import.
        return type(self), (self.message,), {**vars(self), "signature": None}


class ModelError(StratagemError, dspy.LMError):
    """A request failed.

    It is also an instance of DSPy's error for the cause, so `except dspy.LMAuthError` and
    `except dspy.ContextWindowExceededError` work too.
    """

    should_retry: bool | None = None  # The server's own advice, if it gave any.

    def __reduce__(self) -> tuple[Any, ...]:
        state = {**vars(self), "args": self.args}
        if kind := vars(type(self)).get("_dspy_class"):  # `model_error` made its class.
            return model_error, (kind, ""), state
        return type(self), ("",), state


def model_error(kind: Any, message: str, **details: Any) -> ModelError:
    """Return a `ModelError` that is also an instance of DSPy's error class `kind`."""
    error: ModelError = _combined_class(kind)(message=message, **details)
    return error


@functools.cache
def _combined_class(kind: Any) -> Any:
    if issubclass(kind, ModelError):
        return kind
    return type("ModelError", (ModelError, kind), {"__module__": __name__, "_dspy_class": kind})


class ResendError(ModelError):
    """The server refused an option that is now left out, so the request is sent again at once."""


class FlaggedError(ModelError, dspy.LMInvalidRequestError):
    """The server's content filter rejected this text. A program treats that as a refusal."""


def missing_extra(extra: str, need: str) -> InputError:
    return InputError(f"{need} In a clone of Stratagem, run: pip install '.[{extra}]'")


def explain(error: pydantic.ValidationError, most: int = 5) -> str:
    """Summarize a validation error on one line, without links or the offending values."""
    problems = [
        ": ".join(filter(None, [".".join(map(str, item["loc"])), item["msg"]]))
        for item in error.errors()[:most]
    ]
    return "; ".join(problems)


def failed_request(error: BaseException | None) -> dspy.LMError | None:
    """Return the server or network failure that caused an error, or None.

    A context overflow is the program's fault. A budget exhausted by retries is not.
    """
    cause = error.__cause__ if isinstance(error, BudgetExceededError) else error
    if isinstance(cause, dspy.LMError) and not isinstance(cause, dspy.ContextWindowExceededError):
        return cause
    return None


class Note(str):
    """A message for the user. `kind` identifies it regardless of its wording."""

    kind: str

    def __new__(cls, kind: str, text: str) -> Note:
        note = super().__new__(cls, text)
        note.kind = kind
        return note

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.kind, str(self)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """Serialize only the text."""
        return core_schema.no_info_wrap_validator_function(
            lambda value, text: value if isinstance(value, cls) else cls("", text(value)),
            core_schema.str_schema(),
        )
