import asyncio
import copy
import pickle
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest
from dspy.lm15 import Message, Request, materialize_response

import stratagem as sg
from support.server import Raw, Server, completion, failure, stream
from support.tasks import ask

KEY = "sk-test-0123456789"
PROGRAM = sg.ZeroShot("question -> answer")
REQUEST = Request(model="m", messages=(Message.user("Hi"),))


def connect(server, **options):
    return sg.connect("m", base_url=server.url, **options)


def formats(server):
    return [body.get("response_format", {}).get("type") for body in server.bodies]


def test_what_is_sent(server):
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    lm = connect(
        server, api_key=KEY, headers={"X-Team": "a"}, extra_body=extra, max_tokens=9, top_k=3
    )
    assert ask(PROGRAM, lm).answer == "ok"
    body, headers = server.bodies[0], server.headers[0]
    assert (headers["Authorization"], headers["X-Team"]) == (f"Bearer {KEY}", "a")
    assert (
        body.items()
        >= {"model": "m", "max_tokens": 9, "top_k": 3, "temperature": 0, **extra}.items()
    )
    assert body["messages"][-1] == {"role": "user", "content": "Why?"}
    assert body["response_format"]["json_schema"]["strict"] is True


def test_the_key_comes_from_the_environment_or_is_left_out(server, monkeypatch):
    connect(server)("Hi")
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    connect(server)("Hi")
    assert [headers["Authorization"] for headers in server.headers] == [None, f"Bearer {KEY}"]


def test_streams_both_ways(server):
    server.reply = ["一二三四五六"]
    lm = connect(server)

    async def collect():
        return [event async for event in lm.async_engine.stream(REQUEST)]

    for events in (list(lm.engine.stream(REQUEST)), asyncio.run(collect())):
        assert [event.delta.text for event in events[1:-1]] == ["一二三四", "五六"]
        assert (events[-1].finish_reason, events[-1].usage.total_tokens) == ("stop", 15)


def test_streams_to_dspy_listeners_inside_a_budget(server):
    server.reply = ["<answer>a long and winding answer</answer>"]
    listener = dspy.streaming.StreamListener(signature_field_name="answer")
    program = dspy.streamify(
        dspy.Predict("question -> answer"), stream_listeners=[listener], async_streaming=False
    )
    with dspy.context(lm=connect(server)), sg.Budget() as spent:
        *chunks, final = program(question="?")
    assert "".join(chunk.chunk for chunk in chunks) == final.answer == "a long and winding answer"
    assert spent.usage.tokens == 15


def test_streams_tool_calls(server):
    opening = {"index": 0, "id": "c", "function": {"name": "add", "arguments": '{"a"'}}
    rest = {"index": 0, "function": {"arguments": ": 1}"}}
    server.reply = [
        stream({"tool_calls": [opening]}, {"tool_calls": [rest]}, finish_reason="tool_calls")
    ]
    (call,) = materialize_response(connect(server).engine.stream(REQUEST), REQUEST).tool_calls
    assert (call.name, call.input) == ("add", {"a": 1})


@pytest.mark.parametrize("refuses", [True, False])
def test_a_server_that_cannot_stream_is_asked_whole(server, refuses):
    def reply(body):
        if refuses and body.get("stream"):
            return failure(400, "Streaming is not supported")
        return completion('{"plan": [], "decision": {"answer": "ok"}}')

    server.reply = reply
    out = ask(sg.LLMCompiler("question -> answer", tools=[sg.calculator]), connect(server))
    assert (out.answer, out.run.usage.calls) == ("ok", 2 + refuses)


def test_a_stream_that_stops_halfway_is_an_error(server):
    server.reply = [stream({"content": "half"}, finish_reason=None)]
    with pytest.raises(sg.ModelError, match="stopped before"):
        list(connect(server).engine.stream(REQUEST))


@pytest.mark.parametrize(
    "fault",
    [
        failure(503, "busy"),
        None,
        Raw(200, {"choices": []}),
        Raw(200, "<html>"),
    ],
)
def test_passing_faults_are_retried_and_counted(server, fault):
    server.reply = [fault, fault, {"answer": "ok"}]
    assert ask(PROGRAM, connect(server)).run.usage.calls == len(server.bodies) == 3


def test_waits_are_jittered_and_retry_after_is_capped(server, monkeypatch):
    monkeypatch.setattr(
        "stratagem.runtime.lm.pipeline.time",
        type("Clock", (), {"sleep": (waits := []).append}),
    )
    hints = ["2", "2", "86400", "Fri, 01 Jan 2100 00:00:00 GMT", "soon"]
    server.reply = [failure(503, "busy", {"Retry-After": hint}) for hint in hints] + ["ok"]
    assert connect(server, retries=5)("Hi") == ["ok"]
    assert 2 <= min(waits[:2]) < max(waits[:2]) <= 3
    assert waits[2:4] == [120, 120]
    assert waits[4] < 1


@pytest.mark.parametrize(
    ("reply", "kind", "remedy"),
    [
        (failure(401, f"Incorrect API key provided: {KEY}"), dspy.LMAuthError, "OPENAI_API_KEY"),
        (failure(404, "no such model"), dspy.LMUnsupportedModelError, "model named 'm'"),
        (failure(429, "pay", code="insufficient_quota"), dspy.LMBillingError, "credit"),
        (failure(400, "bad stop"), dspy.LMInvalidRequestError, "options"),
    ],
)
def test_lasting_faults_are_not_retried_and_show_no_key(server, reply, kind, remedy):
    server.reply = [reply]
    with pytest.raises(kind, match=remedy) as caught:
        ask(PROGRAM, connect(server, api_key=KEY))
    assert isinstance(caught.value, sg.StratagemError)
    assert KEY not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.run)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    "reply",
    [
        failure(400, "Too long.", code="context_length_exceeded"),
        Raw(
            400,
            {"object": "error", "message": "This model's maximum context length is 4096 tokens."},
        ),
        failure(400, "The decoder prompt (length 9) is longer than the maximum model length of 8."),
        failure(400, "request (9 tokens) exceeds the available context size (8 tokens)"),
        failure(500, "Context size has been exceeded."),
    ],
)
def test_context_overflow_is_recognised(server, reply):
    server.reply = [reply]
    with pytest.raises(dspy.ContextWindowExceededError, match="fewer demos"):
        ask(PROGRAM, connect(server))
    assert len(server.bodies) == 1


def test_a_stall_ends_at_the_timeout(server):
    server.reply = lambda body: server.closing.wait() and None
    with pytest.raises(dspy.LMTimeoutError, match="timeout="):
        connect(server, timeout=0.05, retries=1)("Hi")


def test_a_dead_server_is_named():
    with Server() as gone:
        pass
    with pytest.raises(sg.ModelError, match=f"Can't reach {gone.url}"):
        connect(gone)("Hi")


def test_a_refusal_is_not_argued_with_but_null_content_is_repaired(server):
    server.reply = [completion(None), completion(None, refusal="I won't.")]
    with pytest.raises(sg.ReplyError, match="I won't"):
        ask(PROGRAM, connect(server))
    assert len(server.bodies) == 2


def test_requests_in_flight_are_limited_over_threads_and_tasks(server):
    flying, peaks, lock = [], [], threading.Lock()

    def reply(body):
        with lock:
            flying.append(1)
            peaks.append(len(flying))
        time.sleep(0.03)
        flying.pop()
        return "ok"

    server.reply, lm = reply, connect(server, concurrency=2)
    callers = [lambda: lm("Hi"), lambda: asyncio.run(lm.copy().acall("Hi"))] * 5
    with ThreadPoolExecutor(10) as threads:
        assert list(threads.map(lambda call: call(), callers)) == [["ok"]] * 10
    assert max(peaks) <= 2


def test_it_steps_down_to_json_mode_and_to_text_and_remembers(server):
    refusal = failure(400, "response_format is not supported")
    server.reply = lambda body: refusal if "response_format" in body else {"answer": "ok"}
    lm = connect(server, retries=0)
    assert [ask(PROGRAM, lm).run.usage.calls for _ in range(2)] == [3, 1]
    assert formats(server) == ["json_schema", "json_object", None, None]


def test_an_unrelated_fault_costs_no_schema(server):
    server.reply = [failure(500, "relation in schema public is locked"), {"answer": "ok"}]
    ask(PROGRAM, connect(server))
    assert formats(server) == ["json_schema"] * 2


def test_one_refused_schema_does_not_cost_the_others(server):
    server.reply = [failure(400, "Invalid schema for response_format 'reply'"), {"answer": 1}]
    lm = connect(server)
    for program in (PROGRAM, PROGRAM, sg.ZeroShot("question -> answer: int")):
        ask(program, lm)
    assert formats(server) == ["json_schema", "json_object", "json_object", "json_schema"]


def test_it_learns_the_options_of_reasoning_models(server):
    def reply(body):
        refused = [name for name in ("max_tokens", "temperature") if name in body]
        return failure(400, f"Unsupported parameter: '{refused[0]}'") if refused else "ok"

    server.reply = reply
    assert connect(server, max_tokens=5)("Hi") == ["ok"]
    assert server.bodies[-1]["max_completion_tokens"] == 5


def test_nothing_is_cached_unless_asked_and_never_across_servers(server):
    with Server() as other:
        server.reply, other.reply = ["one"], ["two"]
        for _ in range(2):
            assert [connect(each, cache=True)("Hi") for each in (server, other)] == [
                ["one"],
                ["two"],
            ]
            connect(server)("Hi")
        assert (len(server.bodies), len(other.bodies)) == (3, 1)


def test_a_role_with_its_own_model_is_copied_and_saved_without_the_key(server, tmp_path):
    program = sg.ZeroShot("question -> answer")
    program.set_lm(connect(server, api_key=KEY, headers={"X-Secret": KEY}))
    program.save(path := tmp_path / "dspy.json")
    program.load(path)
    assert KEY not in path.read_text()
    assert server.url not in path.read_text()
    assert copy.deepcopy(program)(question="?").answer == "ok"
    with pytest.raises(sg.InputError, match="can't be pickled"):
        pickle.dumps(program.predict.lm)


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:80"},
        {"api_key": "密钥"},
        {"timeout": 0},
        {"concurrency": 0},
        {"prices": 3},
        {"temperature": "hot"},
        {"max_tokens": -1},
        {"num_retries": 1},
        {"headers": {"A": "b\nc"}},
    ],
)
def test_bad_options_are_refused(server, options):
    with pytest.raises(sg.InputError):
        sg.connect("m", **{"base_url": server.url, **options})


def test_an_openai_account_is_not_named_to_another_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    sg.connect("m", base_url=server.url)("Hi")
    assert ["OpenAI-Organization" in headers for headers in server.headers] == [False]


def test_a_keyless_server_gets_no_key_from_the_sdks_environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}")
    connect(server)("Hi")
    assert server.headers[0]["Authorization"] is None
