"""Replies as servers really give them, and types as people really declare them."""

import datetime
import enum
import json
from decimal import Decimal
from typing import Literal

import dspy
import pydantic
import pytest
from dspy.utils import DummyLM

import stratagem as sg
from stratagem.runtime.authoring.registry import pattern_named
from stratagem.testing import ScriptedModel
from support.server import completion
from support.tasks import ask

PATTERNS = [
    *("zero-shot", "few-shot", "chain-of-thought", "self-consistency", "plan-and-solve"),
    *("self-refine", "reflexion", "lats", "self-discover", "react", "rewoo", "llm-compiler"),
    "plan-and-execute",
]


@pytest.mark.parametrize(
    "block",
    [
        "[THINK]{}[/THINK]",
        "<THINK>{}</THINK>",
        "<thinking>{}</thinking>\n",
        "<think></think><reasoning>{}</reasoning>",
        "◁think▷{}◁/think▷",
        "<seed:think>{}</seed:think>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
        "{}[/THINK]",
    ],
)
def test_a_draft_in_a_thinking_block_is_not_the_answer(block):
    reply = block.format('maybe {"a": 1}') + '{"a": 2}'
    assert ask(sg.ZeroShot("question -> a: int"), ScriptedModel([reply])).a == 2


def test_a_block_that_never_ends_holds_no_answer():
    with pytest.raises(sg.ReplyError):
        ask(sg.ZeroShot("question -> a: int"), ScriptedModel(lambda _: '[THINK]maybe {"a": 1}'))


def with_only_thinking(server, thinking):
    server.reply = [completion("", reasoning_content=thinking)]
    return ask(sg.ZeroShot("question -> a: int"), sg.connect("m", base_url=server.url))


def test_a_whole_object_in_the_thinking_is_the_answer(server):
    out = with_only_thinking(server, '{"a": 2}')
    assert (out.a, out.run.usage.calls) == (2, 1)


def test_any_other_thinking_without_a_reply_names_the_servers_setting(server):
    with pytest.raises(sg.ReplyError, match="--reasoning-parser"):
        with_only_thinking(server, 'It may be {"a": 1}, or')


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


class Rating(pydantic.BaseModel):
    stars: Literal[1, 2, 3] | None


@pytest.mark.parametrize(
    ("kind", "written", "meant"),
    [
        (Literal[1, 2, 3, 4, 5], "3", 3),
        (Literal["1", "2"], 2, "2"),
        (Literal[True, "maybe"], "true", True),
        (Literal[3, "3"], "3", "3"),
        (Level, "2", Level.HIGH),
        (list[Rating], [{"stars": "2"}], [Rating(stars=2)]),
    ],
)
def test_a_label_is_read_whether_or_not_it_is_quoted(kind, written, meant):
    task = dspy.Signature("question -> a").with_updated_fields("a", type_=kind)
    assert ask(sg.ZeroShot(task), ScriptedModel([{"a": written}])).a == meant


def test_dspys_dummy_model_answers():
    lm = DummyLM([{"reasoning": "Two and two.", "answer": 4}, {"answer": "5"}])
    assert ask(sg.ChainOfThought("question -> answer: int"), lm).answer == 4
    assert ask(sg.ZeroShot("question -> answer: int"), lm).answer == 5
    by_input = DummyLM({"France": {"answer": "Paris"}, "Peru": {"answer": "Lima"}})
    assert ask(sg.ZeroShot("question -> answer"), by_input, question="Of Peru?").answer == "Lima"


@pytest.mark.parametrize(
    ("kind", "written", "meant"),
    [
        ("date", "2024-03-04", datetime.date(2024, 3, 4)),
        ("datetime.date", "2024-03-04", datetime.date(2024, 3, 4)),
        ("datetime", "2024-03-04T05:06", datetime.datetime(2024, 3, 4, 5, 6)),
        ("list[time] | None", ["05:06"], [datetime.time(5, 6)]),
        ("Decimal", "20.10", Decimal("20.10")),
    ],
)
def test_a_signature_may_name_standard_types(kind, written, meant):
    program = sg.ZeroShot(f"question -> due: {kind}")
    assert ask(program, ScriptedModel([{"due": written}])).due == meant


def test_a_field_may_be_named_like_a_standard_type():
    program = sg.ZeroShot("datetime -> date: datetime.date, time")
    assert program.signature.output_fields["date"].annotation is datetime.date


@pytest.mark.parametrize("name", PATTERNS)
def test_fields_may_be_named_like_a_predictions_methods(name, tmp_path):
    tools = {"tools": [sg.calculator]} if name in PATTERNS[-4:] else {}
    tools |= {"evaluator": lambda *_: False} if name == "reflexion" else {}
    program = pattern_named(name)("inputs -> labels: list[str], items: int, values: bool", **tools)
    sg.save(program, tmp_path / "program.json")
    wrapped = sg.SelfConsistency(sg.load(tmp_path / "program.json", **tools), samples=2)
    out = ask(wrapped, ScriptedModel(), inputs="Hello")
    assert (out.labels, out.items, out.values) == ([], 0, False)


def test_a_search_takes_such_fields(tmp_path):
    rows = [dspy.Example(text=f"{n}", labels=["a"], items=1).with_inputs("text") for n in range(30)]
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=60))

    def script(call):
        return call.valid_reply(labels=["a"], items=int(len(call.messages) > 2 or call.last < "2"))

    with dspy.context(lm=ScriptedModel(script)):
        search.compile(sg.ChainOfThought("text -> labels: list[str], items: int"), trainset=rows)
    sg.write_report(search, tmp_path / "report.html")
    assert search.report.after.mean == 1


class Line(pydantic.BaseModel):
    unit_price: int = pydantic.Field(validation_alias="price", serialization_alias="unitPrice")
    size: Literal[1, 2] = 1

    @pydantic.computed_field
    def double(self) -> int:
        return 2 * self.unit_price


@pytest.mark.parametrize("line", [Line(price=3), {"price": 3, "size": "1", "note": "x"}])
def test_a_demo_fits_the_schema_before_and_after_a_save(line, tmp_path):
    task = dspy.Signature("question -> lines").with_updated_fields("lines", type_=list[Line] | None)
    program, lm = sg.ZeroShot(task), ScriptedModel()
    program.predict.demos = [dspy.Example(question="Three?", lines=[line])]
    sg.save(program, tmp_path / "program.json")
    for each in (program, sg.load(tmp_path / "program.json", into=task)):
        ask(each, lm)
        assert json.loads(lm.calls[-1].messages[2].text) == {"lines": [{"price": 3, "size": 1}]}


@pytest.mark.parametrize(
    ("kind", "other", "spellings"),
    [
        ("list[Literal['a', 'b', 'c']]", ["c"], (["a", "b"], ["b", "a"])),
        ("Decimal", "7", ("20.10", "20.1")),
        ("datetime", "2020-01-01T00:00Z", ("2024-03-04T05:00Z", "2024-03-04T13:00+08:00")),
    ],
)
def test_a_vote_counts_two_spellings_as_one_answer(kind, other, spellings):
    lm = ScriptedModel([{"a": value} for value in (other, *spellings)])
    program = sg.SelfConsistency(sg.ZeroShot(f"question -> a: {kind}"), samples=3)
    assert ask(program, lm).run.confidence == pytest.approx(2 / 3)
