"""Tools as people write them."""

import base64
from enum import IntEnum
from typing import Annotated

import dspy
import jsonschema
import pydantic
import pytest
from dspy.adapters.types.tool import convert_input_schema_to_tool_args

import stratagem as sg
from stratagem.runtime.tools.parameters import SchemaParameters
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish, plan, results, step
from support.tasks import ask

TASK = "question -> answer"
PIXELS = base64.b64encode(b"not really pixels").decode()
IMAGE = dspy.Image(url=f"data:image/png;base64,{PIXELS}")
TEXT = {"type": "string"}
ADDRESS = {"type": "object", "properties": {"street": TEXT, "flat": TEXT}, "required": ["street"]}


def given_back(**args):
    return args


def with_schema(schema):
    tool = sg.Tool(given_back)
    tool._parameters = SchemaParameters(schema)
    return tool


def called(tool, **args):
    """The tool's result. The call must be one that the reply's schema allows."""
    reply = act(call(sg.Tool(tool).name, **args))
    out = ask(sg.ReAct(TASK, tools=[tool]), lm := ScriptedModel([reply, finish("x")]))
    jsonschema.validate(reply, lm.calls[0].request.config.response_format["schema"])
    return results(out)[0]


def shown(tool):
    ask(sg.ReAct(TASK, tools=[tool]), lm := ScriptedModel())
    return lm.calls[0].messages[0].text


def test_an_optional_property_may_be_left_out_at_any_depth():
    tool = dspy.Tool(given_back, args={"to": {"type": "array", "items": ADDRESS}})
    assert called(tool, to=[{"street": "A", "flat": None}]) == '{"to": [{"street": "A"}]}'


def test_null_is_none_where_the_type_allows_it():
    def rows(limit: int | None = 10, page: int = 1) -> list:
        return [limit, page]

    assert called(rows, limit=None, page=None) == "[null, 1]"


class Priority(IntEnum):
    LOW = 1
    URGENT = 2


def test_defaults_notes_and_enum_names_are_shown():
    def report(what: Annotated[str, "the fault"], priority: Priority, copies: int = 3) -> str:
        return ""

    for text in ("string (the fault)", "1 is LOW, 2 is URGENT", "integer (default 3)"):
        assert text in shown(report)


def test_a_return_type_need_not_be_importable():
    def find(number: "int") -> "OnlyForTypeCheckers":  # noqa: F821
        return number + 1

    assert called(find, number=1) == "2"


def test_dspys_mcp_conversion_keeps_what_is_required():
    schema = {**ADDRESS, "properties": {"street": TEXT, "flat": {"type": ["string", "null"]}}}
    args, types, notes = convert_input_schema_to_tool_args(ADDRESS)
    tool = dspy.Tool(given_back, args=args, arg_types=types, arg_desc=notes)
    assert sg.Tool(tool).parameters["required"] == ["street"]
    for each in (tool, dspy.Tool(given_back, args=schema["properties"])):
        assert called(each, street="A", flat=None) == '{"street": "A"}'


def test_draft_7_schemas_are_supported():
    pair = {"type": "array", "items": [TEXT, {"type": "integer"}]}
    schema = {"properties": {"pair": pair, "a": TEXT, "b": TEXT}, "dependencies": {"a": ["b"]}}
    tool = with_schema(schema | {"$schema": "http://json-schema.org/draft-07/schema#"})
    assert called(tool, pair=["x", 1], a=None, b=None) == '{"pair": ["x", 1]}'
    assert "'b' is a dependency of 'a'" in called(tool, pair=None, a="x", b=None)


def test_a_root_may_have_branches():
    branches = [{"properties": {name: TEXT}, "required": [name]} for name in ("id", "email")]
    tool = with_schema({"type": "object", "oneOf": branches})
    assert called(tool, id="7", email=None) == '{"id": "7"}'
    assert called(tool, id="7", email="a").startswith("Error: Bad arguments")


def images_in(request):
    assert PIXELS not in request.text
    return [
        p.data for message in request.request.messages for p in message.parts if p.type == "image"
    ]


@pytest.mark.parametrize(
    ("kind", "options", "script"),
    [
        (sg.ReAct, {}, [act(call("photo")), finish("x")]),
        (sg.ReAct, {"native_tools": True}, [act(call("photo")), finish("x")]),
        (sg.ReWOO, {}, [plan(step(1, "photo")), {"answer": "x"}]),
        (sg.CodeAct, {}, ["```python\nphoto()\n```", "```python\nfinal_answer('x')\n```"]),
    ],
)
def test_an_image_from_a_tool_is_an_image_part(kind, options, script):
    def photo() -> dict:
        return {"front": IMAGE}

    ask(kind(TASK, tools=[photo], **options), lm := ScriptedModel(script))
    assert images_in(lm.calls[1]) == [PIXELS]
    assert '{"front": "[Image 1]"}' in lm.calls[1].text


class Claim(pydantic.BaseModel):
    note: str
    photo: dspy.Image


class Assess(dspy.Signature):
    claim: Claim = dspy.InputField()
    answer: str = dspy.OutputField()


def test_an_image_inside_an_input_is_an_image_part_also_after_loading(tmp_path):
    claim = Claim(note="Dented.", photo=IMAGE)
    sg.save(
        program := sg.FewShot(Assess, demos=[{"claim": claim, "answer": "Pay."}]), tmp_path / "p"
    )
    lm = ScriptedModel()
    for each in (program, sg.load(tmp_path / "p")):
        ask(each, lm, claim=claim)
    assert images_in(lm.calls[0]) == [PIXELS, PIXELS]
    assert lm.calls[0].request == lm.calls[1].request
