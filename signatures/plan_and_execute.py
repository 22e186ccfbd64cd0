"""Plan-and-Execute's roles."""

from typing import Annotated, Any

import dspy
import pydantic


def planner(tools: str, max_steps: int) -> Any:
    return dspy.make_signature(
        {"plan": (_steps(tools, max_steps), dspy.OutputField())},
        "List the fewest steps that get the task done, in plain words. "
        "List none if it needs no tool.",
    )


class Execute(dspy.Signature):
    """Do only the given step of this task, and give its result."""

    done: list[str] = dspy.InputField()
    step: str = dspy.InputField()
    result: str = dspy.OutputField()


def replanner(tools: str, max_steps: int, answer: Any) -> Any:
    return dspy.make_signature(
        {
            "done": (list[str], dspy.InputField()),
            "remaining": (list[str], dspy.InputField()),
            "decision": (_steps(tools, max_steps) | answer, dspy.OutputField()),
        },
        "If the steps done give the answer, decide on it. Otherwise list the steps still to do.",
    )


class Conclude(dspy.Signature):
    """Answer, using the results of any steps done."""

    done: list[str] = dspy.InputField()


def _steps(tools: str, max_steps: int) -> Any:
    # The tools go in the type, since an optimizer may rewrite the instructions.
    step = Annotated[
        str, pydantic.Field(description=f"a step for someone with these tools: {tools}")
    ]
    return Annotated[list[step], pydantic.Field(max_length=max_steps)]
