"""Choosing the inputs to label."""

import dspy
import pytest

import stratagem as sg
from stratagem.data import tickets
from stratagem.optimizers.active_learning import covering_rows, label_next
from stratagem.testing import ScriptedModel

TOPICS = {
    "parcel": ["parcel delivery late", "late parcel courier", "courier lost parcel delivery"],
    "login": ["password reset login", "login password wrong", "account login reset fails"],
    "退款": ["我要退款", "退款还没有到账", "请问怎么申请退款"],
}
TEXTS = [text for texts in TOPICS.values() for text in texts]
ROWS = [{"text": text} for text in TEXTS]


def topics(texts):
    return sorted(name for text in texts for name in TOPICS if name in text)


def test_covering_rows_take_one_of_each_kind_that_has_no_label():
    assert topics(TEXTS[at] for at in covering_rows(ROWS, ["text"], 3)) == sorted(TOPICS)
    labelled = [{"text": "my parcel delivery by courier is late"}]
    chosen = covering_rows(ROWS, ["text"], 2, labelled=labelled)
    assert topics(TEXTS[at] for at in chosen) == ["login", "退款"]


def test_no_near_duplicate_and_no_demo_is_chosen():
    demo = {"text": TEXTS[0], "label": "parcel"}
    copies = [f"Where is the kettle of my order {number}?" for number in range(7001, 7004)]
    pool = [*TEXTS, *(text.upper() for text in TEXTS), *(row.text for row in tickets()[:40])]
    chosen = label_next(sg.FewShot("text -> label", demos=[demo]), [*pool, *copies], n=100)
    assert len(chosen) == len(TEXTS) - 1 + 40 + 1
    assert TEXTS[0] not in map(str.lower, chosen)


def test_a_classifier_gives_its_least_confident_inputs_for_no_calls():
    known = [row for row in tickets()[:100] if row.label != "product_question"]
    program, pool = sg.Classifier("text -> label", demos=known), tickets()[100:]
    with dspy.context(lm=(lm := ScriptedModel())):
        chosen = label_next(program, pool, n=8)
    confidence = {row.text: program(text=row.text).run.confidence for row in pool}
    assert (len(chosen), lm.calls) == (8, [])
    assert max(confidence[row.text] for row in chosen) <= sorted(confidence.values())[39]


def test_a_program_with_no_confidence_costs_one_run():
    with dspy.context(lm=(lm := ScriptedModel())):
        assert topics(label_next(sg.ZeroShot("text -> label"), TEXTS, n=3)) == sorted(TOPICS)
    assert len(lm.calls) == 1
    assert topics(label_next(sg.ZeroShot("text -> label"), TEXTS, n=3)) == sorted(TOPICS)


def test_votes_that_disagree_come_first_and_the_budget_holds():
    def reply(call):
        return call.valid_reply(label=str(len(lm.calls)) if "login" in call.last else "same")

    program = sg.SelfConsistency("text -> label", samples=3)
    with dspy.context(lm=(lm := ScriptedModel(reply))):
        assert topics(row["text"] for row in label_next(program, ROWS, n=1)) == ["login"]
        lm.calls.clear()
        assert len(label_next(program, ROWS, n=2, budget=sg.Budget(calls=7))) == 2
    assert len(lm.calls) <= 7


def test_a_program_with_an_undeclared_tool_is_not_run():
    def send(text: str) -> str:
        """Sends a message."""

    with dspy.context(lm=(lm := ScriptedModel())):
        assert len(label_next(sg.ReAct("text -> label", tools=[send]), TEXTS, n=3)) == 3
    assert lm.calls == []


@pytest.mark.parametrize("inputs", ["one text", [{"other": "x"}]])
def test_bad_inputs_are_refused(inputs):
    with pytest.raises(sg.InputError):
        label_next(sg.ZeroShot("text -> label"), inputs)
