"""The thinking behind a native tool call, which some servers want back unchanged.

DeepSeek gives it as the message's `reasoning_content`, and Gemini as a signature on each call.
"""

from dataclasses import replace
from typing import Any

from dspy import lm15

_PROVIDER, _KIND = "gemini", "thought_signature"


def signatures_of(call: dict[str, Any]) -> tuple[lm15.ContinuationState, ...]:
    signature = ((call.get("extra_content") or {}).get("google") or {}).get(_KIND)
    return (lm15.ContinuationState(_PROVIDER, _KIND, {"value": signature}),) if signature else ()


def with_signatures(response: lm15.Response, message: dict[str, Any]) -> lm15.Response:
    """The response with what DSPy's reading of this message has dropped."""
    signatures = [signatures_of(call) for call in message.get("tool_calls") or ()]
    if not any(signatures):
        return response
    parts = [
        replace(part, continuation=signatures.pop(0)) if part.type == "tool_call" else part
        for part in response.message.parts
    ]
    return replace(response, message=replace(response.message, parts=tuple(parts)))


def without_thinking(request: lm15.Request) -> lm15.Request:
    """DSPy's converter would put the thinking before a call into the message's text."""
    messages = [
        replace(each, parts=tuple(part for part in each.parts if part.type != "thinking"))
        if _makes_calls(each)
        else each
        for each in request.messages
    ]
    return replace(request, messages=tuple(messages))


def echo_thinking(request: lm15.Request, converted: list[dict[str, Any]]) -> None:
    sent = [message for message in converted if message.get("tool_calls")]
    for original, message in zip(filter(_makes_calls, request.messages), sent, strict=True):
        if thinking := original.parts_of(lm15.ThinkingPart):
            message["reasoning_content"] = "".join(part.text for part in thinking)
        calls = original.parts_of(lm15.ToolCallPart)
        for part, call in zip(calls, message["tool_calls"], strict=True):
            for state in part.continuation:
                if (state.provider, state.kind) == (_PROVIDER, _KIND):
                    call["extra_content"] = {"google": {_KIND: state.data["value"]}}


def _makes_calls(message: lm15.Message) -> bool:
    return message.first(lm15.ToolCallPart) is not None
