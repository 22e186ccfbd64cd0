"""Requests and replies as plain text."""

from typing import Any, NamedTuple

from dspy.lm15 import Message, Request, Response

from stratagem.runtime.core.record import ModelRequest
from stratagem.runtime.core.text import text_of
from stratagem.signatures.turns import ToolCall


class PromptMessage(NamedTuple):
    role: str
    text: str


def messages_of(request: Request) -> list[PromptMessage]:
    """Return the request's messages, the system message first."""
    system = [PromptMessage("system", str(request.system))] if request.system else []
    return system + [PromptMessage(turn.role, _text(turn)) for turn in request.messages]


def request_record(prompt: Any, returned: Any) -> ModelRequest:
    """Return the record of a model call, from its prompt and what it returned, if anything."""
    turns = messages_of(prompt) if isinstance(prompt, Request) else [("user", text_of(prompt))]
    if isinstance(returned, Response):
        returned = _text(returned.message)
    elif returned is not None:
        returned = "\n".join(map(text_of, returned))
    return ModelRequest([{"role": role, "content": text} for role, text in turns], returned)


def _text(message: Message) -> str:
    """Return a message's text, with native tool calls and results, and without media."""
    texts = []
    for part in message.parts:
        if part.type == "text":
            texts.append(part.text)
        elif part.type == "tool_call":
            texts.append(f"\n{ToolCall(tool=part.name, args=part.input)}")
        elif part.type == "tool_result":
            texts += [f"\nResult: {each.text}" for each in part.content if each.type == "text"]
    return "".join(texts) if message.parts[0].type == "text" else "".join(texts).lstrip("\n")
