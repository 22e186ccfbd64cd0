"""Conversations, approvals, feedback and the shadow."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest
from fastapi import HTTPException
from fastapi.testclient import TestClient

import stratagem as sg
from stratagem.data.run_log import RUNS
from stratagem.runtime.core.errors import StorageError
from stratagem.serve import create_app
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish
from support.serving import CALLER, KEYS, OPERATOR

ASK = {"inputs": {"question": "Refund it."}}
ALICE, BOB = {"X-User": "alice-1984"}, {"X-User": "bob-2001"}


def user_of(request):
    if "x-user" not in request.headers:
        raise HTTPException(401, "Log in.")
    return {"user": request.headers["x-user"]}


def refunding(call_):
    return finish("Done.") if call_.last.startswith("Result") else act(call("refund", order=7))


@pytest.fixture
def serve(tmp_path):
    """Each call is another worker on the same log."""

    def worker(program, script=None, **options):
        options = {"lm": ScriptedModel(script), "log": tmp_path / "runs.db"} | KEYS | options
        return TestClient(create_app(program, **options), headers=CALLER)

    return worker


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def agent(refunds):
    def refund(order: int) -> str:
        """Refunds an order."""
        refunds.append(order)
        return "Refunded."

    return sg.ReAct("question -> answer", tools=[sg.Tool(refund, side_effects=True, approval=True)])


def approve(web, decision=True):
    (waiting,) = web.get("/approvals", headers=OPERATOR).json()
    path = f"/approvals/{waiting['id']}"
    return path, web.post(path, json={"approve": decision}, headers=OPERATOR)


def test_a_conversation_is_its_callers_own_and_outlasts_a_worker(serve):
    chat, lm = sg.ZeroShot("message, history: dspy.History -> reply"), ScriptedModel()

    def say(message, user):
        body = {"inputs": {"message": message}, "conversation": "first"}
        return serve(chat, lm=lm, provide=user_of).post("/run", json=body, headers=user)

    first = say("My cat is Pixel.", ALICE).json()["id"]
    say("Who is my cat?", BOB)
    say("Who is my cat?", ALICE)
    assert ["Pixel" in each.text for each in lm.calls] == [True, False, True]
    assert say("Hello.", {}).status_code == 401
    assert serve(chat).delete(f"/runs/{first}", headers=OPERATOR).json() == {"erased": 2}


def test_an_approval_is_carried_out_once_across_workers(serve, agent, refunds):
    paused = serve(agent, refunding).post("/run", json=ASK)
    assert (paused.status_code, paused.json()["calls"][0]["args"]) == (202, {"order": 7})
    workers, run = [serve(agent, refunding) for _ in range(4)], {"id": paused.json()["id"]}
    path = f"/approvals/{workers[0].get('/approvals', headers=OPERATOR).json()[0]['id']}"
    assert workers[0].post(path, json={"approve": True}).status_code == 403
    assert (workers[0].post("/resume", json=run).status_code, refunds) == (202, [])

    def decide(web):
        return web.post(path, json={"approve": True}, headers=OPERATOR).status_code

    with ThreadPoolExecutor() as threads:
        assert sorted(threads.map(decide, workers)) == [200, 409, 409, 409]
    assert workers[1].post("/resume", json=run).json()["outputs"] == {"answer": "Done."}
    assert (refunds, workers[2].get("/approvals", headers=OPERATOR).json()) == ([7], [])


def test_a_repeated_approval_does_not_apply_to_the_next_pause(serve, agent, refunds):
    web = serve(agent, [act(call("refund", order=n)) for n in (1, 2)] + [finish("Done.")])
    web.post("/run", json=ASK)
    path, response = approve(web)
    assert response.status_code == 202
    assert web.post(path, json={"approve": True}, headers=OPERATOR).status_code == 409
    assert approve(web, {"other": True})[1].status_code == 422
    assert (approve(web, "Too much.")[1].status_code, refunds) == (200, [1])


def test_a_failed_resume_is_retried_without_repeating_its_call(serve, agent, refunds):
    web = serve(agent, [act(call("refund", order=7)), dspy.LMAuthError("No."), finish("Done.")])
    run = {"id": web.post("/run", json=ASK).json()["id"]}
    assert approve(web)[1].status_code == 502
    changed = agent.deepcopy()
    changed.act.signature = changed.act.signature.with_instructions("Be brief.")
    assert serve(changed).post("/resume", json=run).status_code == 409
    assert (web.post("/resume", json=run).status_code, refunds) == (200, [7])


def test_provided_values_come_from_the_callers_request_and_reach_no_file(serve, refunds, tmp_path):
    def refund(order: int, user: sg.Provided[str]) -> str:
        """Refunds an order."""
        refunds.append(user)
        return "Refunded."

    agent = sg.ReAct("question -> answer", tools=[sg.Tool(refund, approval=True)])
    with pytest.raises(sg.InputError):
        serve(agent)
    web = serve(agent, refunding, provide=user_of)
    run = {"id": web.post("/run", json=ASK, headers=ALICE).json()["id"]}
    assert approve(web)[1].json()["status"] == "decided"
    assert (web.post("/resume", json=run, headers=BOB).status_code, refunds) == (404, [])
    assert {web.post("/resume", json=run, headers=ALICE).status_code for _ in range(2)} == {200}
    assert refunds == ["alice-1984"]
    assert not any(b"alice" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("lacking", ["log", "operator_key"])
def test_approvals_need_a_log_and_an_operator(serve, agent, lacking):
    with pytest.raises(sg.InputError):
        serve(agent, **{lacking: None})


def test_only_what_a_person_confirmed_or_corrected_is_a_label(serve, tmp_path):
    web = serve(sg.ZeroShot("text -> label: Literal['a', 'b'], count: int"))
    ids = [web.post("/run", json={"inputs": {"text": f"t{n}"}}).json()["id"] for n in range(4)]

    def status(number, **feedback):
        return web.post("/feedback", json={"id": [*ids, "\0"][number], **feedback}).status_code

    assert status(0, outputs={"label": "new", "count": 2}) == 200
    assert status(1, verdict="correct") == status(2, verdict="correct") == 200
    assert status(2, verdict="incorrect") == 200
    assert status(3) == status(3, outputs={"label": "a"}) == 422
    assert status(3, outputs={"label": " ", "count": 1}) == 422
    assert status(4, verdict="correct") == 404
    examples = sg.read_examples(tmp_path / "runs.db", "text -> label, count: int")
    assert [list(dict(each).values()) for each in examples] == [["t0", "new", 2], ["t1", "a", 0]]


def test_a_broken_log_loses_no_answer_and_acknowledges_no_pause(serve, agent, monkeypatch):
    def fail(*_, **__):
        raise StorageError("The disk is full.")

    plain, pausing = serve(sg.ZeroShot("question -> answer")), serve(agent, refunding)
    monkeypatch.setattr(sg.RunLog, "_transaction", fail)
    assert plain.post("/run", json=ASK).status_code == 200
    assert pausing.post("/run", json=ASK).status_code == 503


def test_the_shadow_delays_nobody_and_is_no_label(serve, tmp_path):
    replied = threading.Event()

    class Candidate(dspy.Module):
        signature = "question -> answer"

        async def aforward(self, question):
            return dspy.Prediction(answer=str(await asyncio.to_thread(replied.wait, 60)))

    with serve(sg.ZeroShot("question -> answer"), shadow=Candidate()) as web:
        live = web.post("/run", json=ASK).json()["id"]
        replied.set()
    log = sg.RunLog(tmp_path / "runs.db")
    (row,) = log.select(RUNS.select().where(RUNS.c.shadow_of == live))
    assert (row["outputs"], len(log.examples(labelled=False))) == ({"answer": "True"}, 1)
    assert log.erase(live) == 2


def test_the_shadow_has_no_side_effects(serve, agent, refunds):
    with serve(
        sg.ZeroShot("question -> answer"), shadow=agent, shadow_lm=ScriptedModel(refunding)
    ) as web:
        web.post("/run", json=ASK)
        assert web.get("/approvals", headers=OPERATOR).json() == []
    assert refunds == []
    undeclared = sg.Tool(lambda order: "Refunded.", name="refund", description="Refunds.")
    with pytest.raises(sg.InputError):
        serve(agent, shadow=sg.ReAct("question -> answer", tools=[undeclared]))
