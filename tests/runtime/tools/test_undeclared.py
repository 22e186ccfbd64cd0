"""The library makes no speculative or repeated call to an undeclared tool."""

import itertools

import dspy
import pytest

import stratagem as sg
from stratagem.testing import Reply, ScriptedModel
from support.agents import act, call, finish, plan, step
from support.tasks import ask

TASK = "question -> answer"


@pytest.fixture
def cancel():
    def cancel(order: int) -> str:
        cancel.made.append(order)
        return "cancelled"

    cancel.made = []
    return cancel


def cancelling(orders):
    def reply(asked):
        if "action" not in asked.outputs:
            return asked.valid_reply()
        return finish("done") if "Result" in asked.last else act(call("cancel", order=next(orders)))

    return ScriptedModel(reply)


def test_a_plan_that_is_sent_back_has_called_nothing(cancel):
    faulty = plan(step(1, "cancel", order=1), step(2, "missing"))
    script = [Reply(faulty, seconds=0.05), plan(step(1, "cancel", order=2)), {"answer": "x"}]
    ask(sg.LLMCompiler(TASK, tools=[cancel], max_replans=0), ScriptedModel(script))
    assert cancel.made == [2]


def test_samples_share_the_first_ones_calls(cancel):
    agent = sg.SelfConsistency(sg.ReAct(TASK, tools=[cancel]))
    out = ask(agent, cancelling(itertools.repeat(1)))
    assert (cancel.made, out.agreement) == ([1], 1)


def test_a_sample_that_asks_for_another_call_abstains(cancel):
    out = ask(sg.SelfConsistency(sg.ReAct(TASK, tools=[cancel])), cancelling(itertools.count()))
    assert cancel.made == [0]
    assert out.agreement < 0.5


@pytest.mark.parametrize(("declare", "made"), [(sg.Tool, [1]), (sg.read_only, [1, 1, 1])])
def test_a_retry_repeats_only_read_only_calls(cancel, declare, made):
    agent = sg.Reflexion(TASK, tools=[declare(cancel)], evaluator=lambda *_: False, reflect=False)
    ask(agent, cancelling(itertools.repeat(1)))
    assert cancel.made == made


def test_a_model_may_itself_ask_twice(cancel):
    script = [act(call("cancel", order=1))] * 2 + [finish("x")]
    ask(sg.ReAct(TASK, tools=[cancel]), ScriptedModel(script))
    assert cancel.made == [1, 1]


def test_a_tree_search_abandons_no_undeclared_call(cancel):
    ask(sg.LATS(TASK, tools=[cancel], evaluator=lambda *_: False), cancelling(itertools.count()))
    assert len(cancel.made) == 1


def test_undeclared_foreign_tools_are_refused(cancel):
    with pytest.raises(sg.InputError, match="cancel"):
        sg.SelfConsistency(dspy.ReAct(TASK, tools=[cancel]))
    with pytest.raises(sg.InputError, match="cancel"):
        sg.Reflexion(dspy.ReAct(TASK, tools=[cancel]), evaluator=lambda *_: True)
    assert sg.SelfConsistency(dspy.ReAct(TASK, tools=[sg.read_only(cancel)])).samples
