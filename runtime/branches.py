"""The tree of branches in a run, which lives in DSPy's settings so that tasks inherit it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import dspy

from stratagem.runtime.tools.writes import WriteLog


@dataclass(eq=False)
class Branch:
    """Steps that become demos only if the branch is kept."""

    _trace: list[Any] = field(default_factory=list)


@dataclass
class Place:
    """A position in the tree of branches. It doesn't depend on which task ran first."""

    name: str = ""
    children: Iterator[int] = field(default_factory=itertools.count)


def opening_settings() -> dict[str, Any]:
    """The DSPy settings that a run starts from. A nested run shares its parent's write log."""
    if dspy.settings.get("stratagem_place") is not None:
        return {"trace": [], "stratagem_place": next_place()}
    return {"trace": [], "stratagem_place": Place(), "stratagem_writes": WriteLog()}


def next_place() -> Place:
    place: Place = dspy.settings.stratagem_place
    return Place(f"{place.name}.{next(place.children)}")


def current_path() -> list[Any]:
    """The trace of the branch that the caller is in."""
    path: list[Any] = dspy.settings.trace
    return path


def joined(first: list[Any], second: list[Any]) -> list[Any]:
    """Two traces as one, with each entry once."""
    return list({id(entry): entry for entry in (*first, *second)}.values())
