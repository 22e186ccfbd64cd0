"""ReAct's roles."""

from typing import Annotated, Any

import dspy
import pydantic

from stratagem.signatures.turns import ToolCall, Turn

MOST_CALLS_AT_ONCE = 8


class Thought(pydantic.BaseModel, frozen=True):
    """One turn of the loop: what the model thinks, and the calls that it makes."""

    text: str | None
    calls: list[ToolCall]

    def as_reply(self) -> dict[str, Any]:
        return {"thought": self.text, "action": [call.model_dump() for call in self.calls]}


def act(call: Any, answer: Any, *, must_think: bool) -> type[dspy.Signature]:
    calls = Annotated[list[call], pydantic.Field(min_length=1, max_length=MOST_CALLS_AT_ONCE)]
    fields = {
        "history": (list[Turn], dspy.InputField()),
        "thought": (str if must_think else str | None, dspy.OutputField()),
        "action": (calls | answer, dspy.OutputField()),
    }
    signature: type[dspy.Signature] = dspy.make_signature(
        fields,
        "Work in turns. Your action is a list of tool calls, and you are then told their results. "
        "Once the results give the answer, your action is that answer.",
    )
    return signature


class AnswerFromFindings(dspy.Signature):
    """Answer from the findings so far. No more tools can be called."""

    findings: list[str] = dspy.InputField()
