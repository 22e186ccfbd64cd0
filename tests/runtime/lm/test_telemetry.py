import json

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import stratagem as sg
from support.agents import add
from support.server import USAGE, completion
from support.tasks import ask


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    return exporter


def test_native_calls_and_the_kinds_of_tokens_are_exported(spans, server):
    call = {"id": "c1", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    usage = USAGE | {
        "prompt_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 3},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    server.reply = [completion(None, tool_calls=[call], usage=usage), completion("3")]
    agent = sg.ReAct("question -> answer", tools=[add], native_tools=True)
    ask(agent, sg.connect("m", base_url=server.url))
    first, tool, second, _ = (span.attributes for span in spans.get_finished_spans())
    kinds = "cache_read.input", "cache_creation.input", "reasoning.output"
    assert [first[f"gen_ai.usage.{kind}_tokens"] for kind in kinds] == [4, 3, 2]
    assert json.loads(first["gen_ai.tool.definitions"])[0]["name"] == "add"
    assert tool["gen_ai.tool.call.id"] == "c1"
    made = {"type": "tool_call", "id": "c1", "name": "add", "arguments": {"a": 1, "b": 2}}
    assert json.loads(first["gen_ai.output.messages"])[0]["parts"] == [made]
    result = json.loads(second["gen_ai.input.messages"])[-1]["parts"]
    assert result == [{"type": "tool_call_response", "id": "c1", "response": "3"}]
