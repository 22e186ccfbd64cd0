import asyncio
import threading

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish, plan, results, step
from support.tasks import ask

TASK = "question -> answer"


def payer(paid, **options):
    def pay(amount: float, note: str = ""):
        paid.append(amount)
        return "paid"

    return sg.Tool(pay, side_effects=True, **options)


@pytest.mark.parametrize(("repeatable", "times"), [(False, 1), (True, 3)])
def test_a_write_is_made_once_however_it_is_spelled(repeatable, times):
    spellings = [{"amount": 5}, {"amount": "5.0"}, {"note": None, "amount": 5.0}]
    script = [*(act(call("pay", **args)) for args in spellings), finish("x")]
    ask(sg.ReAct(TASK, tools=[payer(paid := [], repeatable=repeatable)]), ScriptedModel(script))
    assert paid == [5] * times


def test_nested_runs_share_the_log_and_a_new_run_starts_afresh():
    attempt = [act(call("pay", amount=5)), {"thought": "", "action": {"result": "ok"}}]
    script = [{"plan": ["Pay."]}, *attempt, {"decision": ["Pay again."]}, *attempt]
    program = sg.PlanAndExecute(TASK, tools=[payer(paid := [])])
    for _ in range(2):
        ask(program, lm := ScriptedModel([*script, {"decision": {"answer": "x"}}]))
        assert lm.calls[5].last == "Result: Not run again. It gave: paid"
    assert paid == [5, 5]


def test_no_write_overtakes_one_that_timed_out():
    stuck = threading.Event()
    slow = sg.Tool(lambda: stuck.wait(), name="slow", side_effects=True, timeout=0.02)
    script = [plan(step(1, "slow"), step(2, "pay", amount=5)), {"answer": "x"}]
    out = ask(sg.ReWOO(TASK, tools=[slow, payer(paid := [])]), ScriptedModel(script))
    stuck.set()
    assert not paid
    assert "may still be at work" in results(out)[1]


@pytest.mark.parametrize(
    ("pattern", "first"), [(sg.ReAct, act(call("send"))), (sg.ReWOO, plan(step(1, "send")))]
)
def test_a_write_under_way_at_the_deadline_is_not_said_to_be_undone(pattern, first):
    async def send():
        await asyncio.Event().wait()

    tools, lm = [sg.Tool(send, side_effects=True)], ScriptedModel([first, {"answer": "x"}])
    ask(pattern(TASK, tools=tools, budget=sg.Budget(seconds=1.5)), lm)
    assert "may still take effect" in lm.calls[1].last


@pytest.mark.parametrize("job", ["evaluate", "compile"])
def test_an_agent_that_forward_builds_has_no_side_effects_unless_allowed(job):
    paid, metric = [], sg.metrics.exact_match
    rows = [dspy.Example(question=f"{n}?", answer="x").with_inputs("question") for n in range(12)]

    class Program(dspy.Module):
        def __init__(self):
            self.predict = dspy.Predict(TASK)

        def forward(self, question):
            return sg.ReAct(TASK, tools=[payer(paid)])(question=question)

    lm = ScriptedModel(lambda c: finish("x") if "paid" in c.last else act(call("pay", amount=5)))
    with dspy.context(lm=lm):
        with pytest.raises(sg.InputError, match="allow_side_effects"):
            if job == "evaluate":
                sg.evaluate(Program(), rows, metric=metric)
            else:
                sg.DemoSearch(metric).compile(Program(), trainset=rows)
        assert not paid
        sg.evaluate(Program(), rows[:2], metric=metric, allow_side_effects=True)
    assert paid == [5, 5]
