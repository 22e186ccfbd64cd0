"""The tree of branches in a run, which lives in DSPy's settings so that tasks inherit it."""

import asyncio
import itertools
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import dspy

from stratagem.runtime.common.errors import BudgetExceededError
from stratagem.runtime.context.writes import WriteLog

T = TypeVar("T")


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


async def side_by_side(work: Sequence[Awaitable[T]]) -> tuple[list[T], list[Branch]]:
    """Await each in a branch of its own. `Run.gather` tells what a failure does."""
    branches = [Branch() for _ in work]

    async def within(awaitable: Awaitable[T], branch: Branch, place: Place) -> T:
        with dspy.context(trace=branch._trace, stratagem_place=place):
            return await awaitable

    tasks = [
        asyncio.create_task(within(awaitable, branch, next_place()))
        for awaitable, branch in zip(work, branches, strict=True)
    ]
    try:
        results = await asyncio.gather(*tasks)
    except BudgetExceededError:
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return results, branches


def current_path() -> list[Any]:
    """The trace of the branch that the caller is in."""
    path: list[Any] = dspy.settings.trace
    return path


def joined(first: list[Any], second: list[Any]) -> list[Any]:
    """Two traces as one, with each entry once."""
    return list({id(entry): entry for entry in (*first, *second)}.values())
