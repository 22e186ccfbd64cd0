"""Every pattern, through a server that fails in every way: a right answer or a typed error."""

import asyncio
import json
import logging
import threading
import traceback

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.catalogue import PATTERNS, TASK, server_reply
from support.server import Raw, completion, failure, stream
from support.tasks import SIGNATURE, ask, examples

KEY = "sk-very-secret-key"


def halfway(body, text):
    if body.get("stream"):
        return stream({"content": text[: len(text) // 2]}, finish_reason=None)
    return Raw(200, json.dumps(completion(text).body)[:40], {"Content-Length": 9999})


# Each takes the request and the right reply's text. With the error that it ends in if it lasts.
FAULTS = {
    "429": (lambda *_: failure(429, "Slow down.", {"Retry-After": "0"}), sg.ModelError),
    "503": (lambda *_: failure(503, f"Upstream refused {KEY}."), sg.ModelError),
    "dropped": (lambda *_: None, sg.ModelError),
    "halfway": (halfway, sg.ModelError),
    "no choices": (lambda *_: Raw(200, {"choices": []}), sg.ModelError),
    "aborted": (lambda _, text: completion(text[:5], "abort"), sg.ModelError),
    "null": (lambda *_: completion(None), sg.ReplyError),
    "cut off": (lambda _, text: completion(text, "length"), sg.ReplyError),
    "refusal": (lambda *_: completion(None, refusal="I won't."), sg.ReplyError),
    "no usage": (lambda _, text: completion(text, usage=None), None),
    "fenced": (lambda _, text: f"Here:\n```json\n{text}\n```", None),
    "thinking": (lambda _, text: f'<think>Maybe {{"answer": 1}}?</think>{text}', None),
}


def connect(server, **options):
    return sg.connect("m", base_url=server.url, api_key=KEY, retries=1, max_wait=0.05, **options)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_transient_failure_loses_no_answer(name, server):
    """Each request fails at first. Only a refusal is taken as final."""
    program = PATTERNS[name].make()
    for fault in FAULTS.keys() - {"refusal"}:
        failed = set()

        def reply(body, fault=fault, failed=failed):
            text = json.dumps(server_reply(body))
            is_repair = "can't be used" in body["messages"][-1]["content"]
            if is_repair or (key := json.dumps(body)) in failed:
                return text
            failed.add(key)
            return FAULTS[fault][0](body, text)

        server.reply = reply
        server.bodies.clear()
        out = ask(program, connect(server))
        assert (out.answer, out.run.stop_reason) == (42, "finished"), fault
        assert out.run.usage.calls == len(server.bodies) - (fault == "429") * len(failed), fault
        if fault != "halfway":  # There it depends on whether the request was streamed.
            assert out.run.usage.estimated == (fault == "no usage")


@pytest.mark.parametrize("name", PATTERNS)
def test_a_persistent_failure_is_a_typed_error_without_the_key(name, server, caplog):
    caplog.set_level(logging.DEBUG)
    program = PATTERNS[name].make()
    for fault, kind in FAULTS.values():
        server.reply = lambda body, fault=fault: fault(body, json.dumps(server_reply(body)))
        if kind:
            with pytest.raises(kind) as caught:
                ask(program, connect(server))
            assert KEY not in "".join(traceback.format_exception(caught.value))
            assert KEY not in repr(caught.value.run)
    assert KEY not in caplog.text


@pytest.mark.parametrize("name", PATTERNS)
def test_a_stall_ends_at_the_deadline_or_is_retried(name, server):
    server.reply = lambda body: server.closing.wait(60) and None
    program = PATTERNS[name].make(budget=sg.Budget(seconds=0.1))
    with pytest.raises(sg.BudgetExceededError) as caught:
        ask(program, connect(server))
    assert caught.value.reason == "time_limit"
    with pytest.raises(dspy.LMTimeoutError):
        ask(PATTERNS[name].make(), connect(server, timeout=0.02))


@pytest.mark.parametrize("name", PATTERNS)
def test_cancelling_closes_the_connection(name, server):
    arrived, hung_up = threading.Event(), threading.Event()

    def stall(body):
        arrived.set()
        if server.connection_of(body).recv(1) == b"":
            hung_up.set()

    async def cancel():
        with dspy.context(lm=connect(server)):
            task = asyncio.create_task(PATTERNS[name].make().acall(question="Why?"))
        await asyncio.to_thread(arrived.wait, 30)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    server.reply = stall
    asyncio.run(cancel())
    assert hung_up.wait(30)


@pytest.mark.parametrize("name", [name for name in PATTERNS if "tools" in PATTERNS[name].supplies])
def test_cancelling_reaches_async_tools(name, server):
    async def cancel():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def add(a: int, b: int):
            started.set()
            try:
                await asyncio.sleep(3600)
            finally:
                cancelled.set()

        with dspy.context(lm=connect(server)):
            task = asyncio.create_task(PATTERNS[name].make(tools=[add]).acall(question="Why?"))
        await asyncio.wait_for(started.wait(), 30)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), cancelled.is_set()

    server.reply = server_reply
    assert asyncio.run(cancel()) == (True, True)


def test_a_bad_reply_is_not_cached_permanently():
    lm = ScriptedModel(["?", "?", "?", {"answer": 42}], cache=True, model="bad at first")
    with pytest.raises(sg.ReplyError):
        ask(sg.ZeroShot(TASK), lm)
    assert ask(sg.ZeroShot(TASK), lm).run.usage.calls == 1
    assert ask(sg.ZeroShot(TASK), lm).run.usage.cache_hits == 1


def test_no_key_is_in_anything_that_a_search_writes(server, tmp_path):
    def reply(body):
        return (
            failure(500, f"Bad {KEY}")
            if "thing 1" in str(body["messages"][-1])
            else {"label": "red"}
        )

    server.reply = reply
    search = sg.DemoSearch(
        sg.metrics.exact_match, budget=sg.Budget(calls=90), storage=tmp_path / "s"
    )
    with dspy.context(lm=connect(server)):
        sg.save(search.compile(sg.FewShot(SIGNATURE), trainset=examples()), tmp_path / "p.json")
    sg.write_report(search, tmp_path / "r.html")
    assert "could not be measured" in str(search.report)
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.iterdir())
    assert server.url not in (tmp_path / "p.json").read_text()
