import asyncio
import functools

import cloudpickle
import dspy
import pytest

import stratagem as sg
from stratagem.runtime.tools.tool import tools_within

TASK = "question -> answer"


def status(order: str, verbose: bool = False) -> str:
    """Gives the status."""
    return f"{order} sent"


async def later(order: str) -> str:
    """Gives the status."""
    return f"{order} sent"


class Shop:
    """Gives the status."""

    def __call__(self, order: str) -> str:
        return f"{order} sent"

    def plain(self, order: str) -> str:
        """Gives the status."""
        return f"{order} sent"

    @sg.read_only
    def declared(self, order: str) -> str:
        return f"{order} sent"


class Holder(dspy.Module):
    def __init__(self, held=None):
        super().__init__()
        self.signature, self.held = dspy.Signature(TASK), held

    def forward(self, question):
        return dspy.Prediction(answer="x")


KINDS = [status, later, functools.partial(status, verbose=True), Shop(), Shop().plain]
CANCEL = sg.Tool(status, name="cancel", side_effects=True)


@pytest.mark.parametrize("given", [*KINDS, dspy.Tool(status)])
def test_any_callable_can_be_declared_and_stays_what_it_was(given):
    declared = cloudpickle.loads(cloudpickle.dumps(sg.read_only(given)))
    plain, tool = sg.Tool(given), sg.Tool(declared)
    assert (tool.read_only, tool.side_effects) == (True, False)
    assert (plain.read_only, plain.side_effects) == (False, False)
    assert (tool.name, tool.description) == (plain.name, plain.description)
    assert tool.parameters == plain.parameters
    result = declared(order="A1")
    assert (asyncio.run(result) if given is later else result) == "A1 sent"


def test_methods_partials_and_bundled_tools_keep_the_declaration():
    shop, search = Shop(), sg.document_search(["A text."])
    declared = [shop.declared, functools.partial(shop.declared), dspy.Tool(shop.declared)]
    bundled = [sg.calculator, sg.python, search, sg.data.atlas().look_up]
    assert all(sg.Tool(each).read_only for each in declared + bundled)


def test_declared_side_effects_override_read_only():
    tool = sg.Tool(sg.read_only(status), side_effects=True)
    assert (tool.read_only, tool.side_effects) == (False, True)
    assert not sg.Tool(sg.read_only(sg.ReAct(TASK, tools=[CANCEL]))).read_only


def test_a_module_is_read_only_if_all_within_it_is():
    assert sg.Tool(dspy.Predict(TASK)).read_only
    assert sg.Tool(sg.ReWOO(TASK, tools=[sg.calculator])).read_only
    assert sg.Tool(dspy.ReAct(TASK, tools=[sg.calculator])).read_only
    assert not sg.Tool(sg.ReAct(TASK, tools=[sg.calculator, status])).read_only
    assert not sg.Tool(dspy.ReAct(TASK, tools=[status])).read_only
    assert not sg.Tool(Holder()).read_only
    assert sg.Tool(sg.read_only(Holder()).deepcopy()).read_only


def test_tools_are_found_wherever_a_module_holds_them():
    agent = sg.ReAct(TASK, tools=[CANCEL])
    wrapped = dspy.Tool(agent.forward, name="ask")
    for held in (CANCEL, [CANCEL], {"a": (CANCEL,)}, sg.Toolbox([CANCEL]), wrapped):
        assert tools_within(Holder(held)) == [CANCEL]
    assert tools_within(dspy.ReAct(TASK, tools=[wrapped])) == [CANCEL]
    assert [tool.name for tool in tools_within(dspy.ReAct(TASK, tools=[status]))] == ["status"]
