"""Whatever stands in an artifact or a reply, the outcome is a value or one of our errors."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stratagem as sg
from stratagem.runtime.lm.deltas import ItemReader
from stratagem.testing import ScriptedModel
from support.agents import add, echo, join, plan, ref, step
from support.catalogue import PATTERNS, TASK, reply_to
from support.tasks import ask

GOLDEN = Path(__file__).parent / "compatibility" / "artifacts"
WORDS = ["$ref", "#/$defs/Call", "type", "array", "result_of", "join", "tool", "add", "self", "os"]
TEXT = st.sampled_from(WORDS) | st.text(max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 10**20) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


def mutated(data, whole):
    holder, key = data.draw(st.sampled_from(list(places(whole))))
    if data.draw(st.booleans()):
        holder[key] = data.draw(JSON)
    else:
        del holder[key]
    return whole


@settings(max_examples=150)
@given(st.sampled_from(sorted(PATTERNS)), st.data())
def test_a_changed_artifact(tmp_path_factory, name, data):
    file = tmp_path_factory.getbasetemp() / "fuzzed.json"
    file.write_text(json.dumps(mutated(data, json.loads((GOLDEN / f"{name}.json").read_bytes()))))
    with contextlib.suppress(sg.StratagemError):
        out = ask(sg.load(file, **PATTERNS[name].supplies), ScriptedModel(reply_to))
        assert "answer" in out


@settings(max_examples=200)
@given(
    JSON.map(json.dumps) | st.text('{}[]":,\\ answer1.e-<>/think`', max_size=40),
    st.text(max_size=5),
)
def test_any_reply(text, before):
    with contextlib.suppress(sg.ReplyError):
        assert (
            type(sg.LeanAdapter().parse(sg.ZeroShot(TASK).signature, before + text)["answer"])
            is int
        )


@settings(max_examples=150)
@given(st.sampled_from([sg.ReWOO, sg.LLMCompiler]), st.data())
def test_a_changed_plan(kind, data):
    steps = (
        step(1, "add", a=1, b=2),
        step(2, "echo", text=join("Is ", ref(1))),
        step(3, "add", a=ref(1), b=1),
    )
    written = json.dumps(mutated(data, plan(*steps)))
    lm = ScriptedModel(lambda call: written if call.outputs == ["plan"] else reply_to(call))
    with contextlib.suppress(sg.ReplyError):
        assert ask(kind(TASK, tools=[add, echo]), lm).answer == 42


@given(
    st.lists(st.dictionaries(TEXT, JSON.filter(lambda v: "NaN" not in json.dumps(v))), max_size=4),
    st.integers(1, 9),
)
def test_a_streamed_plan_gives_its_steps_however_it_is_cut(items, size):
    found, text = [], json.dumps({"plan": items})
    reader = ItemReader("plan", lambda index, item: found.append(item))
    for at in range(0, len(text), size):
        with contextlib.suppress(StopIteration):
            reader.send({"choices": [{"delta": {"content": text[at : at + size]}}]}).send(None)
    assert found == items


KEYS = st.sampled_from(["text", "label", "messages", "data", "annotations", "choices", "train"])
RECORDS = st.recursive(
    JSON, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=4
)


@settings(max_examples=150)
@given(
    st.tuples(st.sampled_from(["json", "jsonl"]), RECORDS.map(json.dumps))
    | st.tuples(st.just("csv"), st.text(',;\n "[]{1.a', max_size=30).map("text,label,\n".__add__)),
    st.sampled_from(["str", "float", "date", "list[str]"]),
)
def test_any_data_file(tmp_path_factory, content, kind):
    (file := tmp_path_factory.getbasetemp() / f"fuzzed.{content[0]}").write_text(content[1])
    with contextlib.suppress(sg.InputError):
        examples = sg.read_examples(file, f"text -> label: {kind}", skip_unlabelled=True)
        assert examples and all(each.text.strip() and each.label is not None for each in examples)


def test_beyond_the_limits_is_refused(tmp_path):
    with (huge := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(600_000_000)
    (deep := tmp_path / "deep.json").write_text(
        '{"format": 1, "state": ' + "[" * 200 + "]" * 200 + "}"
    )
    for refused, cause in (
        (lambda: sg.read_examples(huge, TASK), "limit of 500 MB"),
        (lambda: sg.load(huge), "limit of 100 MB"),
        (lambda: sg.load(deep), "over 120 levels"),
        (lambda: sg.ReWOO(TASK, max_steps=1001), "at most 1000"),
    ):
        with pytest.raises(sg.InputError, match=cause):
            refused()
    nested = json.loads("[" * 60 + "]" * 60)
    lm = ScriptedModel(lambda call: plan(step(1, "add", a=nested, b=1)))
    with pytest.raises(sg.ReplyError, match="over 50 levels"):
        ask(sg.LLMCompiler(TASK, tools=[add]), lm)
