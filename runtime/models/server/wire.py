"""Between DSPy's request and response types and the chat completions format."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator
from dataclasses import asdict
from typing import Any

import dspy
from dspy import lm15

from stratagem.runtime.bridge.converters import request_kwargs
from stratagem.runtime.bridge.plain_text import is_text
from stratagem.runtime.common.errors import model_error

_OPTIONS = ("temperature", "top_p", "seed", "response_format", "max_tokens")
_OTHER_OPTIONS = {k: v for k, v in asdict(lm15.Config()).items() if k not in _OPTIONS}


class BadReplyError(Exception):
    """A reply with status 200 that isn't a chat completion."""


def request_body(request: lm15.Request) -> dict[str, Any]:
    config = request.config
    options = {name: value for name in _OPTIONS if (value := getattr(config, name)) is not None}
    if not is_text(request) or any(getattr(config, k) != v for k, v in _OTHER_OPTIONS.items()):
        return _by_dspy(request)
    messages = [{"role": "system", "content": request.system}] if request.system else []
    messages += [{"role": each.role, "content": each.text} for each in request.messages]
    if (form := config.response_format) and form["type"] == "json_schema":
        schema = {"name": "response"} | {k: v for k, v in form.items() if k != "type"}
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {"model": request.model, "messages": messages, **options}


def _by_dspy(request: lm15.Request) -> dict[str, Any]:
    """DSPy's converter knows every request, but takes a tenth of a call's CPU."""
    try:
        body = {"model": request.model, **request_kwargs(request, "chat")}
    except lm15.LM15Error as error:
        message = f"Chat completions can't carry this request: {error}"
        raise model_error(dspy.LMUnsupportedFeatureError, message) from None
    # The older name is the one that every server knows, OpenAI's reasoning models aside.
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if request.config.top_k is not None:
        body["top_k"] = request.config.top_k
    return body


def response(body: Any, model: str, *, streamed: bool = False) -> lm15.Response:
    if not isinstance(body, dict):
        raise BadReplyError("its reply is not JSON")
    if not body.get("choices"):
        raise BadReplyError(str(body.get("error") or "its reply has no choices"))
    # vLLM ends a reply so when it has given up on it.
    if (ending := body["choices"][0].get("finish_reason")) in ("abort", "error"):
        raise BadReplyError(f"its reply ended in {ending!r}")
    if streamed and (body["choices"][0].get("message") or {}).get("refusal"):
        # DSPy's stream events have no refusal, so it is passed on as the filter's.
        message = {"role": "assistant", "content": ""}
        body = body | {"choices": [{"message": message, "finish_reason": "content_filter"}]}
    return lm15.response_from_openai_chat(body, model=model)


async def stream_events(chunks: AsyncIterable[Any], model: str) -> AsyncIterator[Any]:
    yield lm15.StreamStartEvent(model=model)
    ending = usage = refusal = None
    async for chunk in chunks:
        usage = chunk.get("usage") or usage
        for choice in (chunk.get("choices") or [])[:1]:
            ending = choice.get("finish_reason") or ending
            refusal = (choice.get("delta") or {}).get("refusal") or refusal
            for delta in _deltas(choice.get("delta") or {}):
                yield lm15.StreamDeltaEvent(delta)
    if ending is None:
        raise BadReplyError("its stream stopped before the reply was whole")
    message = {"role": "assistant", "content": "", "refusal": refusal}
    last = {"choices": [{"message": message, "finish_reason": ending}], "usage": usage}
    summary = response(last, model, streamed=True)
    yield lm15.StreamEndEvent(finish_reason=summary.finish_reason, usage=summary.usage)


def _deltas(delta: dict[str, Any]) -> Iterator[Any]:
    if thinking := delta.get("reasoning_content") or delta.get("reasoning"):
        yield lm15.ThinkingDelta(thinking, part_index=0)
    if text := delta.get("content"):
        yield lm15.TextDelta(text, part_index=1)
    for call in delta.get("tool_calls") or []:
        function = call.get("function") or {}
        yield lm15.ToolCallDelta(
            function.get("arguments") or "",
            part_index=2 + call.get("index", 0),
            id=call.get("id") or None,
            name=function.get("name") or None,
        )
