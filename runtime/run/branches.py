"""The branches of a run. Each has a position and a trace of its own, which its tasks inherit."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import dspy

from stratagem.runtime.common.errors import BudgetExceededError
from stratagem.runtime.context.context import Context, current, using
from stratagem.runtime.context.position import Position
from stratagem.runtime.context.writes import WriteLog

T = TypeVar("T")


@dataclass(eq=False)
class Branch:
    """Steps that become demos only if the branch is kept."""

    _trace: list[Any] = field(default_factory=list)


def opening_context() -> Context:
    """The context that a run starts in. A nested run shares its parent's write log."""
    context = current()
    if context.in_a_pattern:
        return next_branch()
    return context.but(position=Position(), writes=WriteLog())


def next_branch() -> Context:
    """The present context, at the next position below the present one."""
    context = current()
    return context.but(position=(context.position or Position()).next_child())


def write_log() -> WriteLog:
    log = current().writes
    assert log is not None, "Tools are called inside a run."
    return log


async def side_by_side(work: Sequence[Awaitable[T]], branches: Sequence[Branch]) -> list[T]:
    """Await each in its branch. `Run.gather` tells what a failure does."""

    async def within(awaitable: Awaitable[T], branch: Branch, context: Context) -> T:
        with using(context, trace=branch._trace):
            return await awaitable

    tasks = [
        asyncio.create_task(within(awaitable, branch, next_branch()))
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
    return results


def current_path() -> list[Any]:
    """The trace of the branch that the caller is in."""
    path: list[Any] = dspy.settings.trace
    return path


def joined(first: list[Any], second: list[Any]) -> list[Any]:
    """Two traces as one, with each entry once."""
    return list({id(entry): entry for entry in (*first, *second)}.values())
