"""Self-Discover's roles, and the structure that they make."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import dspy
import pydantic
from typing_extensions import TypedDict

MAX_MODULES = 5
_MAX_STEPS = 6


class ReasoningStructure(pydantic.BaseModel, frozen=True, extra="forbid"):
    """An outline that is filled in for each input, step by step.

    Attributes:
        modules: The reasoning modules that it was made from, for the record.
    """

    steps: tuple[str, ...]
    modules: tuple[str, ...] = ()

    @pydantic.field_validator("steps")
    @classmethod
    def _as_keys(cls, steps: tuple[str, ...]) -> tuple[str, ...]:
        """Steps are the keys of a schema, where servers refuse line breaks and double quotes."""
        keys = (" ".join(step.replace('"', "'").split()) for step in steps)
        if not (distinct := tuple(dict.fromkeys(filter(None, keys)))):
            raise ValueError("it needs at least one step")
        return distinct

    def __str__(self) -> str:
        return "\n".join(f"{number}. {step}" for number, step in enumerate(self.steps, 1))


@functools.lru_cache(maxsize=256)
def filled_in(structure: ReasoningStructure) -> Any:
    """Return the type of a reply that holds a text for every step."""
    return TypedDict("Outline", dict.fromkeys(structure.steps, str))  # type: ignore[operator]


def select(modules: Mapping[str, str]) -> Any:
    name: Any = Literal[tuple(modules)]
    fields = {
        "task": (str, dspy.InputField()),
        "examples": (list[str] | None, dspy.InputField()),
        "modules": (list[name], dspy.OutputField(min_length=1, max_length=MAX_MODULES)),
    }
    lines = [
        "Choose the few reasoning modules that would help most in solving tasks of this kind.",
        *(f"- {name}: {text}" for name, text in modules.items()),
    ]
    return dspy.make_signature(fields, "\n".join(lines))


class Adapt(dspy.Signature):
    """Reword each reasoning module as one sentence of advice for tasks of this kind.
    Don't solve the examples."""

    task: str = dspy.InputField()
    examples: list[str] | None = dspy.InputField()
    modules: list[str] = dspy.InputField()
    advice: list[str] = dspy.OutputField(min_length=1, max_length=2 * MAX_MODULES)


class Implement(dspy.Signature):
    """Turn the advice into a method for solving any task of this kind: a few steps in order, each
    a short order that starts with a verb.
    For planning a trip, the steps could be: ["Note the dates and the budget", "List the routes
    that fit them", "Work out what each route costs", "Pick the best route"]"""

    # No examples: a small model would write their answers as the steps.
    task: str = dspy.InputField()
    advice: list[str] = dspy.InputField()
    steps: list[Annotated[str, pydantic.Field(min_length=1)]] = dspy.OutputField(
        min_length=2, max_length=_MAX_STEPS
    )


class Follow(dspy.Signature):
    """Fill in each step of the reasoning for this input, briefly and in order. Then answer."""

    reasoning: dict[str, str] = dspy.OutputField()
