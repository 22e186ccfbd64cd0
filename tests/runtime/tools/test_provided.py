import asyncio
import contextlib
import contextvars

import dspy
import pydantic
import pytest
from typing_extensions import TypeAliasType

import stratagem as sg
from stratagem.testing import ScriptedModel
from support import agents
from support.agents import act, call, finish, results
from support.tasks import ask

TASK = "question -> answer"


def orders(status: str, user_id: sg.Provided[str], shop: sg.Provided[str] | None = None) -> str:
    """Lists orders."""
    return f"{status} of {user_id[-1]} in {shop}"


def look_then_answer(request):
    return finish(request.last) if "Result" in request.last else act(call("orders", status="open"))


@pytest.mark.parametrize("tool", [orders, dspy.Tool(orders)])
def test_a_provided_value_is_in_no_prompt_or_file_and_a_model_cannot_set_it(tool, tmp_path):
    sg.save(sg.ReAct(TASK, tools=[tool]), file := tmp_path / "agent.json")
    forged = act(call("orders", status="open", user_id="user 2"), call("orders", status="open"))
    with sg.provide(user_id="user 1"):
        out = ask(sg.load(file, tools=[tool]), lm := ScriptedModel([forged, finish("x")]))
    refused, found = results(out)
    assert refused.startswith("Error: Bad arguments for orders: user_id")
    assert found == "open of 1 in None"
    for text in (
        lm.calls[0].text,
        str(lm.calls[0].request.config.response_format),
        file.read_text(),
    ):
        assert "user_id" not in text
        assert "shop" not in text


def test_concurrent_runs_have_their_own_provided_values():
    agent = sg.ReAct(TASK, tools=[sg.Tool(orders, side_effects=True)])

    async def one(number):
        with sg.provide(user_id=str(number)), sg.provide(shop="s"):
            return (await agent.acall(question="Mine?")).answer

    async def together():
        return await asyncio.gather(*map(one, range(9)))

    with dspy.context(lm=ScriptedModel(look_then_answer)):
        assert asyncio.run(together()) == [f"Result: open of {n} in s" for n in range(9)]


def test_a_missing_provided_value_fails_before_any_request():
    agent, lm = sg.SelfConsistency(sg.ReAct(TASK, tools=[orders])), ScriptedModel([])
    examples = [
        dspy.Example(question=f"{n}?", answer="x").with_inputs("question") for n in range(12)
    ]
    with pytest.raises(sg.InputError, match="orders needs 'user_id'"):
        ask(agent, lm)
    with dspy.context(lm=lm), pytest.raises(sg.InputError, match="orders needs 'user_id'"):
        sg.DemoSearch(sg.metrics.exact_match).compile(agent, trainset=examples)
    assert not lm.calls


def calling(tool, *calls, **options):
    """An agent, and a model that makes these calls one after another."""
    turns = [agents.act(agents.call(tool.__name__, **args)) for args in calls]
    agent = sg.ReAct("question -> answer: int", tools=[sg.Tool(tool, **options)])
    return agent, ScriptedModel([*turns, agents.finish(1)])


def test_the_mark_is_seen_behind_an_alias_and_refused_inside_a_record():
    user = TypeAliasType("user", sg.Provided[str])

    class Query(pydantic.BaseModel):
        user_id: sg.Provided[str]

    def aliased(user_id: user): ...

    def nested(query: Query): ...

    assert sg.Tool(aliased).parameters["properties"] == {}
    with pytest.raises(sg.InputError, match="not a field of a record"):
        sg.Tool(nested)


def test_a_write_is_deduplicated_even_if_it_mutates_its_arguments():
    def mail(to: list[str], sent: sg.Provided[list], lines: sg.Provided[object], copies: int = 1):
        to.append("audit")
        sent.append(next(lines))

    agent, lm = calling(mail, {"to": ["a"]}, {"to": ["a"], "copies": 1}, side_effects=True)
    with sg.provide(sent=(sent := []), lines=iter("xy")):
        ask(agent, lm)
    assert sent == ["x"]


def test_no_number_bypasses_an_approval_rule():
    def refund(amount: float):
        raise AssertionError

    agent, lm = calling(refund, {"amount": "NaN"}, approval=lambda amount: amount > 20)
    assert "finite" in ask(agent, lm).run.steps[1].error


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_approval_holds_for_the_customer_that_it_was_asked_for(is_wrapped):
    def refund(customer: sg.Provided[str] = "nobody"):
        refunded.append(customer)

    def helper():
        return inner(question="Refund.").answer

    refunded, (inner, lm) = [], calling(refund, {}, approval=True)
    inner.set_lm(lm)
    agent, lm = calling(helper, {}, repeatable=True) if is_wrapped else (inner, lm)
    with sg.provide(customer="a"), pytest.raises(sg.ApprovalNeeded) as paused:
        ask(agent, lm)
    with dspy.context(lm=lm), contextlib.suppress(sg.InputError):
        sg.resume(agent, paused.value.state, approve=True)
    assert refunded == []


def test_inputs_are_as_they_were_after_a_pause():
    def refund(): ...

    _, lm = calling(refund, {})
    agent = sg.ReAct("prices: list[float] -> answer: int", tools=[sg.Tool(refund, approval=True)])
    with pytest.raises(sg.ApprovalNeeded) as paused:
        ask(agent, lm, prices=[19.99, 5])
    with dspy.context(lm=lm):
        assert sg.resume(agent, paused.value.state, approve=True).answer == 1


TOKEN = "sk-live/4f9a+77c1"


@pytest.mark.parametrize(
    "values",
    [{"key": pydantic.SecretStr(TOKEN)}, {"key": {"id": "u1", "access_token": f"Bearer {TOKEN}"}}],
)
@pytest.mark.parametrize("kind", [sg.ReAct, sg.ReWOO, sg.CodeAct])
def test_a_secret_is_blanked_in_prompts_the_record_and_the_state(kind, values):
    def look(fails: bool, key: sg.Provided[object], user: sg.Provided[str]):
        if fails:
            raise ValueError(f"401 for {TOKEN}")
        return {"owner": user, "note": "x" * 3950 + TOKEN}

    calls = [("look", {"fails": True}), ("look", {"fails": False}), ("pay", {})]
    script = {
        sg.ReAct: [act(call(name, **args)) for name, args in calls],
        sg.ReWOO: [agents.plan(*(agents.step(n, t, **a) for n, (t, a) in enumerate(calls, 1)))],
        sg.CodeAct: [
            f"```python\nprint(str({code})[-99:])\n```"
            for code in ("look(True)", "look(False)", "pay()")
        ],
    }[kind]
    agent = kind(TASK, tools=[look, sg.Tool(lambda: 1, name="pay", approval=True)])
    with sg.provide(user="u1", **values), pytest.raises(sg.ApprovalNeeded) as paused:
        ask(agent, lm := ScriptedModel(script))
    seen = f"{[each.text for each in lm.calls]} {paused.value.run} {paused.value.state}"
    assert "sk-live" not in seen
    assert '"owner": "u1"' in results(paused.value)[-2 if kind is sg.CodeAct else 1]


def test_a_plain_token_is_blanked_in_an_error_and_an_id_stays_in_a_result():
    def look(fails: bool, session: sg.Provided[str]):
        if fails:
            raise ValueError(f"401 for {session}")
        return session

    agent, lm = calling(look, {"fails": True}, {"fails": False})
    with sg.provide(session="customer-1234"):
        error, result = results(ask(agent, lm))
    assert ("1234" in error, result) == (False, "customer-1234")


def chatting(user):
    agent = sg.ReAct(TASK, tools=[orders])
    agent.set_lm(ScriptedModel(look_then_answer))
    with sg.provide(user_id=user):
        yield "started"
        yield agent(question="Mine?").answer


def test_a_generator_keeps_its_values_when_each_step_has_a_new_context():
    """That is how a web server drives a synchronous generator."""
    first, second = chatting("a"), chatting("b")
    said = [contextvars.copy_context().run(next, each, None) for each in (first, second) * 3]
    assert said[2:] == ["Result: open of a in None", "Result: open of b in None", None, None]


def test_generators_in_one_context_never_get_another_users_values():
    first = chatting("a")
    next(first)
    with pytest.raises(sg.InputError, match="generators"):
        next(chatting("b"))
    with sg.provide(user_id="c"):
        assert list(first) == ["Result: open of a in None"]
    with pytest.raises(sg.InputError, match="user_id"):
        ask(sg.ReAct(TASK, tools=[orders]), ScriptedModel([]))


def test_a_context_manager_may_wrap_the_block():
    @contextlib.contextmanager
    def signed_in(user):
        with sg.provide(user_id=user):
            yield

    with signed_in("a"), signed_in("b"):
        out = ask(sg.ReAct(TASK, tools=[orders]), ScriptedModel(look_then_answer))
    assert out.answer == "Result: open of b in None"
