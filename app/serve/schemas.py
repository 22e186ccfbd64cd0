"""The bodies of requests and responses, typed by the program's signature."""

from typing import Annotated, Any, Literal, get_args, get_origin

import pydantic
from pydantic import Field

from stratagem.runtime.core.errors import PendingCall
from stratagem.runtime.core.history import is_history
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.task import description, is_optional

_Verdict: Any = Literal["correct", "incorrect"] | None
_NewLabel = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class Body(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    pass


class Resume(Body):
    id: str


class Decision(Body):
    approve: bool | str | dict[str, bool | str] = Field(
        description="True, false or the reason for refusing. Or one of those for each call's id."
    )


class Reply(pydantic.BaseModel):
    id: str
    version: str
    status: Literal["finished", "waiting", "decided", "resuming"]
    stop_reason: str
    confidence: float | None
    unsure: bool
    sources: list[Any]
    usage: Usage
    calls: list[PendingCall] = Field(description="The tool calls that wait for approval.")
    conversation: str | None = None


class Schemas:
    """The models that depend on a signature."""

    def __init__(self, signature: Any) -> None:
        self.inputs = _model("Inputs", signature.input_fields)
        self.outputs = _model("Outputs", signature.output_fields)
        self.label = _model("Label", signature.output_fields, open_labels=True)
        name = Field(None, min_length=1, max_length=200, description="Continues or starts one.")
        self.request = pydantic.create_model(
            "RunRequest", __base__=Body, inputs=self.inputs, conversation=(str | None, name)
        )
        self.reply = pydantic.create_model("RunReply", __base__=Reply, outputs=self.outputs | None)
        self.feedback = pydantic.create_model(
            "Feedback",
            __base__=Body,
            id=str,
            outputs=(self.label | None, None),
            verdict=(_Verdict, None),
        )


def with_open_labels(annotation: Any) -> Any:
    """Return the type with any text allowed in place of a `Literal`'s labels."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal and all(isinstance(part, str) for part in parts):
        return _NewLabel
    if origin is list and parts:
        return origin[with_open_labels(parts[0])]
    if len(parts) == 2 and parts[1] is type(None):
        return with_open_labels(parts[0]) | None
    return annotation


def _model(name: str, fields: dict[str, Any], *, open_labels: bool = False) -> Any:
    """A correction may bring a new label, which is how a program learns of one."""
    declared: dict[str, Any] = {}
    for key, field in fields.items():
        kind = with_open_labels(field.annotation) if open_labels else field.annotation
        kind = Annotated[kind, *field.metadata] if field.metadata else kind
        default = None if is_optional(field) or is_history(field) else ...
        if not field.is_required():
            default = field.get_default(call_default_factory=True)
        declared[key] = kind, Field(default, description=description(field) or None)
    return pydantic.create_model(name, __base__=Body, **declared)
