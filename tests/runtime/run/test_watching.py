import asyncio
import threading

import dspy
import pytest

import stratagem as sg
from stratagem.testing import Reply, ScriptedModel
from support.agents import act, add, call, finish

TASK = "question -> answer"


def watch(program, script):
    with dspy.context(lm=ScriptedModel(script)):
        return sg.watch(program, question="?")


def take(steps, asynchronous, each=lambda step: None):
    async def collect():
        return [each(step) or step async for step in steps]

    return asyncio.run(collect()) if asynchronous else [each(step) or step for step in steps]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_steps_come_during_the_run(asynchronous):
    seen = threading.Event()
    tool = sg.Tool(lambda: seen.wait(30), name="wait")
    steps = watch(sg.ReAct(TASK, tools=[tool]), [act(call("wait")), finish("x")])
    taken = take(steps, asynchronous, lambda step: seen.set())
    assert (taken[1].result, steps.result.answer) == ("true", "x")
    assert taken == list(steps.result.run.steps)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_error_reaches_the_watcher(asynchronous):
    with pytest.raises(sg.ModelError):
        take(watch(sg.ZeroShot(TASK), [dspy.LMAuthError("no")]), asynchronous)


def test_nested_steps_say_where_they_are():
    script = [
        {"plan": ["Add."]},
        act(call("add", a=1, b=2)),
        {"thought": "", "action": {"result": "3"}},
    ]
    steps = watch(sg.PlanAndExecute(TASK, tools=[add]), [*script, {"decision": {"answer": "3"}}])
    assert ["/".join([*step.within, step.role]) for step in steps] == [
        "planner",
        "executor/act",
        "executor/add",
        "executor/act",
        "executor",
        "replanner",
    ]


def test_leaving_the_loop_cancels_the_run():
    steps = watch(
        sg.ReAct(TASK, tools=[add]), [act(call("add", a=1, b=2)), Reply({}, seconds=3600)]
    )
    for _ in steps:
        break
    with pytest.raises(sg.InputError, match="no result"):
        _ = steps.result
    with pytest.raises(sg.InputError, match="has been watched"):
        list(steps)
