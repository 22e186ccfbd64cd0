"""Runs that release b15305b paused (format 1) can be resumed."""

from pathlib import Path

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.paused import CASES, Shop


def resume(name, shop, user, state=None, approve=True):
    case = CASES[name]
    state = state or (Path(__file__).with_name("paused") / f"{name}.json").read_text("utf-8")
    with dspy.context(lm=ScriptedModel(case.after)), sg.provide(user=user):
        return sg.resume(case.program(shop), state, approve=approve)


@pytest.mark.parametrize("name", ["react", "rewoo", "code-act"])
def test_it_resumes_for_its_own_customer_only(name):
    shop = Shop()
    with pytest.raises(sg.InputError, match="user"):
        resume(name, shop, "bob")
    assert resume(name, shop, "alice").answer == "paid"
    assert shop.log == [("refund", 30, "alice")]


def test_an_approval_that_names_no_customer_is_asked_for_again():
    """Format 1 has no digest of a dict, so it can't tell Alice's approval from Bob's."""
    shop, alice = Shop(), {"id": "alice"}
    with pytest.raises(sg.ApprovalNeeded) as again:
        resume("provided-dict", shop, alice)
    assert ([call.args for call in again.value.calls], shop.log) == ([{"amount": 30}], [])
    with pytest.raises(sg.InputError, match="user"):
        resume("provided-dict", shop, {"id": "bob"}, again.value.state)
    assert resume("provided-dict", shop, alice, again.value.state).answer == "paid"
    assert shop.log == [("refund", 30, alice)]


def test_a_refusal_needs_no_customer():
    shop = Shop()
    assert resume("provided-dict", shop, {"id": "alice"}, approve=False).answer
    assert shop.log == []
