"""LLMCompiler's joiner."""

from typing import Annotated, Any

import dspy
import pydantic
from typing_extensions import TypedDict


def joiner(answer: Any, key: str) -> Any:
    """Return the joiner's signature. `key` marks a replan request, and must not name an output."""
    fields = {key: Annotated[str, pydantic.Field(description="what is missing")]}
    replan = TypedDict("Replan", fields)  # type: ignore[misc]
    # Left to right: a reply that holds both is a request, which must never pass for the answer.
    decision: Any = Annotated[replan | answer, pydantic.Field(union_mode="left_to_right")]
    return dspy.make_signature(
        {"evidence": (list[str], dspy.InputField()), "decision": (decision, dspy.OutputField())},
        "Answer from the evidence that the plan's steps gave. "
        "Only if it falls short, ask for a new plan.",
    )
