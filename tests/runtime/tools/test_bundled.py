import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish, results
from support.tasks import ask


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("(3 + 4.5) * 2", 15),
        ("0.1 + 0.2", 0.3),
        ("2^3 * 2", 16),
        ("（７－１）×２÷４", 3),
        (" -2 ** 2 + max(1, sqrt(16))\n", 0),
        ("2 ** 100", 2**100),
        ("round(2 / 3, 2)", 0.67),
        ("round(5, -10 ** 99)", 0),
    ],
)
def test_the_calculator_calculates(expression, value):
    assert sg.calculator(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        *("9 ** 9 ** 9", "(10 ** 999) ** 999", "10 ** 999 * 10 ** 999", "1e999", "(-1) ** 0.5"),
        *("__import__('os')", "().__class__", "'a' * 9", "True", "x + 1", "1,000 + 1", "2²", ""),
        *("(" * 400 + "1" + ")" * 400, "-" * 999 + "x", "1+" * 999 + "1"),
    ],
    ids=lambda text: text[:20],
)
def test_the_calculator_rejects_invalid_expressions(expression):
    with pytest.raises(ValueError):
        sg.calculator(expression)


@given(st.text("0123456789+-*/^%(). e", max_size=30))
def test_the_calculator_gives_a_number_or_an_error(expression):
    with contextlib.suppress(ValueError, ZeroDivisionError):
        assert isinstance(sg.calculator(expression), int | float)


def search(documents, query, **options):
    program = sg.ReAct("question -> answer", tools=[sg.document_search(documents, **options)])
    return results(ask(program, ScriptedModel([act(call("search", query=query)), finish("x")])))[0]


def test_search_finds_english_and_chinese_passages_under_their_titles():
    documents = {"Returns": "Send it back within 30 days.", "配送": "快递一般三天送达。"}
    assert search(documents, "returns policy") == "Returns: Send it back within 30 days."
    assert search(documents, "快递几天到") == "配送: 快递一般三天送达。"
    assert "Nothing matches" in search(documents, "zebra")


def test_a_long_document_is_found_by_its_passage():
    found = search(["Nothing much. " * 500 + "The key is under the mat."], "key mat", k=1)
    assert found.endswith("The key is under the mat.")
    assert len(found) <= 1000


@pytest.mark.parametrize("documents", [[], [" "], "text", [1]])
def test_search_needs_documents(documents):
    with pytest.raises(sg.InputError, match="documents"):
        sg.document_search(documents)
