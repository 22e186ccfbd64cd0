"""The turns, tool calls and answers that agent loops exchange with a model."""

import json
from typing import Annotated, Any, NotRequired, get_args

import dspy
import pydantic
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict


class Turn(pydantic.BaseModel, frozen=True):
    """One reply of a role, and what it was told in return.

    The lean adapter writes an input of type `list[Turn]` as chat turns after the other inputs,
    so that a loop's next request extends its last.
    """

    reply: dict[str, Any]
    response: str
    # The images, audio and files that the response names. No demo shows them.
    media: SkipJsonSchema[tuple[Any, ...]] = pydantic.Field(default=(), exclude=True, repr=False)
    # The server's original message of native tool calls, which must be sent back unchanged.
    message: SkipJsonSchema[Any] = pydantic.Field(default=None, exclude=True, repr=False)


class ToolCall(pydantic.BaseModel, frozen=True):
    tool: str
    args: dict[str, Any] = {}

    def __str__(self) -> str:
        return (
            f"{self.tool}({json.dumps(self.args, ensure_ascii=False, sort_keys=True, default=str)})"
        )

    def finding(self, result: str) -> str:
        return f"{self} gave: {result}"


class NativeCall(ToolCall, frozen=True):
    """A call, with the model's whole message that made it."""

    message: Any = pydantic.Field(exclude=True, repr=False)
    id: str | None = pydantic.Field(default=None, exclude=True, repr=False)


def answer_type(task: type[dspy.Signature]) -> Any:
    """Return a type for the task's outputs, for a role that either answers or continues."""
    fields = {}
    for name, field in task.output_fields.items():
        description = field.json_schema_extra["desc"]
        described = pydantic.Field(
            description=None if description.startswith("${") else description
        )
        annotation: Any = Annotated[field.rebuild_annotation(), described]
        fields[name] = annotation if field.is_required() else NotRequired[annotation]
    config = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
    answer = pydantic.with_config(config)(TypedDict("Answer", fields))  # type: ignore[operator]
    answer.is_answer = True
    return answer


def answer_type_in(annotation: Any) -> Any:
    """Return the `answer_type` that this type is or has in its union, or None."""
    options = (annotation, *get_args(annotation))
    return next((each for each in options if getattr(each, "is_answer", False)), None)


def answer_of(task: type[dspy.Signature], answer: dict[str, Any]) -> dspy.Prediction:
    """Convert a value of `answer_type` to a prediction, with defaults for omitted outputs."""
    return dspy.Prediction(
        {
            name: answer[name] if name in answer else field.get_default(call_default_factory=True)
            for name, field in task.output_fields.items()
        }
    )
