"""The contract for patterns, over each wire format on a loopback server.

The clauses about requests and replies run for native tool calls and for a streamed plan.
WHOLE_CONTRACT=1 runs every clause for every pattern, which takes some minutes.
"""

import os

import dspy
import pytest

import stratagem as sg
from modules import test_contract as suites
from support.wire_formats import FORMATS, WireServer


@pytest.fixture(params=FORMATS, autouse=True)
def wire(request, monkeypatch):
    with WireServer(request.param) as server:
        for module in ("contract", "customers", "subject"):
            monkeypatch.setattr(f"stratagem.testing.{module}.ScriptedModel", server.model)
        yield server


CLAUSES = (
    "test_answers_and_records_the_run",
    "test_takes_any_types_and_keeps_chinese",
    "test_never_passes_a_call_limit",
    "test_invents_no_answer",
)


class TestNativeReAct(suites.TestReAct):
    def make(self, signature, **options):
        return super().make(signature, native_tools=True, **options)


class TestStreamedPlan(suites.TestLLMCompiler):
    pass


if os.getenv("WHOLE_CONTRACT"):
    globals().update({name: each for name, each in vars(suites).items() if name[:4] == "Test"})
else:
    for suite in (TestNativeReAct, TestStreamedPlan):
        for name in dir(suite):
            if name.startswith("test_") and name not in CLAUSES:
                setattr(suite, name, None)


def test_a_stock_model_has_a_cost_and_claude_caches_the_demos(wire):
    program = sg.FewShot("question -> answer", demos=[dspy.Example(question="A?", answer="a")])
    with dspy.context(lm=wire.model()):
        costs = [program(question=question).run.usage.cost for question in ("B?", "C?")]
    assert all(costs) == (wire.name not in ("connect", "chat"))
    marked = ["cache_control" in str(each) for each in wire.bodies[-1].get("messages", ())]
    assert (marked == [False, True, False]) == (wire.name == "anthropic")
