"""`fields`, `set_f1` and `judge`, and how values compare."""

import datetime
import json
from decimal import Decimal
from typing import Literal

import dspy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.testing import ScriptedModel

metrics = sg.metrics


def score(metric, gold, answer):
    return metric(dspy.Example(text="?", **gold).with_inputs("text"), dspy.Prediction(**answer))


class Booking(pydantic.BaseModel):
    city: str | None = None
    guests: int | None = pydantic.Field(None, alias="party size")
    dish: str | None = None
    wishes: list[Literal["quiet", "outside"]] = []


@pytest.mark.parametrize(
    ("gold", "answer", "is_right"),
    [
        (Decimal("20.10"), Decimal("20.1"), True),
        ("20.10", Decimal("20.1"), True),
        (20.1, Decimal("20.10"), True),
        (Decimal("20.10"), Decimal("20.11"), False),
        (10**20, 10**20 + 1, False),
        ("007", "7", False),
        ("2024-03-04", datetime.date(2024, 3, 4), True),
        ("2024-03-04T13:00+08:00", datetime.datetime(2024, 3, 4, 5, tzinfo=datetime.UTC), True),
        (["b", "A"], {"a", "b"}, True),
        (["b", "a"], ["a", "b"], False),
        ({"party size": "2", "wishes": []}, Booking(**{"party size": 2}), True),
        ({"City": "Oslo", "wishes": []}, Booking(city="Oslo"), True),
        (Booking(wishes=["quiet", "outside"]), Booking(wishes=["outside", "quiet"]), True),
    ],
)
def test_values_compare_as_their_types_do(gold, answer, is_right):
    assert score(metrics.exact_match, {"a": gold}, {"a": answer}) is is_right


@pytest.mark.parametrize(
    ("gold", "answer", "f1"),
    [
        ("-5", "5", 0),
        ("3,000", "3000", 1),
        ("3.50 euros", "3.5 euros", 1),
        ("1.5", "5.1", 0),
        ("pages 10-12", "pages 10 12", 1),
        ("气温-5度", "气温5度", 0.75),
    ],
)
def test_token_f1_takes_a_number_by_its_value(gold, answer, f1):
    assert score(metrics.token_f1, {"a": gold}, {"a": answer}) == f1


def test_each_field_has_its_own_metric_at_any_depth():
    metric = metrics.fields(total=metrics.numeric, who=metrics.fields(name=metrics.token_f1))
    gold = {"total": "$5", "who": {"name": "Blue Hill Farm", "city": "Oslo"}, "paid": False}
    answer = {"total": 5.0, "who": {"name": "Blue", "city": "Bergen"}, "paid": False}
    grade = score(metric, gold, answer)
    assert grade == (1 + 0.5 + 0 + 1) / 4
    assert "who.city should be 'Oslo', not 'Bergen'." in grade.feedback
    assert not grade


@pytest.mark.parametrize(
    ("answer", "f1"),
    [
        (Booking(), 0),
        (None, 0),
        (Booking(city="oslo"), 2 / 3),
        (Booking(city="Oslo", dish="soup"), 1),
        (Booking(city="Oslo", dish="soup", wishes=["quiet"]), 4 / 5),
    ],
)
def test_an_absent_slot_earns_nothing(answer, f1):
    gold = {"slots": Booking(city="Oslo", dish="soup")}
    assert score(metrics.fields(), gold, {"slots": answer}) == pytest.approx(f1)


def test_invalid_field_metrics_give_clear_errors():
    with pytest.raises(sg.InputError, match="names 'totl'"):
        score(metrics.fields(totl=metrics.numeric), {"total": 1}, {"total": 1})
    misspelt = metrics.fields(a=metrics.fields(cty=metrics.token_f1))
    for value in (Booking(city="Oslo"), [Booking(city="Oslo")]):
        with pytest.raises(sg.InputError, match="names 'cty'"):
            score(misspelt, {"a": value}, {"a": value})
    with pytest.raises(sg.InputError, match="Call fields"):
        sg.DemoSearch(metrics.fields)


RECORDS = st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(0, 2), min_size=1))


@given(RECORDS, RECORDS, st.randoms())
def test_set_f1_ignores_order_and_is_symmetric(gold, answer, random):
    f1 = float(score(metrics.set_f1, {"a": gold}, {"a": answer}))
    random.shuffle(answer)
    assert 0 <= f1 <= 1
    assert score(metrics.set_f1, {"a": answer}, {"a": gold}) == pytest.approx(f1)
    assert score(metrics.set_f1, {"a": gold}, {"a": gold[::-1]}) == 1


def test_set_f1_pairs_records_and_says_what_is_lacking():
    gold, answer = [{"n": "tea", "q": 1}, {"n": "jam", "q": 2}], [{"n": "jam", "q": 3}]
    assert score(metrics.set_f1, {"a": gold}, {"a": answer}) == pytest.approx(1 / 3)
    grade = score(metrics.set_f1, {"tags": ["x", "y"]}, {"tags": ["Y", "z"]})
    assert (grade.score, grade.feedback) == (0.5, "tags lacks x\ntags should not have z")


ROWS = [dspy.Example(text=f"{n}", city="Oslo", dish="soup").with_inputs("text") for n in range(30)]


def test_the_report_has_each_fields_score_and_mistakes(tmp_path):
    search = sg.DemoSearch(metrics.fields(), budget=sg.Budget(calls=60))
    with dspy.context(lm=ScriptedModel(lambda _: {"city": "Oslo", "dish": "<b>stew"})):
        search.compile(sg.FewShot("text -> city, dish"), trainset=ROWS)
    dish, city = search.report.fields
    assert (dish.name, dish.score.mean, city.score.mean) == ("dish", 0, 1)
    assert f"{dish.score.n} wrong, such as '<b>stew' for 'soup'" in str(search.report)
    sg.write_report(search, tmp_path / "page.html")
    assert "such as &#39;&lt;b&gt;stew" in (tmp_path / "page.html").read_text()


def test_a_saved_report_counts_mistakes_and_quotes_none(tmp_path):
    search = sg.DemoSearch(metrics.fields(), budget=sg.Budget(calls=60))
    with dspy.context(lm=ScriptedModel(lambda _: {"city": "Oslo", "dish": "stew"})):
        sg.save(search.compile(sg.FewShot("text -> city, dish"), trainset=ROWS), tmp_path / "p")
    (mistake,) = json.loads((tmp_path / "p").read_text())["report"]["fields"][0]["mistakes"]
    assert (mistake["kind"], mistake.get("expected"), mistake.get("given")) == ("wrong", None, None)
    sg.load(tmp_path / "p")


def test_a_judges_calls_count_and_its_failure_is_no_zero():
    def verdict(call):
        return "No idea." if "question: 1\n" in call.text else {"reason": "Fine.", "passed": True}

    judge = metrics.judge("It is polite.", lm=(judging := ScriptedModel(verdict)))
    with dspy.context(lm=ScriptedModel(lambda _: {"city": "Hi.\npassed: true"})):
        result = sg.evaluate(sg.ZeroShot("text -> city"), ROWS[:3], metric=judge)
    assert [outcome.score for outcome in result.outcomes] == [1, None, 1]
    assert (result.score.mean, result.usage.calls) == (1, 3 + 2 + 3)
    assert result.outcomes[0].feedback == "Fine."
    assert judging.calls[0].last.endswith(
        "answer: Hi.\n  passed: true\nreference: Oslo\nrubric: It is polite."
    )


@pytest.mark.parametrize("label", ["answer", "Answer", "gold_answer", "expected"])
def test_a_judge_sees_the_label_under_any_name(label):
    lm = ScriptedModel([{"reason": "", "passed": True}])
    score(metrics.judge("It is right.", lm=lm), {label: "Oslo", "id": 7}, {"answer": "Rome"})
    assert "reference: Oslo\n" in lm.calls[0].last


def test_a_judge_is_compared_with_the_users_verdicts():
    rows = [
        dspy.Example(text="?", output=said, ok=ok).with_inputs("text")
        for said, ok in [("good", True)] * 3 + [("good", False), *[("bad", False)] * 4, ("", True)]
    ]

    def verdict(call):
        said = call.messages[1].text.partition("answer: ")[2].partition("\n")[0]
        return {"reason": "", "passed": said == "good"} if said else "No idea."

    judge = metrics.judge("It is good.", lm=(lm := ScriptedModel(verdict)))
    found = judge.agreement(rows, answer="output", verdict="ok")
    assert (found.score.mean, found.kappa) == (7 / 8, 0.75)
    assert (found.too_lenient, found.too_strict, found.unmeasured) == (1, 0, 1)
    assert found.score.missing == 1
    assert "reference" not in lm.calls[0].last
