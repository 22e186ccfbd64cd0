import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.tasks import ask


@pytest.mark.parametrize(
    ("kind", "plus", "fields", "wording"),
    [
        ("int", False, ["plan", "working", "answer"], "Understand the problem"),
        ("int", True, ["variables", "plan", "working", "answer"], "arithmetic"),
        ("str", True, ["variables", "plan", "working", "answer"], "logic"),
    ],
)
def test_one_call_with_ordered_fields(kind, plus, fields, wording):
    out = ask(sg.PlanAndSolve(f"question -> answer: {kind}", plus=plus), lm := ScriptedModel())
    (only,) = lm.calls
    assert only.outputs == list(out.keys()) == fields
    assert wording in only.text
