"""The typed plan that ReWOO and LLMCompiler share."""

from typing import Any, Literal

import pydantic

from stratagem.signatures.turns import ToolCall


class Ref(pydantic.BaseModel, frozen=True, extra="forbid"):
    # Stands for an earlier step's result, wherever a value may. (A docstring would be prompt text.)
    result_of: int


class Join(pydantic.BaseModel, frozen=True, extra="forbid"):
    # Text made of literal pieces and results. Text is never searched, so it needs no escapes.
    join: list[str | Ref]


class PlanStep(pydantic.BaseModel, frozen=True):
    """A numbered call, whose arguments may hold `Ref`s and `Join`s, as such or as their JSON.

    Attributes:
        after: Steps that must have succeeded first, besides those that the arguments cite.
        call: An object of its own, since OpenAI's strict mode tells the branches of a union
            apart by their first key.
    """

    id: int
    purpose: str = ""
    after: list[int] = []
    call: ToolCall

    @property
    def tool(self) -> str:
        return self.call.tool

    @property
    def args(self) -> dict[str, Any]:
        return self.call.args


class Plan(pydantic.BaseModel, frozen=True):
    steps: list[PlanStep]


class Evidence(pydantic.BaseModel, frozen=True):
    """How a step went. `text` is its result, or why there is none."""

    step: PlanStep
    status: Literal["done", "failed", "skipped"]
    text: str
    value: Any = pydantic.Field(default=None, exclude=True, repr=False)
