"""A loaded program takes and gives the types that the saved one did."""

import dataclasses
import datetime
import enum
import pickle
import re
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
from stratagem.runtime.core.values import fields_of, is_record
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


class Refund(pydantic.BaseModel):
    amount: int

    @pydantic.field_validator("amount")
    @classmethod
    def at_most_100(cls, amount):
        if amount > 100:
            raise ValueError("at most 100")
        return amount


@dataclasses.dataclass
class Checked:
    amount: int

    def __post_init__(self):
        self.amount = abs(self.amount)


class Lenient(enum.Enum):
    OTHER = "other"

    @classmethod
    def _missing_(cls, value):
        return cls.OTHER


class Taxed(pydantic.BaseModel):
    total: int

    @pydantic.computed_field
    def tax(self) -> float:
        return self.total / 5


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (Refund, "Refund.at_most_100"),
        (list[Refund] | None, "Refund.at_most_100"),
        (Checked, "__post_init__"),
        (Lenient, "_missing_"),
        (Taxed, "tax"),
        (Annotated[str, pydantic.AfterValidator(str.upper)], "upper"),
        (Annotated[str, Field(pattern=re.compile("(?!x)."))], "regular expression"),
        (pydantic.create_model("Row", id=(uuid.UUID, Field(default_factory=uuid.uuid4))), "uuid4"),
    ],
    ids=str,
)
def test_a_type_with_code_is_refused_until_it_is_given_or_waived(kind, named, tmp_path):
    sg.save(program := sg.ChainOfThought(task_of(kind)), file := tmp_path / "program.json")
    saved = file.read_bytes()
    with pytest.raises(sg.InputError, match=f"{named}.*into="):
        sg.load(file)
    for options in ({"into": program}, {"into": task_of(kind)}, {"allow_changes": True}):
        sg.save(sg.load(file, **options), file)
        assert file.read_bytes() == saved


def test_a_signature_brings_its_validators_and_a_look_alike_does_not(tmp_path):
    sg.save(sg.SelfConsistency(sg.ZeroShot(task_of(Refund))), file := tmp_path / "program.json")
    lm = ScriptedModel([{"wanted": {"amount": 9999}}, {"wanted": {"amount": 5}}])
    inner = sg.load(file, into=task_of(Refund)).module
    assert ask(inner, lm, given=Refund(amount=1)).wanted == Refund(amount=5)
    with pytest.raises(sg.InputError, match="at_most_100"):
        sg.load(file, into=task_of(pydantic.create_model("Refund", amount=(int, ...))))


def test_a_type_with_only_methods_loads(tmp_path):
    class Price(pydantic.BaseModel):
        total: int

        def tax(self):
            return self.total / 5

    sg.save(sg.ZeroShot(task_of(Price)), file := tmp_path / "program.json")
    lm = ScriptedModel([{"wanted": {"total": 5}}])
    assert ask(sg.load(file), lm, given=Price(total=1)).wanted.total == 5


@pytest.mark.parametrize("own", [{"lm": ScriptedModel()}, {"config": {"logit_bias": {"1": 1}}}])
def test_a_roles_own_model_or_option_is_refused_until_it_is_given_or_waived(own, tmp_path):
    file, program = tmp_path / "program.json", sg.SelfRefine("question -> answer")
    vars(program.critic).update(own)
    sg.save(program, file)
    saved = file.read_bytes()
    for options in ({}, {"into": sg.SelfRefine("question -> answer")}):
        with pytest.raises(sg.InputError, match=r"critic.*models="):
            sg.load(file, **options)
    assert sg.load(file, models={"critic": (lm := ScriptedModel())}).critic.lm is lm
    for options in ({"into": program}, {"allow_changes": True}):
        sg.save(sg.load(file, **options), file)
        assert file.read_bytes() == saved
