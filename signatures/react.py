"""ReAct's roles."""

from collections.abc import Iterable
from typing import Annotated, Any

import dspy
import pydantic

from stratagem.signatures.turns import ToolCall, Turn

MAX_PARALLEL_CALLS = 8
# Marks on the field `action`, for the adapter.
MAKES_CALLS, NATIVE_TOOLS = "makes_calls", "native_tools"


class Thought(pydantic.BaseModel, frozen=True):
    """One turn of the loop: what the model thinks, and the calls that it makes."""

    text: str | None
    calls: list[ToolCall]

    def as_reply(self) -> dict[str, Any]:
        return {"thought": self.text, "action": [call.model_dump() for call in self.calls]}

    def as_turn(self, response: str, media: Iterable[Any] = ()) -> Turn:
        message = getattr(self.calls[0], "message", None)
        return Turn(reply=self.as_reply(), response=response, media=tuple(media), message=message)


def act(call: Any, answer: Any, *, must_think: bool) -> Any:
    calls = Annotated[list[call], pydantic.Field(min_length=1, max_length=MAX_PARALLEL_CALLS)]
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
    return signature.with_updated_fields("action", **{MAKES_CALLS: True})


def act_natively(call: Any, answer: Any, tools: list[dict[str, Any]]) -> Any:
    """Return the same signature, marked for the server's native tool calling."""
    signature = act(call, answer, must_think=False).with_instructions(
        "Call the tools to find what you need. Once their results give the answer, reply with it."
    )
    return signature.with_updated_fields("action", **{NATIVE_TOOLS: tools})


class AnswerFromFindings(dspy.Signature):
    """Answer from the findings so far. No more tools can be called."""

    findings: list[str] = dspy.InputField()
