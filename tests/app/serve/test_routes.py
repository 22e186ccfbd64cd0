"""The routes for callers, and the checks on every request."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import dspy
import mcp
import openai
import pydantic
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import stratagem as sg
from stratagem.data.run_log import RUNS
from stratagem.serve import create_app
from stratagem.testing import Reply, ScriptedModel
from support.catalogue import PATTERNS, reply_to
from support.server import failure
from support.serving import CALLER, KEYS, OPERATOR, client, events_in, in_thread

ASK = {"inputs": {"question": "Why?"}}
CHAT = "message, history: dspy.History -> reply"


def web_for(program=None, script=None, **options):
    program = sg.ZeroShot("question -> answer") if program is None else program
    options = {"lm": ScriptedModel(script)} | options
    return TestClient(create_app(program, **options), base_url="http://localhost")


@pytest.mark.parametrize("name", PATTERNS)
def test_every_pattern_is_served_and_logged(name, tmp_path):
    web = web_for(PATTERNS[name].make(), reply_to, log=tmp_path / "runs.db", **KEYS)
    reply = web.post("/run", json=ASK, headers=CALLER).json()
    logged = web.get(f"/runs/{reply['id']}", headers=OPERATOR).json()
    assert reply["outputs"] == logged["outputs"] == {"answer": 42}
    assert reply["version"] == logged["version"] == web.get("/health").json()["version"]


def test_a_plain_module_has_typed_inputs_and_a_conversation():
    class Item(pydantic.BaseModel):
        count: int

    class Task(dspy.Signature):
        item: Item = dspy.InputField(desc="What was ordered.")
        history: dspy.History = dspy.InputField()
        size: Literal["small", "large"] = dspy.OutputField()

    lm = ScriptedModel(lambda call: call.valid_reply(size="large"))
    with dspy.context(adapter=sg.LeanAdapter()):
        web = web_for(dspy.ChainOfThought(Task), lm=lm)
    first = web.post("/run", json={"inputs": {"item": {"count": 71}}}).json()
    again = {"inputs": {"item": {"count": 2}}, "conversation": first["conversation"]}
    assert web.post("/run", json=again).json()["outputs"] == {"size": "large"}
    assert "71" in lm.calls[-1].text
    assert web.post("/run", json={"inputs": {"item": {"count": "x"}}}).status_code == 422
    schemas = web.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["Outputs"]["properties"]["size"]["enum"] == ["small", "large"]
    assert schemas["Inputs"]["properties"]["item"]["description"] == "What was ordered."


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"\xff",
        b'{"inputs": {}}',
        b'{"inputs": {"question": "\\ud800"}}',
        b'{"inputs": {"question": "a", "lm": "b"}}',
        b'{"inputs": {"question": "a"}, "provided": {"user": 1}}',
        b'{"inputs": {"question": "a"}, "conversation": "c"}',
        b"[" * 100_000,
    ],
    ids=range(8),
)
def test_a_bad_body_costs_no_call(body):
    web = web_for(lm=(lm := ScriptedModel()))
    response = web.post("/run", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code in (400, 422), lm.calls) == (True, [])
    assert response.json()["error"]["message"]


def test_a_large_body_is_refused():
    web = web_for(max_body_size=100)
    assert web.post("/run", json={"inputs": {"question": "a" * 100}}).status_code == 413


def test_a_stream_has_deltas_that_add_up_to_the_reply():
    web = web_for(script=[{"answer": "Because it is raining."}])
    *events, (name, reply) = events_in(web.post("/stream", json=ASK))
    pieces = [data["text"] for kind, data in events if kind == "delta"]
    assert (name, reply["outputs"]["answer"]) == ("reply", "".join(pieces))
    assert len(pieces) > 1
    assert ("step", {"role": "predict"}) in events


def test_a_caller_who_hangs_up_cancels_the_run_and_it_is_logged(tmp_path):
    lm, log = ScriptedModel([Reply({"answer": "a" * 8000}, 60)]), sg.RunLog(tmp_path / "runs.db")
    app = create_app(sg.ZeroShot("question -> answer"), lm=lm, log=log)
    with in_thread(app) as url, client(url) as web:
        with web.stream("POST", "/stream", json=ASK) as response:
            next(response.iter_lines())
        while not (rows := log.select(RUNS.select())):
            time.sleep(0.01)
    assert (rows[0]["error"], rows[0]["calls"]) == ("CancelledError", 1)


def test_keys_are_checked_also_under_a_mount(tmp_path):
    outer = FastAPI()
    outer.mount("/sorter", web_for(log=tmp_path / "runs.db", **KEYS).app)
    web, wrong = TestClient(outer), {"Authorization": "Bearer é".encode()}
    for path in ("/run", "/stream", "/feedback", "/resume", "/mcp", "/v1/chat/completions"):
        statuses = {
            web.post(f"/sorter{path}", json=ASK, headers=h).status_code for h in ({}, wrong)
        }
        assert statuses == {401}
    run = web.post("/sorter/run", json=ASK, headers=CALLER).json()["id"]
    private = ["GET /runs", f"GET /runs/{run}", "GET /approvals", f"DELETE /runs/{run}"]
    for method, path in map(str.split, private):
        assert web.request(method, f"/sorter{path}", headers=CALLER).status_code == 403
        assert web.request(method, f"/sorter{path}", headers=OPERATOR).status_code == 200
    assert web.get("/sorter/health").status_code == 200
    with pytest.raises(sg.InputError):
        web_for(api_key="same", operator_key="same")


def test_without_keys_only_localhost_is_served_and_nobody_reads_the_log(tmp_path):
    web = web_for(log=tmp_path / "runs.db")
    for headers in (
        {"Host": "shop.example"},
        {"Origin": "http://shop.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert web.post("/run", json=ASK, headers=headers).status_code == 403
    assert web.post("/run", json=ASK, headers={"Origin": "http://localhost"}).status_code == 200
    assert web.get("/runs", headers={"Authorization": "Bearer "}).status_code == 403
    elsewhere = TestClient(web.app, base_url="http://192.0.2.1")  # It opens no socket.
    assert elsewhere.post("/run", json=ASK, headers={"Host": "localhost"}).status_code == 403


def test_an_error_leaks_nothing(server):
    server.reply = [failure(401, "The key sk-secret can't ask: Answer in rhyme.")]
    web = web_for(lm=sg.connect("m", base_url=server.url, api_key="sk-secret"))

    class Broken(dspy.Module):
        signature = "question -> answer"

        def forward(self, question):
            raise KeyError("secret")

    for each, status in ((web, 502), (web_for(Broken()), 500)):
        for path in ("/run", "/stream"):
            response = each.post(path, json=ASK)
            assert (response.status_code, response.headers["x-should-retry"]) == (status, "false")
            assert not any(word in response.text for word in ("secret", "rhyme", "127.0", ".py"))


def test_a_run_has_a_budget():
    web = web_for(script=[Reply({"answer": "a"}, 60)], budget=sg.Budget(seconds=0.05))
    assert web.post("/run", json=ASK).status_code == 504


def test_overload_is_refused_at_once():
    started, release = threading.Event(), threading.Event()

    class Slow(dspy.Module):
        signature = "question -> answer"

        def forward(self, question):
            started.set()
            return dspy.Prediction(answer=str(release.wait(60)))

    with web_for(Slow(), max_concurrency=1) as web, ThreadPoolExecutor() as threads:
        first = threads.submit(web.post, "/run", json=ASK)
        started.wait(60)
        refused = [web.post(path, json=ASK) for path in ("/run", "/stream")]
        release.set()
        assert {(each.status_code, each.headers["retry-after"]) for each in refused} == {(503, "1")}
        assert first.result().status_code == web.post("/run", json=ASK).status_code == 200


def chat_client(web):
    return openai.OpenAI(base_url="http://localhost/v1", api_key="caller-key", http_client=web)


def test_the_openai_client_chats_streamed_or_not():
    lm = ScriptedModel(lambda _: {"reply": "Your cat is Pixel."})
    chat = chat_client(web_for(sg.ZeroShot(CHAT), lm=lm, **KEYS))
    turns = {"system": "Be rude.", "user": "My cat is Pixel.", "assistant": "Nice."}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    messages.append({"role": "user", "content": [{"type": "text", "text": "Who is my cat?"}]})
    asked = {"model": chat.models.list().data[0].id, "messages": messages}
    whole = chat.chat.completions.create(**asked)
    assert whole.choices[0].message.content == "Your cat is Pixel."
    assert ("My cat is Pixel." in lm.calls[0].text, "rude" in lm.calls[0].text) == (True, False)
    *chunks, last = chat.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(each.choices[0].delta.content for each in chunks) == "Your cat is Pixel."
    assert (len(chunks) > 2, last.usage.total_tokens) == (True, whole.usage.total_tokens)


def test_a_chat_takes_and_gives_json_for_several_fields():
    web = web_for(sg.ZeroShot("a: int, b: int -> sum: int, odd: bool"), [{"sum": 3, "odd": True}])

    def ask(text):
        messages = [{"role": "user", "content": text}]
        return chat_client(web).chat.completions.create(model="m", messages=messages)

    assert json.loads(ask('{"a": 1, "b": 2}').choices[0].message.content) == {"sum": 3, "odd": True}
    for text in ("One and two.", '{"a": 1}'):
        with pytest.raises(openai.UnprocessableEntityError):
            ask(text)


def test_a_streamed_chat_never_joins_two_drafts():
    def streamed(program, script):
        messages = [{"role": "user", "content": "Why?"}]
        completions = chat_client(web_for(program, script)).chat.completions
        chunks = completions.create(model="m", messages=messages, stream=True)
        return "".join(each.choices[0].delta.content for each in chunks)

    drafts = iter(["The first draft.", "The second draft."])
    program = sg.Reflexion("question -> answer", evaluator=lambda _, out: "second" in out.answer)

    def write(call):
        return call.valid_reply(**{"answer": next(drafts)} if "answer" in call.outputs else {})

    assert streamed(program, write) == "The second draft."
    with pytest.raises(openai.APIError):
        streamed(None, [Reply('{"answer": "The first', cut_off=True), {"answer": "Another."}])


def test_the_mcp_client_calls_it_as_a_tool():
    app = web_for(sg.ZeroShot("question -> answer: int"), lambda _: {"answer": 42}).app

    async def use(url):
        async with mcp.Client(f"{url}/mcp") as session:
            (tool,) = (await session.list_tools()).tools
            return tool, [await session.call_tool(tool.name, args) for args in (ASK["inputs"], {})]

    with in_thread(app) as url:
        tool, (good, bad) = asyncio.run(use(url))
    assert (tool.input_schema["required"], tool.annotations.read_only_hint) == (["question"], True)
    assert (good.structured_content, good.is_error, bad.is_error) == ({"answer": 42}, False, True)


def test_a_reply_has_its_sources():
    documents = sg.Documents({"weather": "It is raining. That is why."})
    web = web_for(sg.RAG("question -> answer", documents=documents))
    reply = web.post("/run", json={"inputs": {"question": "Is it raining?"}}).json()
    assert [each["source"] for each in reply["sources"]] == ["weather"]
