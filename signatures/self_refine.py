"""Self-Refine's roles."""

from collections.abc import Sequence
from typing import Any

import dspy
import pydantic
from typing_extensions import TypedDict

TOP_MARK = 5


class Check(pydantic.BaseModel, frozen=True):
    """A critic's finding on one criterion."""

    comment: str
    met: bool


class Revise(dspy.Signature):
    """Earlier drafts got this feedback. Write a new draft that acts on it."""

    # Not chat turns: a small model that sees a draft as its own reply writes it out again.
    drafts: list[str] = dspy.InputField()


class ReviseWithReasoning(Revise):
    """Earlier drafts got this feedback. Think it through, and write a new draft that acts on it."""

    reasoning: str = dspy.OutputField()


class Rewrite(dspy.Signature):
    """Earlier solutions were wrong, as the feedback says. Solve it in a different way."""

    feedback: list[str] = dspy.InputField()


def critic(criteria: Sequence[str] | None, extra_inputs: Sequence[str]) -> Any:
    """Return the critic's signature: specific feedback on `criteria`, or generic if it is None."""
    fields: dict[str, Any] = {name: (str, dspy.InputField()) for name in (*extra_inputs, "draft")}
    if criteria is None:
        fields["remark"] = str, dspy.OutputField()
        fields["mark"] = int, dspy.OutputField(ge=1, le=TOP_MARK)
        return dspy.make_signature(
            fields,
            "Someone wrote a draft for this task. Give your overall impression in one sentence, "
            f"and a mark. {TOP_MARK} means that it needs no change.",
        )
    numbered = {str(number): text for number, text in enumerate(criteria, 1)}
    checks = TypedDict("Checks", dict.fromkeys(numbered, Check))  # type: ignore[misc]
    fields["checks"] = checks, dspy.OutputField()
    lines = [
        "Someone wrote a draft for this task. Check it against each criterion. In a short comment, "
        "say what exactly is wrong and how to mend it. Then say whether the criterion is met.",
        *(f"{number}. {text}" for number, text in numbered.items()),
    ]
    return dspy.make_signature(fields, "\n".join(lines))


class CheckFacts(dspy.Signature):
    """Someone wrote a draft for this task. Check its claims with the tools, and report on them."""

    draft: str = dspy.InputField()
    facts: str = dspy.OutputField()
