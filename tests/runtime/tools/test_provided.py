import asyncio

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish, results
from support.tasks import ask

TASK = "question -> answer"


def orders(status: str, user_id: sg.Provided[str], shop: sg.Provided[str] | None = None) -> str:
    """Lists orders."""
    return f"{status} of {user_id[-1]} in {shop}"


def look_then_answer(request):
    return finish(request.last) if "Result" in request.last else act(call("orders", status="open"))


@pytest.mark.parametrize("tool", [orders, dspy.Tool(orders)])
def test_it_is_in_no_prompt_or_file_and_a_model_cannot_set_it(tool, tmp_path):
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


def test_concurrent_runs_have_their_own():
    agent = sg.ReAct(TASK, tools=[sg.Tool(orders, side_effects=True)])

    async def one(number):
        with sg.provide(user_id=str(number)), sg.provide(shop="s"):
            return (await agent.acall(question="Mine?")).answer

    async def together():
        return await asyncio.gather(*map(one, range(9)))

    with dspy.context(lm=ScriptedModel(look_then_answer)):
        assert asyncio.run(together()) == [f"Result: open of {n} in s" for n in range(9)]


def test_a_missing_one_is_an_error_before_any_request_also_in_a_search():
    agent, lm = sg.SelfConsistency(sg.ReAct(TASK, tools=[orders])), ScriptedModel([])
    examples = [
        dspy.Example(question=f"{n}?", answer="x").with_inputs("question") for n in range(12)
    ]
    with pytest.raises(sg.InputError, match="orders needs 'user_id'"):
        ask(agent, lm)
    with dspy.context(lm=lm), pytest.raises(sg.InputError, match="orders needs 'user_id'"):
        sg.DemoSearch(sg.metrics.exact_match).compile(agent, trainset=examples)
    assert not lm.calls
