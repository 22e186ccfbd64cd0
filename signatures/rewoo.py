"""ReWOO's roles. LLMCompiler shares the planner and the solver."""

from typing import Annotated, Any

import dspy
import pydantic

from stratagem.signatures.turns import Turn


def planner(step: Any, max_steps: int) -> Any:
    steps = Annotated[list[step], pydantic.Field(max_length=max_steps)]
    return dspy.make_signature(
        {"history": (list[Turn], dspy.InputField()), "plan": (steps, dspy.OutputField())},
        "Plan all the tool calls that the task needs, numbered from 1. Don't guess a result: "
        "a Ref stands for the result of an earlier step, and a Join makes text of pieces and Refs.",
    )


class Solve(dspy.Signature):
    """Answer from the evidence that the plan's steps gave. Some of it may be wrong or missing."""

    evidence: list[str] = dspy.InputField()


class AskModel(dspy.Signature):
    """Reply with only what is asked for."""

    request: str = dspy.InputField()
    response: str = dspy.OutputField()
