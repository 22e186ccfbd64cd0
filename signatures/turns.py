"""What every loop exchanges with its model."""

import json
from typing import Annotated, Any, NotRequired

import dspy
import pydantic
from typing_extensions import TypedDict


class Turn(pydantic.BaseModel, frozen=True):
    """One reply of a role, and what it was told in return.

    The lean adapter writes an input of type `list[Turn]` as chat turns after the other inputs,
    so that a loop's next request extends its last.
    """

    reply: dict[str, Any]
    response: str


class ToolCall(pydantic.BaseModel, frozen=True):
    tool: str
    args: dict[str, Any] = {}

    def __str__(self) -> str:
        return (
            f"{self.tool}({json.dumps(self.args, ensure_ascii=False, sort_keys=True, default=str)})"
        )

    def finding(self, result: str) -> str:
        return f"{self} gave: {result}"


def answer_type(task: type[dspy.Signature]) -> Any:
    """The task's outputs as one object, for a role that chooses between answering and going on."""
    fields = {}
    for name, field in task.output_fields.items():
        said = field.json_schema_extra["desc"]
        described = pydantic.Field(description=None if said.startswith("${") else said)
        annotation: Any = Annotated[field.rebuild_annotation(), described]
        fields[name] = annotation if field.is_required() else NotRequired[annotation]
    config = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
    return pydantic.with_config(config)(TypedDict("Answer", fields))  # type: ignore[operator]


def answer_of(task: type[dspy.Signature], answer: dict[str, Any]) -> dspy.Prediction:
    """A value of `answer_type` as a prediction, with defaults for the outputs that it left out."""
    return dspy.Prediction(
        {
            name: answer[name] if name in answer else field.get_default(call_default_factory=True)
            for name, field in task.output_fields.items()
        }
    )
