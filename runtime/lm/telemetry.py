"""OpenTelemetry spans under the GenAI conventions."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from dspy.lm15 import Message, Request

from stratagem.runtime.bridge.calls import Exchange, ModelCall
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.text import text_of

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_OPTIONS = ("temperature", "max_tokens", "top_p", "seed")
_SIDES = ("prompt", "completion")


class Span:
    def __init__(self, span: Any = None) -> None:
        self._span = span if span and span.is_recording() else None

    @property
    def is_recording(self) -> bool:
        return self._span is not None

    def set(self, attributes: dict[str, Any]) -> None:
        if self._span:
            self._span.set_attributes({k: v for k, v in attributes.items() if v is not None})

    def set_usage(self, usage: Usage) -> None:
        tokens = {"input": usage.prompt_tokens, "output": usage.completion_tokens}
        self.set({f"gen_ai.usage.{kind}_tokens": count for kind, count in tokens.items()})

    def set_content(self, attributes: Callable[[], dict[str, Any]]) -> None:
        """Record text of users, tools and models, only if content capture is on."""
        if self._span and os.environ.get(_CAPTURE, "").lower() in ("true", "span_only"):
            values = attributes().items()
            self.set({k: json.dumps(v, ensure_ascii=False, default=text_of) for k, v in values})

    def fail(self, error: BaseException) -> None:
        """Record the error's type alone, since its message may quote a prompt."""
        if self._span:
            self._span.set_attribute("error.type", type(error).__name__)
            self._span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)


_NO_SPAN = Span()


@contextmanager
def span(operation: str, name_attribute: str, name: str) -> Iterator[Span]:
    # Whoever wants spans has imported this to set a provider. Others pay nothing.
    trace: Any = sys.modules.get("opentelemetry.trace")
    if not hasattr(trace, "get_tracer"):
        yield _NO_SPAN
        return
    with trace.get_tracer("stratagem").start_as_current_span(
        f"{operation} {name}",
        kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": operation, name_attribute: name},
        record_exception=False,
        set_status_on_exception=False,
    ) as started:
        ours = Span(started)
        try:
            yield ours
        except BaseException as error:
            ours.fail(error)
            raise


@contextmanager
def chat_span(call: ModelCall, *, cached: bool) -> Iterator[Span]:
    lm = call.lm
    # The conventions name a compatible server by the API that it speaks.
    provider = "openai" if getattr(lm, "server_id", None) else lm.model.partition("/")[0]
    with span("chat", "gen_ai.request.model", lm.model) as chat:
        chat.set({"gen_ai.provider.name": provider, "stratagem.cache_hit": cached})
        if chat.is_recording:
            chat.set(_server_attributes(lm) | _option_attributes(call))
        yield chat


def _server_attributes(lm: Any) -> dict[str, Any]:
    endpoint = getattr(getattr(lm, "engine", None), "endpoint", None)
    parts = urlsplit(getattr(endpoint, "url", None) or lm.kwargs.get("api_base") or "")
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    return {"server.address": parts.hostname, "server.port": port}


def _option_attributes(call: ModelCall) -> dict[str, Any]:
    options = call.lm.kwargs | call.options
    if isinstance(call.prompt, Request):
        options = {
            name: getattr(call.prompt.config, name) for name in (*_OPTIONS, "response_format")
        }
    known = {f"gen_ai.request.{name}": options.get(name) for name in _OPTIONS}
    return known | {"gen_ai.output.type": "json" if options.get("response_format") else "text"}


def describe_chat(chat: Span, exchange: Exchange, usage: Usage | None) -> None:
    """Record a reply on its span. `usage` is None for a cache hit."""
    if not chat.is_recording:
        return
    ending, reported = exchange.finish_reason, exchange.reported_usage if usage else {}
    read, written = (reported.get(f"{side}_tokens_details") or {} for side in _SIDES)
    chat.set_usage(usage or Usage())
    chat.set(
        {
            "gen_ai.usage.cache_read.input_tokens": read.get("cached_tokens"),
            "gen_ai.usage.cache_creation.input_tokens": read.get("cache_creation_tokens"),
            "gen_ai.usage.reasoning.output_tokens": written.get("reasoning_tokens"),
            "gen_ai.response.id": exchange.response_id,
            "gen_ai.response.model": exchange.response_model,
            "gen_ai.response.finish_reasons": ending and [ending],
        }
    )
    if isinstance(request := exchange.request, Request):
        chat.set_content(lambda: _content(request, exchange))


def _content(request: Request, exchange: Exchange) -> dict[str, Any]:
    tools = [asdict(tool) for tool in request.tools]
    return {
        "gen_ai.system_instructions": [{"type": "text", "content": text_of(request.system or "")}],
        "gen_ai.input.messages": list(map(_message, request.messages)),
        "gen_ai.output.messages": [
            _message(each.message) | {"finish_reason": each.finish_reason}
            for each in exchange.responses
        ],
    } | ({"gen_ai.tool.definitions": tools} if tools else {})


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": list(map(_part, message.parts))}


def _part(part: Any) -> dict[str, Any]:
    """Return a message part under the conventions. Media are exported by their type alone."""
    if part.type == "tool_call":
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.input}
    if part.type == "tool_result":
        result = "".join(each.text for each in part.content if each.type == "text")
        return {"type": "tool_call_response", "id": part.id, "response": result}
    if part.type == "data":
        return {"type": "text", "content": text_of(part.value)}
    if part.type in ("text", "refusal", "thinking"):
        return {"type": "reasoning" if part.type == "thinking" else "text", "content": part.text}
    return {"type": part.type}
