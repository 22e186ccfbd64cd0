"""Field types of every kind, each with a value."""

import dataclasses
import datetime
import decimal
import enum
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import dspy
from pydantic import BaseModel, ConfigDict, Field, HttpUrl
from typing_extensions import TypedDict


class Colour(enum.Enum):
    """A paint."""

    RED = "红"
    BLUE = "blue"


class Cat(BaseModel):
    """A cat."""

    kind: Literal["cat"]
    title: str = Field("Tom", description="its name", max_length=9)
    colour: Colour = Field(Colour.RED, description="its coat")
    toys: list[str] = Field(default_factory=list)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: Literal["dog"]
    born: datetime.date = Field(alias="date of birth")


class Tree(BaseModel):
    value: int
    left: "Tree | None" = None


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0.5


@dataclasses.dataclass
class Line:
    x: float
    slope: float


class Row(TypedDict):
    cells: list[int]


class Pair(NamedTuple):
    key: str
    amount: int


DOG = Dog(kind="dog", **{"date of birth": datetime.date(2020, 1, 2)})

STRICT = [
    (str, "你好"),
    (bool, True),
    (Annotated[int, Field(ge=1, le=5)], 3),
    (Annotated[str, Field(pattern=r"^\d+$")], "12"),
    (float | None, None),
    (Literal["a", 1], 1),
    (Colour, Colour.RED),
    (datetime.datetime, datetime.datetime(2020, 1, 2, 3, 4)),
    (uuid.UUID, uuid.UUID(int=1)),
    (decimal.Decimal, decimal.Decimal("1.5")),
    (HttpUrl, HttpUrl("http://localhost/a")),
    (set[int], {1, 2}),
    (list[Annotated[Cat | Dog, Field(discriminator="kind")]], [Cat(kind="cat"), DOG]),
    (Tree, Tree(value=1, left=Tree(value=2))),
    (Point, Point(1.5)),
    (Row, {"cells": [1]}),
]
LOOSE = [
    (Point | Line, Line(1.5, 2.5)),
    (dict, {"a": [1]}),
    (dict[str, Point], {"p": Point(1.0, 2.5)}),
    (dict[Colour, int], {Colour.BLUE: 1}),
    (tuple[int, str], (1, "a")),
    (Pair, Pair("a", 1)),
    (list[Any], [1, "a"]),
]


def task_of(annotation):
    fields = {"given": (annotation, dspy.InputField()), "wanted": (annotation, dspy.OutputField())}
    return dspy.Signature(fields)
