"""A request as plain text."""

from typing import NamedTuple

from dspy.lm15 import Request


class PromptMessage(NamedTuple):
    role: str
    text: str


def messages_of(request: Request) -> list[PromptMessage]:
    """The system message comes first."""
    system = [PromptMessage("system", str(request.system))] if request.system else []
    return system + [PromptMessage(turn.role, turn.text or "") for turn in request.messages]
