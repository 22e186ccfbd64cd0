import asyncio
import json
import pickle
from datetime import date

import dspy
import pydantic
import pytest

import stratagem as sg
from stratagem.testing import Reply, ScriptedModel
from support.agents import act, call, finish, plan, ref, results, step
from support.server import failure
from support.tasks import ask

TASK = "question -> answer"


class Shop:
    def __init__(self, approval=True):
        self.made = []
        self.tools = [self.price, sg.Tool(self.refund, side_effects=True, approval=approval)]

    def price(self, order: int) -> int:
        self.made.append(f"price {order}")
        return order * 10

    def refund(self, amount: int = 5) -> str:
        self.made.append(f"refund {amount}")
        return "Refunded."


def paused(program, lm, **inputs):
    with pytest.raises(sg.ApprovalNeeded) as raised:
        ask(program, lm, **inputs)
    return raised.value


def resumed(program, state, script, approve=True):
    with dspy.context(lm=ScriptedModel(script)):
        return sg.resume(program, state, approve=approve)


def refunding(*amounts):
    return act(*(call("refund", amount=amount) for amount in amounts))


SCRIPTS = {
    sg.ReAct: ([act(call("price", order=7)), refunding(70)], [finish("Done.")]),
    sg.ReWOO: (
        [plan(step(1, "price", order=7), step(2, "refund", amount=ref(1)))],
        [{"answer": "Done."}],
    ),
    sg.LLMCompiler: (
        [plan(step(1, "price", order=7), step(2, "refund", amount=ref(1)))],
        [{"decision": {"answer": "Done."}}],
    ),
    sg.CodeAct: (
        [
            "```python\nimport random, time\nprint(random.random(),time.time(),p := price(7))\n```",
            "```python\nprint(refund(p))\n```",
        ],
        ["```python\nfinal_answer('Done.')\n```"],
    ),
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_loaded_program_resumes_where_the_run_paused(kind, tmp_path):
    (before, after), shop, later = SCRIPTS[kind], Shop(), Shop(approval=False)
    sg.save(agent := kind(TASK, tools=shop.tools), tmp_path / "agent.json")
    pause = pickle.loads(pickle.dumps(paused(agent, ScriptedModel(before))))
    assert [(each.tool, each.args) for each in pause.calls] == [("refund", {"amount": 70})]
    assert (shop.made, pause.run.stop_reason) == (["price 7"], "approval_needed")
    loaded = sg.load(tmp_path / "agent.json", tools=later.tools)
    assert loaded.tools["refund"].approval is True
    out = resumed(loaded, json.dumps(json.loads(pause.state), sort_keys=True), after)
    assert (out.answer, later.made) == ("Done.", ["refund 70"])
    assert out.run.usage.calls == len(before) + 1
    assert {"70", "Refunded."} <= set(results(out))


@pytest.mark.parametrize("kind", [sg.ReAct, sg.ReWOO, sg.LLMCompiler])
def test_several_calls_are_decided_at_once_and_a_reason_reaches_the_model(kind):
    agent = kind(TASK, tools=(shop := Shop()).tools)
    steps = plan(*(step(n, "refund", amount=n) for n in (1, 2, 3)))
    pause = paused(agent, ScriptedModel([refunding(1, 2, 3) if kind is sg.ReAct else steps]))
    decisions = dict(zip((c.id for c in pause.calls), ["太多了", True, False], strict=True))
    with dspy.context(lm=(lm := ScriptedModel())):
        asyncio.run(sg.aresume(agent, pause.state, approve=decisions))
    assert shop.made == ["refund 2"]
    assert "a person refused it. 太多了" in lm.calls[0].last


def test_a_run_may_pause_again_and_an_old_decision_does_not_fit():
    agent = sg.ReAct(TASK, tools=(shop := Shop()).tools)
    first = paused(agent, ScriptedModel([refunding(1)]))
    with pytest.raises(sg.ApprovalNeeded) as second:
        resumed(agent, first.state, [refunding(1, 2)])
    with pytest.raises(sg.InputError, match="must decide the calls"):
        resumed(agent, second.value.state, [], {first.calls[0].id: True})
    resumed(agent, second.value.state, [finish("x")])
    assert shop.made == ["refund 1", "refund 2"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_sub_agent_pauses_its_caller(wrapped):
    helper = sg.ReAct(TASK, tools=(shop := Shop()).tools)

    def clerk(question: str) -> str:
        return helper(question=question).answer

    agent = sg.ReAct(
        TASK, tools=[sg.Tool(clerk, repeatable=True) if wrapped else sg.Tool(helper, name="clerk")]
    )
    pause = paused(agent, ScriptedModel([act(call("clerk", question="?")), *SCRIPTS[sg.ReAct][0]]))
    out = resumed(agent, pause.state, [finish("Inner."), finish("Outer.")])
    assert (shop.made, results(out), out.run.usage.calls) == (
        ["price 7", "refund 70"],
        ["Inner."],
        5,
    )


def test_what_was_spent_still_counts(server):
    agent = sg.ReAct(TASK, tools=Shop().tools, budget=sg.Budget(calls=3))
    server.reply = [failure(500, "Oops."), refunding(1)]
    pause = paused(agent, sg.connect("m", base_url=server.url, api_key="sk-secret"))
    assert "sk-secret" not in pause.state
    assert server.url not in pause.state
    out = resumed(agent, pause.state, [{"answer": "x"}])
    assert (out.run.stop_reason, out.run.usage.calls) == ("call_limit", 3)
    slow = paused(agent, ScriptedModel([Reply(refunding(1), seconds=0.2)]))
    assert resumed(agent, slow.state, [finish("x")]).run.seconds >= 0.2


@pytest.mark.parametrize("rule", [lambda amount: amount > 4, lambda args: args["amount"] > 4])
def test_an_approval_function_decides_and_sees_defaults(rule):
    agent = sg.ReAct(TASK, tools=(shop := Shop(rule)).tools)
    pause = paused(agent, ScriptedModel([refunding(4), act(call("refund"))]))
    assert (shop.made, pause.calls[0].args) == (["refund 4"], {})


def test_an_invalid_or_failing_approval_function_blocks_the_call():
    with pytest.raises(sg.InputError, match="any of these by name: amount"):
        Shop(lambda price: True)
    agent = sg.ReAct(TASK, tools=(shop := Shop(lambda: 1 / 0)).tools)
    assert "ZeroDivision" in results(ask(agent, ScriptedModel([refunding(1), finish("x")])))[0]
    assert not shop.made


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda state: state[:-9], "not JSON"),
        (lambda state: "[]", "not that of a paused run"),
        (lambda state: state.replace("70", "700"), "checksum"),
        (lambda state: state.replace('"format": 2', '"format": 3'), "Upgrade"),
    ],
)
def test_damaged_state_is_refused(change, said):
    agent = sg.ReAct(TASK, tools=Shop().tools)
    with pytest.raises(sg.InputError, match=said):
        resumed(agent, change(paused(agent, ScriptedModel([refunding(70)])).state), [])


def test_another_program_or_customer_or_a_vague_decision_is_refused():
    def refund(user: sg.Provided[str]) -> str:
        return "Refunded."

    agent = sg.ReAct(TASK, tools=(tools := [sg.Tool(refund, approval=True)]))
    with sg.provide(user="the first user"):
        state = paused(agent, ScriptedModel([act(call("refund"))])).state
        with pytest.raises(sg.InputError, match="another program"):
            resumed(sg.ReAct("question -> answer: int", tools=tools), state, [])
        with pytest.raises(sg.InputError, match="A decision is"):
            resumed(agent, state, [], approve=1)
    assert "the first user" not in state
    with sg.provide(user="another"), pytest.raises(sg.InputError, match="another value for 'user'"):
        resumed(agent, state, [])


def test_a_run_whose_prompts_have_changed_is_not_restarted():
    memory = []
    agent = sg.Reflexion(TASK, tools=Shop().tools, evaluator=lambda *_: True, memory=memory)
    state = paused(agent, ScriptedModel([refunding(1)])).state
    memory.append("A new lesson.")
    with pytest.raises(sg.InputError, match="can't be resumed"):
        resumed(agent, state, [])


def test_evaluators_and_resets_are_not_called_again():
    called = []

    def evaluator(_inputs, out):
        called.append("evaluator")
        return out.answer == "Right."

    options = {"evaluator": evaluator, "reset": lambda: called.append("reset") or object()}
    agent = sg.Reflexion(TASK, tools=Shop().tools, reflect=False, **options)
    pause = paused(agent, ScriptedModel([finish("Wrong."), refunding(1)]))
    assert resumed(agent, pause.state, [finish("Right.")]).answer == "Right."
    assert called == ["evaluator", "reset", "evaluator"]


class Ticket(pydantic.BaseModel):
    opened: date


class Complaint(dspy.Signature):
    ticket: Ticket = dspy.InputField()
    history: dspy.History = dspy.InputField()
    answer: str = dspy.OutputField()


def test_resuming_restores_input_types_and_the_conversation():
    agent, ticket = sg.ReAct(Complaint, tools=Shop().tools), Ticket(opened=date(2020, 1, 2))
    history = dspy.History(messages=[{"role": "assistant", "content": "Hello."}])
    pause = paused(agent, ScriptedModel([refunding(1)]), ticket=ticket, history=history)
    run = resumed(agent, pause.state, [finish("x")]).run
    assert run.inputs == {"ticket": ticket, "history": history}
    assert run.history.messages[1]["_tool_results"][0]["result"] == "Refunded."


def test_a_search_never_makes_a_call_that_needs_approval(caplog):
    shop = Shop()
    agent = sg.ReAct(TASK, tools=[sg.Tool(shop.refund, approval=True)])
    rows = [
        dspy.Example(question=f"{n}?", answer="Refunded.").with_inputs("question")
        for n in range(12)
    ]
    lm = ScriptedModel(lambda asked: finish("x") if "Not run" in asked.last else refunding(1))
    with dspy.context(lm=lm):
        sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=60)).compile(
            agent, trainset=rows
        )
    assert not shop.made
    assert "Calls to refund that need approval are refused" in caplog.text
