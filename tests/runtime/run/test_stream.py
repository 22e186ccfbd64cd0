import asyncio
import json
import tracemalloc
from contextlib import suppress
from typing import Literal

import dspy
import pytest
from dspy.streaming import StreamListener, StreamResponse
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.runtime.lm.adapter.partial import PartialReply
from stratagem.runtime.lm.adapter.reply import form_of
from stratagem.runtime.lm.adapter.thinking import ThinkingFilter, without_thinking
from stratagem.runtime.lm.deltas import Deltas, ItemReader
from stratagem.testing import Reply, ScriptedModel
from support.agents import act, add, call, finish
from support.server import failure, stream

TASK = "question -> answer"
LONG = 'A "long" answer,\n有中文, and 🎉 too.'


def streamed(program, lm):
    with dspy.context(lm=lm):
        events = sg.stream(program, question="Why?")
    return [event for event in events if isinstance(event, sg.Delta)], events.result


def text_of(deltas, field="answer"):
    text = ""
    for delta in deltas:
        if delta.field == field:
            text = delta.text if delta.restart else text + delta.text
    return text


@given(st.text(st.characters(codec="utf-8") | st.sampled_from('"\\\n🎉{}')), st.booleans())
def test_each_start_of_a_reply_gives_a_start_of_its_text(text, escaped):
    form, reply = form_of(dspy.Signature(TASK)), json.dumps({"answer": text}, ensure_ascii=escaped)
    partial = PartialReply(form)
    assert "".join(partial.feed(char).get("answer", "") for char in reply) == text


def pieces(*options):
    return st.lists(st.sampled_from(options)).map("".join)


@given(pieces("a", " ", "\n", "`"), pieces("a", " ", "\n", "`", "```", "\r"))
def test_streamed_code_is_the_code_of_the_whole_reply(prose, code):
    form = form_of(sg.ZeroShot("question -> why, code: dspy.Code").predict.signature)
    reply = f"So {prose}\n```python\n{code}\n{'`' * 200}\nDone."
    assert PartialReply(form).feed(reply).items() <= form.fenced.read(reply).items()
    assert PartialReply(form).feed(reply).get("code", "") == form.fenced.read(reply)["code"]


@given(st.sampled_from(["", " <THINK>", "[THINK]a[/THINK]<think>"]), pieces("a", "{", "<", " "))
def test_streamed_thinking_is_removed_as_from_the_whole_reply(opening, thought):
    reply, thinking, kept = f"{opening}{thought}</think>\nYes <think>", ThinkingFilter(), ""
    for text, restart in map(thinking.feed, reply):
        kept = text if restart else kept + text
    assert kept == without_thinking(reply).lstrip()


def bytes_allocated(listener, deltas):
    """The work of reading these chunks. Parsing or copying the text so far shows in it."""
    total = 0
    tracemalloc.start()
    for delta in deltas:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        with suppress(StopIteration):
            listener.send({"choices": [{"delta": delta}]}).send(None)
        total += tracemalloc.get_traced_memory()[1] - before
    tracemalloc.stop()
    return total


@pytest.mark.parametrize(
    ("form", "start", "repeated"),
    [
        ("json", '{"answer": "', "word\\n" * 5),
        ("json", '{"other": [', '"a", {"b": 1}, '),
        ("json", "<think>", "word } " * 4),
        ("json", "", "prose {x} " * 3),
        ("code", "```python\n", "x = `1`\n" * 4),
        ("code", "`", "prose " * 5),
        ("native text", "", "word " * 6),
        ("native arguments", '{"answer": "', "word " * 6),
        ("plan", '{"plan": [', '{"tool": "add", "args": {}}, '),
        ("plan", '{"plan": [{"args": "', "word } " * 4),
        ("plan", "<think>", "word } " * 4),
    ],
)
def test_a_streamed_reply_takes_linear_work(form, start, repeated):
    task = {"code": f"{TASK}: dspy.Code", "native arguments": f"{TASK}, n: int"}.get(form, TASK)
    role = sg.ZeroShot(task).predict
    if form.startswith("native"):
        role = sg.ReAct(task, tools=[add], native_tools=True).act

    def work(count):
        deltas = [{"content": text} for text in (start, *[repeated] * count)]
        if form == "native arguments":
            calls = [{"arguments": delta["content"]} for delta in deltas]
            calls[0]["name"] = "final_answer"
            deltas = [{"content": None, "tool_calls": [{"function": call}]} for call in calls]
        with Deltas(["answer"], lambda _: None).listening(role.signature) as reader:
            listener = ItemReader("plan", lambda *_: None) if form == "plan" else reader
            return bytes_allocated(listener, deltas)

    assert work(600) < 12 * work(60)


@pytest.mark.parametrize("native", [False, True])
def test_an_agents_answer_comes_in_pieces_after_its_steps(native):
    agent = sg.ReAct(TASK, tools=[add], native_tools=native)
    lm = ScriptedModel([act(call("add", a=1, b=2), thought=""), finish(LONG)])
    with dspy.context(lm=lm):
        events = list(sg.stream(agent, question="Why?"))
    assert [event.role for event in events[:2]] == ["act", "add"]
    assert len(events[2:-1]) > 3
    assert "".join(delta.text for delta in events[2:-1]) == LONG


def test_a_native_thought_is_taken_back():
    lm = ScriptedModel([act(call("add", a=1, b=2), thought="Let me add."), finish("3")])
    deltas, _ = streamed(sg.ReAct(TASK, tools=[add], native_tools=True), lm)
    assert deltas[1:] == [sg.Delta("answer", "", restart=True), sg.Delta("answer", "3")]


def test_an_emoji_may_be_split_between_chunks(server):
    pieces = ['{"answer": "a\ud83c', "\udf89b", "\\ud83c", '\\udf89"}']
    server.reply = [stream(*({"content": piece} for piece in pieces))]
    deltas, out = streamed(sg.ZeroShot(TASK), sg.connect("m", base_url=server.url))
    assert [delta.text for delta in deltas] == ["a", "🎉b", "🎉"]
    assert out.answer == "a🎉b🎉"


def test_a_retry_and_a_repair_restart(server):
    half = stream({"content": '{"answer": "The sa'}, finish_reason=None)
    server.reply = [half, failure(500, "Oops."), '{"answer": "The same"', {"answer": "The same."}]
    deltas, out = streamed(sg.ZeroShot(TASK), sg.connect("m", base_url=server.url))
    assert sum(delta.restart for delta in deltas) == 2
    assert (text_of(deltas), out.run.usage.calls) == ("The same.", 4)


def test_the_pieces_end_as_the_best_draft_though_it_was_not_the_last():
    program = sg.SelfRefine(
        TASK, critic=False, max_rounds=1, evaluator=lambda _, out: 0.5 * (out.answer == "Good.")
    )
    deltas, out = streamed(program, ScriptedModel([{"answer": "Good."}, {"answer": "Worse."}]))
    assert sum(delta.restart for delta in deltas) == 2
    assert text_of(deltas) == out.answer == "Good."


def test_samples_do_not_mix_and_a_sub_agent_is_not_heard():
    replies = [{"reasoning": "", "answer": letter * 30} for letter in "abb"]
    deltas, _ = streamed(sg.SelfConsistency(TASK, samples=3), ScriptedModel(replies))
    assert all(len(set(text_of(deltas[:end]))) <= 1 for end in range(len(deltas)))
    assert text_of(deltas) == "b" * 30
    agent = sg.ReAct(TASK, tools=[sg.Tool(sg.ZeroShot(TASK), name="ask")])
    script = [act(call("ask", question="?")), {"answer": "Private."}, finish("Yes")]
    assert "".join(delta.text for delta in streamed(agent, ScriptedModel(script))[0]) == "Yes"


def test_code_streams_without_its_fence_and_other_types_come_whole():
    code = "def f():\n    return '`'\n\nprint(f())"
    lm = ScriptedModel([f"```python\n{code}\n```\nThat is all."])
    deltas, _ = streamed(sg.ZeroShot("question -> answer: dspy.Code"), lm)
    assert (text_of(deltas), any(delta.restart for delta in deltas)) == (code, False)
    task = dspy.Signature("question -> n: list[int], k").with_updated_fields("k", Literal["a"])
    deltas, _ = streamed(sg.ZeroShot(task), ScriptedModel([{"n": [1, 2], "k": "a"}]))
    assert deltas == [sg.Delta("k", "a"), sg.Delta("n", "[1, 2]")]


def test_leaving_the_loop_cancels_the_request_and_counts_it():
    lm = ScriptedModel([Reply({"answer": "x" * 80_000}, seconds=100)])
    with dspy.context(lm=lm), sg.Budget() as spent:
        for _ in (events := sg.stream(sg.ZeroShot(TASK), question="Why?")):
            break
    assert events.usage == spent.usage
    assert (spent.usage.calls, spent.usage.estimated) == (1, True)
    assert 0 < spent.usage.completion_tokens < 10_000


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("uses_tools", [False, True])
def test_dspys_streamify_gives_chunks_and_then_the_prediction(is_async, uses_tools):
    program = sg.ReAct(TASK, tools=[add]) if uses_tools else sg.ZeroShot(TASK)
    script = [act(call("add", a=1, b=2)), finish(LONG)] if uses_tools else [{"answer": LONG}]
    listeners = [StreamListener("answer")]
    streaming = dspy.streamify(program, stream_listeners=listeners, is_async_program=is_async)

    async def collect():
        with dspy.context(lm=ScriptedModel(script)):
            return [item async for item in streaming(question="Why?")]

    *chunks, out = asyncio.run(asyncio.wait_for(collect(), 20))
    assert len(chunks) > 3
    assert all(isinstance(chunk, StreamResponse) for chunk in chunks)
    assert "".join(chunk.chunk for chunk in chunks) == out.answer == LONG
    assert [chunk.is_last_chunk for chunk in chunks[-2:]] == [False, True]


def test_streamify_without_listeners_gives_the_raw_chunks():
    streaming = dspy.streamify(sg.ZeroShot(TASK), async_streaming=False)
    with dspy.context(lm=ScriptedModel([{"answer": LONG}])):
        *chunks, out = streaming(question="Why?")
    raw = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert json.loads(raw) == {"answer": out.answer}
