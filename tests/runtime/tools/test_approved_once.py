"""An approval is for one call, for one customer, once."""

import enum
import json
import math
import sqlite3
from dataclasses import dataclass
from typing import Any

import dspy
import pydantic
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish, plan, ref, results, step
from support.paused import CASES, TASK, Shop
from support.tasks import ask

UNAVAILABLE = dspy.LMServerError("503")
Name = enum.Enum("Name", ["alice", "bob"])


@dataclass
class Record:
    id: str
    token: Any = None


class Model(pydantic.BaseModel):
    id: str = pydantic.Field(exclude=True)
    token: pydantic.SecretStr | None = None


class Plain:
    def __init__(self, name):
        self._name = name

    @property
    def name(self):
        return self._name


def pause(program, script):
    with pytest.raises(sg.ApprovalNeeded) as raised:
        ask(program, ScriptedModel(script))
    return raised.value


def resume(program, state, script, **options):
    with dspy.context(lm=ScriptedModel(script)):
        return sg.resume(program, state, **options)


@pytest.mark.parametrize(
    "user",
    [
        lambda name, token: {"id": name, "token": token},
        lambda name, token: Record(name, token),
        lambda name, token: Model(id=name, token=token),
        lambda name, _: len(name) / 2,
        lambda name, _: [name, sqlite3.connect(":memory:")],
        lambda name, _: {name, "staff"},
        lambda name, _: Name[name],
        lambda name, _: Plain(name),
    ],
)
def test_another_customer_is_refused_and_a_renewed_secret_is_not(user):
    case = CASES["react"]
    agent = case.program(shop := Shop())
    with sg.provide(user=user("alice", pydantic.SecretStr("first"))):
        state = pause(agent, case.before).state
    bob = user("bob", pydantic.SecretStr("first"))
    with sg.provide(user=bob), pytest.raises(sg.InputError, match="user"):
        resume(agent, state, case.after, approve=True)
    assert len(shop.log) == 1
    with sg.provide(user=user("alice", pydantic.SecretStr("second"))):
        resume(agent, state, case.after, approve=True)
    assert len(shop.log) == 2
    assert "alice" not in state


def test_an_approved_call_may_change_a_provided_value():
    def note(n: int, log: sg.Provided[list]):
        log.append(n)

    agent = sg.ReAct(TASK, tools=[sg.Tool(note, side_effects=True, approval=True)])
    with sg.provide(log=(log := [])):
        state = pause(agent, [act(call("note", n=1), call("note", n=2))]).state
        resume(agent, state, [finish("x")], approve=True)
    assert log == [1, 2]


@pytest.mark.parametrize("name", ["react", "rewoo"])
@pytest.mark.parametrize("failure", [UNAVAILABLE, "no reply", "budget"])
def test_an_error_after_the_call_has_a_state_that_does_not_repeat_it(name, failure):
    case = CASES[name]
    agent = case.program(shop := Shop())
    with sg.provide(user="alice"):
        state = pause(agent, case.before).state
        for _ in range(2):
            agent.budget = sg.Budget(calls=len(case.before)) if failure == "budget" else None
            try:
                resume(agent, state, lambda _: failure, approve=True)
            except sg.StratagemError as error:
                state = error.state
            else:
                pytest.fail("The run did not fail.")
        agent.budget = None
        assert resume(agent, state, case.after).answer == "paid"
    assert shop.log == [("price", "A1"), ("refund", 30, "alice")]


def test_a_hooks_crash_has_a_resumable_state_and_the_call_keeps_its_id():
    ids, verdicts = [], iter([None, 1])

    def refund():
        ids.append(sg.call_id())

    tools = [sg.Tool(refund, approval=True)]
    agent = sg.Reflexion(TASK, tools=tools, evaluator=lambda *_: next(verdicts) + 0)
    paused = pause(agent, [act(call("refund"))])
    with pytest.raises(sg.InputError, match="TypeError") as raised:
        resume(agent, paused.state, [finish("x")], approve=True)
    assert resume(agent, raised.value.state, []).answer == "x"
    assert ids == [paused.calls[0].id]


def test_a_function_that_calls_a_pausing_agent_runs_once(caplog):
    mails, case = [], CASES["react"]
    inner = case.program(shop := Shop())

    def clerk() -> str:
        mails.append("sent")
        return inner(question="Refund.").answer

    script = [act(call("clerk")), *case.before, finish("no"), finish("no")]
    with sg.provide(user="alice"):
        ask(sg.ReAct(TASK, tools=[clerk]), ScriptedModel(script))
    assert (mails, shop.log) == (["sent"], [("price", "A1")])
    assert "clerk" in caplog.text


def passing_on(value, kind):
    got = []

    def use(record: kind):
        got.append(record)

    tools = [sg.Tool(lambda: value, name="get"), sg.Tool(use, approval=True)]
    return sg.ReWOO(TASK, tools=tools), [plan(step(1, "get"), step(2, "use", record=ref(1)))], got


@pytest.mark.parametrize(
    ("value", "kind"),
    [(Record("a"), Record), ({1: "a"}, dict[int, str]), (["\ud800\0", {"$json": "1"}], Any)],
)
def test_a_step_gets_the_same_arguments_after_a_pause(value, kind):
    agent, script, got = passing_on(value, kind)
    state = pause(agent, script).state.encode()
    assert b"\\u0000" not in state.replace(b"\\\\", b"")
    resume(agent, state, [{"answer": "x"}], approve=True)
    assert got == [value]


@pytest.mark.parametrize(
    ("value", "kind"), [(Model(id="a", token="t"), Model), (Record("a"), Any), (Plain("a"), Any)]
)
def test_a_run_refuses_to_pause_if_arguments_would_change(value, kind):
    agent, script, got = passing_on(value, kind)
    with pytest.raises(sg.InputError, match="can't pause"):
        ask(agent, ScriptedModel(script))
    assert not got


def test_the_state_is_strict_json():
    agent, script, got = passing_on({"x": math.nan}, Any)
    state = pause(agent, script).state
    json.loads(state, parse_constant=pytest.fail)
    resume(agent, state, [{"answer": "x"}], approve=True)
    assert math.isnan(got[0]["x"])


def test_a_huge_result_is_left_out_or_refused():
    agent, script, _ = passing_on("x" * 17_000_000, str)
    with pytest.raises(sg.InputError, match="16,000,000"):
        ask(agent, ScriptedModel(script))
    agent = sg.ReAct(TASK, tools=list(agent.tools))
    state = pause(agent, [act(call("get")), act(call("use", record="a"))]).state
    assert len(state) < 20_000
    assert results(resume(agent, state, [finish("x")], approve=True))[0].startswith("xxx")
