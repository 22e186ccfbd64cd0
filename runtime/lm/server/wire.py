"""Between DSPy's request and response types and the chat completions format."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator
from dataclasses import asdict
from typing import Any

import dspy
from dspy import lm15

from stratagem.runtime.bridge.calls import with_thinking_counted
from stratagem.runtime.bridge.converters import request_kwargs
from stratagem.runtime.bridge.plain_text import is_text
from stratagem.runtime.core.errors import model_error
from stratagem.runtime.lm.server.thinking import (
    echo_thinking,
    signatures_of,
    with_signatures,
    without_thinking,
)

_OPTIONS = ("temperature", "top_p", "seed", "response_format", "max_tokens")
_OTHER_OPTIONS = {k: v for k, v in asdict(lm15.Config()).items() if k not in _OPTIONS}


class BadReplyError(Exception):
    """A reply with status 200 that isn't a chat completion. `body` is the error that it holds."""

    def __init__(self, problem: str, body: Any = None) -> None:
        super().__init__(problem)
        self.body = body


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
        body = {"model": request.model, **request_kwargs(without_thinking(request), "chat")}
    except lm15.LM15Error as error:
        message = f"Chat completions can't carry this request: {error}"
        raise model_error(dspy.LMUnsupportedFeatureError, message) from None
    echo_thinking(request, body["messages"])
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
        raise BadReplyError("its reply has no choices", body.get("error"))
    # vLLM ends a reply so when it has given up on it.
    if (ending := body["choices"][0].get("finish_reason")) in ("abort", "error"):
        raise BadReplyError(f"its reply ended in {ending!r}", body["choices"][0].get("error"))
    if streamed and (body["choices"][0].get("message") or {}).get("refusal"):
        # DSPy's stream events have no refusal, so it is passed on as the filter's.
        message = {"role": "assistant", "content": ""}
        body = body | {"choices": [{"message": message, "finish_reason": "content_filter"}]}
    if usage := with_thinking_counted(body.get("usage")):
        body = body | {"usage": usage}
    whole = lm15.response_from_openai_chat(body, model=model)
    return with_signatures(whole, body["choices"][0].get("message") or {})


async def stream_events(chunks: AsyncIterable[Any], model: str) -> AsyncIterator[Any]:
    yield lm15.StreamStartEvent(model=model)
    ending = usage = refusal = None
    deltas = _Deltas()
    async for chunk in chunks:
        usage = chunk.get("usage") or usage
        for choice in (chunk.get("choices") or [])[:1]:
            ending = choice.get("finish_reason") or ending
            refusal = (choice.get("delta") or {}).get("refusal") or refusal
            for delta in deltas.of(choice.get("delta") or {}):
                yield lm15.StreamDeltaEvent(delta)
    if ending is None:
        raise BadReplyError("its stream stopped before the reply was whole")
    message = {"role": "assistant", "content": "", "refusal": refusal}
    last = {"choices": [{"message": message, "finish_reason": ending}], "usage": usage}
    summary = response(last, model, streamed=True)
    yield lm15.StreamEndEvent(
        finish_reason=summary.finish_reason, usage=summary.usage, provider_data={"usage": usage}
    )


class _Deltas:
    """Turns the chunks of one reply into DSPy's deltas."""

    def __init__(self) -> None:
        self._half_of_a_pair = ""
        self._calls_begun = 0
        self._call_at: dict[int, tuple[str | None, int]] = {}

    def of(self, delta: dict[str, Any]) -> Iterator[Any]:
        if thinking := delta.get("reasoning_content") or delta.get("reasoning"):
            yield lm15.ThinkingDelta(thinking, part_index=0)
        if text := self._whole_characters(delta.get("content") or ""):
            yield lm15.TextDelta(text, part_index=1)
        for call in delta.get("tool_calls") or []:
            function, part = call.get("function") or {}, self._part_of(call)
            yield lm15.ToolCallDelta(
                function.get("arguments") or "",
                part_index=part,
                id=call.get("id") or None,
                name=function.get("name") or None,
            )
            for state in signatures_of(call):
                yield lm15.ContinuationDelta(state.provider, state.kind, state.data, part)

    def _whole_characters(self, text: str) -> str:
        """A server that counts in UTF-16 may send the halves of an emoji in two chunks."""
        text, self._half_of_a_pair = self._half_of_a_pair + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half_of_a_pair = text[:-1], text[-1]
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _part_of(self, call: dict[str, Any]) -> int:
        """Some servers give every call the same index, and only a new id tells them apart."""
        index, name = call.get("index") or 0, call.get("id") or None
        if index not in self._call_at or name not in (None, self._call_at[index][0]):
            self._call_at[index] = name, 2 + self._calls_begun
            self._calls_begun += 1
        return self._call_at[index][1]
