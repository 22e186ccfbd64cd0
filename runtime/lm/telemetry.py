"""OpenTelemetry spans under the GenAI conventions."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from dspy.lm15 import Request

from stratagem.runtime.bridge.calls import Exchange, ModelCall
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.text import text_of

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_OPTIONS = ("temperature", "max_tokens", "top_p", "seed")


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
        """Text of users, tools and models, which goes out only when it is asked for."""
        if self._span and os.environ.get(_CAPTURE, "").lower() in ("true", "span_only"):
            values = attributes().items()
            self.set({k: json.dumps(v, ensure_ascii=False, default=text_of) for k, v in values})

    def fail(self, error: BaseException) -> None:
        """With its type alone: a message may quote a prompt."""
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
            chat.set(_about_the_server(lm) | _about_the_options(call))
        yield chat


def _about_the_server(lm: Any) -> dict[str, Any]:
    endpoint = getattr(getattr(lm, "engine", None), "endpoint", None)
    parts = urlsplit(getattr(endpoint, "url", None) or lm.kwargs.get("api_base") or "")
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    return {"server.address": parts.hostname, "server.port": port}


def _about_the_options(call: ModelCall) -> dict[str, Any]:
    options = call.lm.kwargs | call.options
    if isinstance(call.prompt, Request):
        options = {
            name: getattr(call.prompt.config, name) for name in (*_OPTIONS, "response_format")
        }
    known = {f"gen_ai.request.{name}": options.get(name) for name in _OPTIONS}
    return known | {"gen_ai.output.type": "json" if options.get("response_format") else "text"}


def describe_chat(chat: Span, exchange: Exchange, usage: Usage) -> None:
    ending = exchange.finish_reason
    chat.set_usage(usage)
    chat.set(
        {
            "gen_ai.response.id": exchange.response_id,
            "gen_ai.response.model": exchange.response_model,
            "gen_ai.response.finish_reasons": ending and [ending],
        }
    )
    if isinstance(request := exchange.request, Request):
        chat.set_content(
            lambda: {
                "gen_ai.system_instructions": _parts(request.system or ""),
                "gen_ai.input.messages": [
                    {"role": each.role, "parts": _parts(each.text or "")}
                    for each in request.messages
                ],
                "gen_ai.output.messages": [
                    {"role": "assistant", "parts": _parts(output), "finish_reason": ending}
                    for output in exchange.outputs
                ],
            }
        )


def _parts(content: Any) -> list[dict[str, str]]:
    return [{"type": "text", "content": text_of(content)}]
