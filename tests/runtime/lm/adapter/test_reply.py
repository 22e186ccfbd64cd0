import json

import dspy
import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.runtime.core.text import jsonable
from stratagem.testing import Reply, ScriptedModel
from support.field_types import LOOSE, STRICT, task_of
from support.tasks import ask

TASK = dspy.Signature("question -> answer: int")


def every_dict(data):
    if isinstance(data, dict):
        yield data
    for child in (
        data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    ):
        yield from every_dict(child)


@pytest.mark.parametrize(("annotation", "value"), STRICT + LOOSE, ids=repr)
def test_any_type_comes_back_typed_and_fits_its_schema(annotation, value):
    reply = {"wanted": jsonable(value)}
    out = ask(sg.ZeroShot(task_of(annotation)), lm := ScriptedModel([reply]), given=value)
    assert (out.wanted, type(out.wanted)) == (value, type(value))
    reply_format = lm.calls[0].request.config.response_format
    jsonschema.validate(reply, reply_format["schema"])
    assert reply_format["strict"] == ((annotation, value) in STRICT)


@pytest.mark.parametrize(("annotation", "value"), STRICT, ids=repr)
def test_strict_schemas_meet_the_rules(annotation, value):
    lm = ScriptedModel([{"wanted": jsonable(value)}])
    ask(sg.ZeroShot(task_of(annotation)), lm, given=value)
    for node in every_dict(lm.calls[0].request.config.response_format["schema"]):
        assert not node.keys() & {"oneOf", "allOf", "default", "discriminator", "uniqueItems"}
        assert "$ref" not in node or len(node) == 1
        assert node.get("format") != "uri"
        if node.get("type") == "object":
            assert node["additionalProperties"] is False
            assert node["required"] == list(node["properties"])


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"answer": 4}\n```',
        'Sure {thing}! {"answer": 4} Or {"answer": 5}.',
        '<think>Maybe {"answer": 5}?</think>{"answer": 4}',
        'Maybe {"answer": 5}?</think>\n{"answer": 4}',
        '{"note": 1} {"answer": "4", "extra": true}',
    ],
)
def test_the_object_is_found_among_other_text(text):
    assert sg.LeanAdapter().parse(TASK, text) == {"answer": 4}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "4",
        '{"answer": 4',
        '{"a": [{"answer": 4}',
        '<think>{"answer": 4}',
        '{"answer": NaN}',
        '{"a":' * 9999,
    ],
    ids=lambda text: text[:20],
)
def test_nothing_is_mended_or_invented(text):
    with pytest.raises(sg.ReplyError):
        sg.LeanAdapter().parse(TASK, text)


@given(st.text() | st.sampled_from(["</think>", "```", '{"answer": "x"}']))
def test_any_text_survives_as_a_value(text):
    signature = dspy.Signature("question -> answer")
    assert sg.LeanAdapter().parse(signature, json.dumps({"answer": text})) == {"answer": text}


def test_a_repair_extends_the_request_and_names_the_fault():
    lm = ScriptedModel([{"answer": "four"}, {"answer": 4}])
    assert ask(sg.ZeroShot(TASK), lm).answer == 4
    first, second = lm.calls
    assert second.messages[:-1] == [*first.messages, ("assistant", '{"answer": "four"}')]
    assert "answer: Input should be a valid integer" in second.last


def test_a_validator_of_the_user_reaches_the_model():
    class Even(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def check(cls, n):
            if n % 2:
                raise ValueError("must be even")
            return n

    lm = ScriptedModel([{"wanted": {"n": 1}}, {"wanted": {"n": 2}}])
    assert ask(sg.ZeroShot(task_of(Even)), lm, given=Even(n=0)).wanted.n == 2
    assert "must be even" in lm.calls[1].last


@pytest.mark.parametrize(("adapter", "calls"), [(None, 3), (sg.LeanAdapter(repairs=0), 1)])
def test_repairs_are_bounded(adapter, calls):
    lm = ScriptedModel(lambda call: "four")
    with dspy.context(adapter=adapter), pytest.raises(sg.ReplyError, match="no JSON object"):
        ask(sg.ZeroShot(TASK), lm)
    assert len(lm.calls) == calls


def test_a_reply_cut_off_is_refused_even_if_it_parses():
    lm = ScriptedModel(lambda call: Reply({"answer": 4}, cut_off=True))
    with pytest.raises(sg.ReplyError, match="Raise max_tokens"):
        ask(sg.ZeroShot(TASK), lm)
    assert "cut off" in lm.calls[1].last


def test_optional_outputs_get_their_defaults():
    class Task(dspy.Signature):
        question: str = dspy.InputField()
        answer: str = dspy.OutputField()
        note: str | None = dspy.OutputField()
        stars: int = dspy.OutputField(default=3)

    assert sg.LeanAdapter().parse(Task, '{"answer": 4}') == {
        "answer": "4",
        "note": None,
        "stars": 3,
    }


def test_a_stray_object_is_no_answer_even_if_all_outputs_are_optional():
    with pytest.raises(sg.ReplyError, match="none of the keys label"):
        sg.LeanAdapter().parse(dspy.Signature("text -> label: str | None"), '{"error": "busy"}')


def test_it_serves_dspy_modules_and_several_completions():
    lm = ScriptedModel(cache=True)
    with dspy.context(adapter=sg.LeanAdapter()):
        out = ask(dspy.ChainOfThought(TASK, n=3), lm)
    assert (str(out.reasoning), len(out.completions), len(lm.calls)) == ("text", 3, 3)
