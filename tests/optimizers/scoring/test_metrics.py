import functools

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem import metrics

QUESTION = "Which?\n(A) the owl\n(B) a robin\n(C) the crow"


def score(metric, gold, given, *more):
    example = dspy.Example(question=QUESTION, answer=gold).with_inputs("question")
    return metric(example, dspy.Prediction(answer=given), *more)


@pytest.mark.parametrize(
    ("gold", "given", "right"),
    [
        ("Paris", " paris. ", True),
        ("ＡＢＣ", "abc", True),
        ("配送", "配送。", True),
        ("51", 51.0, True),
        ("True", True, True),
        (["A", 1], ["a", 1.0], True),
        ("C++", "C", False),
        ("007", "7", False),
        (5, None, False),
        (["a", "b"], ["b", "a"], False),
    ],
)
def test_exact_match(gold, given, right):
    assert score(metrics.exact_match, gold, given) is right


@pytest.mark.parametrize(
    ("gold", "given", "f1"),
    [
        ("The red fox", "red fox!", 1),
        ("red fox", "red hen", 0.5),
        ("北京大学", "北京", 2 / 3),
        ("A", "the", 0),
        ("用iPhone 15", "iphone", 0.5),
    ],
)
def test_token_f1(gold, given, f1):
    assert score(metrics.token_f1, gold, given) == pytest.approx(f1)


@given(st.text(), st.text())
def test_token_f1_is_symmetric_and_bounded(one, other):
    assert 0 <= score(metrics.token_f1, one, other) == score(metrics.token_f1, other, one) <= 1
    assert score(metrics.token_f1, one, one) == 1


def test_a_poor_f1_makes_no_demo():
    assert score(metrics.token_f1, "red fox", "red hen", []) == 0
    assert score(metrics.token_f1, "red fox", "red hen", [], "predict", []) == 0.5


@pytest.mark.parametrize(
    ("gold", "given", "right"),
    [
        ("1200", "3 * 400 = $1,200.00.", True),
        ("-5", "It is −5 degrees", True),
        ("-5", "答案是-5", True),
        ("3", "pages 2-3", True),
        ("0.5", "1/2", True),
        ("0.5", "about .5", True),
        ("35000", "３.５万元", True),
        (0.3, 0.1 + 0.2, True),
        ("18", "18 at first, then 4", False),
        ("18", "eighteen", False),
        ("1", "1/0", False),
        (12_345_678_901, 12_345_678_902, False),
    ],
)
def test_numeric(gold, given, right):
    assert score(metrics.numeric, gold, given) is right


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_numeric_reads_any_float(number):
    assert score(metrics.numeric, number, f"So it is {number}")


def test_numeric_takes_a_tolerance_and_wants_a_number_as_label():
    assert score(functools.partial(metrics.numeric, rel_tol=0.01), 100, 100.9)
    with pytest.raises(sg.InputError, match="not a number"):
        score(metrics.numeric, "many", 1)


@pytest.mark.parametrize(
    "given",
    [
        "B",
        "b.",
        "(B) a robin",
        "B. a robin",
        "Not (A). The answer is (B).",
        "答案是B",
        "The answer is B because it sings",
        "（Ｂ）",
        "A robin",
    ],
)
def test_multiple_choice_finds_the_option(given):
    assert score(metrics.multiple_choice, "(B)", given)
    assert not score(metrics.multiple_choice, "(A)", given)


@pytest.mark.parametrize("given", ["(A) or (B)", "A bird, surely", "The answer is A bird", ""])
def test_multiple_choice_does_not_guess(given):
    assert not score(metrics.multiple_choice, "(A)", given)


def test_all_shared_labels_count_but_a_rationale_does_not():
    example = dspy.Example(q="?", a="1", b="2", reasoning="x", id=7).with_inputs("q")
    assert metrics.exact_match(example, dspy.Prediction(a="1", b="2", reasoning="y"))
    assert not metrics.exact_match(example, dspy.Prediction(a="1", b="3"))
    with pytest.raises(sg.InputError, match="Name the label"):
        metrics.exact_match(example, dspy.Prediction(c="1"))
