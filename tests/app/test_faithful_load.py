"""A loaded program takes and gives the types that the saved one did."""

import dataclasses
import datetime
import enum
import pickle
import uuid
from collections import deque
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import dspy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field
from typing_extensions import TypedDict

import stratagem as sg
from stratagem.runtime.common.values import fields_of, is_record
from stratagem.testing import ScriptedModel
from support.field_types import Tree, task_of
from support.tasks import ask


class Status(enum.Enum):
    NOT_PAID = "未付"
    in_full = "paid"


class Rank(enum.IntEnum):
    FIRST = 1


class Span(NamedTuple):
    start: datetime.date
    days: int


class Tags(pydantic.RootModel[list[Decimal]]):
    pass


# Each kind is a type, a value that it reads, and one that it refuses.
LEAVES = [
    (Decimal, "20.10", "much"),
    (Annotated[Decimal, Field(ge=Decimal("0.1"), max_digits=5, decimal_places=2)], "1.50", "0.125"),
    (Annotated[datetime.date, Field(gt=datetime.date(2020, 1, 1))], "2024-03-04", "2019-01-01"),
    (pydantic.AwareDatetime, "2024-03-04T05:06+08:00", "2024-03-04T05:06"),
    (datetime.timedelta, "P2D", "soon"),
    (uuid.UUID, str(uuid.UUID(int=1)), "1"),
    (Status, "未付", "late"),
    (Rank, 1, 2),
    (Literal["a", 1], 1, "b"),
    (Annotated[int, Field(ge=1, le=5)], 3, 6),
    (Annotated[str, pydantic.StringConstraints(to_upper=True, max_length=3)], "ab", "abcd"),
    (Path, "a/b", [1]),
    (pydantic.HttpUrl, "http://localhost/a", "ftp://localhost"),
    (frozenset[int], [1, 2], ["x"]),
    (dict[int, Decimal], {"1": "2.0"}, {"x": "2"}),
    (Span, ["2024-03-04", 2], ["never", 2]),
    (Tags, ["1.0"], ["x"]),
    (Tree, {"value": 1, "left": {"value": 2}}, {"value": 1, "left": {}}),
    (dspy.Code["java"], {"code": "int x;"}, [1]),
]
DEFAULTS = {"since": (datetime.date, datetime.date(2020, 1, 2))}
DEFAULTS |= {"seen": (list[Status], Field(default_factory=lambda: [Status.in_full]))}


def model_of(kind, key, **aliases):
    return pydantic.create_model("Record", unit_price=(kind, Field(**aliases)), **DEFAULTS), key


RECORDS = [
    lambda kind: model_of(kind, "unit_price"),
    lambda kind: model_of(kind, "unit price", alias="unit price"),
    lambda kind: model_of(
        kind, "cost", validation_alias=pydantic.AliasChoices("p", "cost"), serialization_alias="P"
    ),
    lambda kind: (dataclasses.make_dataclass("Item", [("a", kind), ("b", int, 2)]), "a"),
    lambda kind: (TypedDict("Row", {"a b": kind}), "a b"),
]
COLLECTIONS = [
    lambda kind: list[kind],
    lambda kind: tuple[kind, ...],
    lambda kind: tuple[kind],
    lambda kind: deque[kind],
]


def around(inner):
    def in_record(case, make):
        kind, key = make(case[0])
        return kind, {key: case[1]}, {key: case[2]}

    def in_collection(case, make):
        return make(case[0]), [case[1]], [case[2]]

    return st.one_of(
        st.builds(in_record, inner, st.sampled_from(RECORDS)),
        st.builds(in_collection, inner, st.sampled_from(COLLECTIONS)),
        inner.map(lambda case: (case[0] | None, *case[1:])),
        inner.map(lambda case: (dict[str, case[0]], {"k": case[1]}, {"k": case[2]})),
    )


def anatomy(value):
    """All that code can tell of a value, but for the identity of its classes."""
    name = type(value).__name__
    if isinstance(value, enum.Enum):
        return name, value.name, value.value
    if isinstance(value, pydantic.RootModel):
        return name, anatomy(value.root)
    if is_record(value):
        is_model = isinstance(value, pydantic.BaseModel)
        written = is_model and list(value.model_dump(by_alias=True, warnings=False))
        return name, written, anatomy(fields_of(value))
    if isinstance(value, dict):
        return name, [(anatomy(key), anatomy(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque | frozenset):
        return name, getattr(value, "_fields", None), list(map(anatomy, value))
    return name, str(value)


def check_loads_alike(case, file):
    kind, right, wrong = case
    program = sg.ZeroShot(task_of(kind))
    value = pydantic.TypeAdapter(kind).validate_python(right)
    sg.save(program, file)
    saved, loaded = file.read_text(), sg.load(file)
    seen = []
    for each in (program, loaded):
        lm = ScriptedModel([{"wanted": wrong}, {"wanted": right}])
        out = ask(each, lm, given=value)
        seen.append((anatomy(out.wanted), len(lm.calls), lm.calls[0].request))
    assert seen[0] == seen[1]
    assert seen[0][1] == 2
    sg.save(loaded, file)
    assert file.read_text() == saved
    return out.wanted


@given(st.recursive(st.sampled_from(LEAVES), around, max_leaves=4))
def test_any_signature_loads_with_the_same_types_checks_and_requests(tmp_path_factory, case):
    check_loads_alike(case, tmp_path_factory.getbasetemp() / "generated.json")


@pytest.mark.parametrize("case", LEAVES, ids=str)
def test_each_kind_of_value_loads_alike(case, tmp_path):
    check_loads_alike(case, tmp_path / "program.json")


@pytest.mark.parametrize("make", RECORDS)
def test_each_kind_of_record_loads_alike_and_can_be_pickled(make, tmp_path):
    kind, key = make(Span)
    value = check_loads_alike((kind, {key: ["2024-03-04", 2]}, {key: 1}), tmp_path / "program.json")
    assert pickle.loads(pickle.dumps(value)) == value


def test_an_optional_image_is_sent_as_an_image_and_a_default_keeps_its_type(tmp_path):
    class Look(dspy.Signature):
        photo: dspy.Image | None = dspy.InputField(default=None)
        day: datetime.date = dspy.InputField(default=datetime.date(2020, 1, 2))
        answer: str = dspy.OutputField()

    sg.save(program := sg.ZeroShot(Look), tmp_path / "program.json")
    lm, photo = ScriptedModel(), dspy.Image(url="data:image/png;base64,AAAA")
    for each in (program, sg.load(tmp_path / "program.json")):
        assert ask(each, lm, photo=photo).run.inputs["day"] == datetime.date(2020, 1, 2)
        assert each.signature.fields["photo"].annotation == dspy.Image | None
    assert lm.calls[0].request == lm.calls[1].request


class Invoice(pydantic.BaseModel):
    total: int
    number: uuid.UUID = Field(default_factory=uuid.uuid4)

    @pydantic.field_validator("total")
    @classmethod
    def is_even(cls, total):
        return total

    @property
    def tax(self):
        return self.total / 5


def test_code_is_named_at_save_and_at_load_unless_it_is_brought_along(tmp_path, caplog):
    file, program = tmp_path / "program.json", sg.ChainOfThought(task_of(Invoice))
    for step in (lambda: sg.save(program, file), lambda: sg.load(file)):
        caplog.clear()
        step()
        for code in ("validator Invoice.is_even", "factory uuid4", "Invoice.tax"):
            assert code in caplog.text
    caplog.clear()
    sg.load(file, into=program)
    assert caplog.text == ""


def test_a_roles_own_model_is_named_at_save_and_at_load_unless_it_is_given(tmp_path, caplog):
    file, program = tmp_path / "program.json", sg.SelfRefine("question -> answer")
    program.critic.lm = ScriptedModel(model="strong")
    sg.save(program, file)
    assert "critic (strong)" in caplog.text
    caplog.clear()
    sg.load(file)
    assert "The role critic had its own model, strong," in caplog.text
    caplog.clear()
    sg.load(file, models={"critic": program.critic.lm})
    assert caplog.text == ""
