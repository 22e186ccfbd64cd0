"""The branches of a run. Each has a position and a trace of its own, which its tasks inherit."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import dspy

from stratagem.runtime.core.context import Context, current, using
from stratagem.runtime.core.errors import ApprovalNeeded, BudgetExceededError
from stratagem.runtime.core.journal import Journal
from stratagem.runtime.core.position import Position
from stratagem.runtime.core.writes import WriteLog
from stratagem.runtime.lm.deltas import Deltas

T = TypeVar("T")


@dataclass(eq=False)
class Branch:
    """Steps that become demos only if the branch is kept."""

    _trace: list[Any] = field(default_factory=list)


def opening_context() -> Context:
    """Return a new run's context. A nested run shares its parent's write log and journal."""
    context = next_branch() if current().in_a_pattern else current()
    watcher = context.recorder.pattern_watcher() if context.recorder else context.watcher
    context = context.but(recorder=None, requests=None, watcher=watcher)
    if context.in_a_pattern:
        return context
    journal = context.resumed.journal if context.resumed else Journal()
    return context.but(position=Position(), writes=WriteLog(), journal=journal, resumed=None)


def aside(**changes: Any) -> Context:
    """Return the context of a tool or an evaluator, which has no notes and isn't streamed."""
    stream = current().answer_stream and Deltas((), lambda _: None)
    return current().but(**{"notes": {}, "media": (), "answer_stream": stream} | changes)


def next_branch() -> Context:
    """Return the current context, at the next child position."""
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
    except (BudgetExceededError, ApprovalNeeded):
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.gather(*running, return_exceptions=True)
    return results


def current_path() -> list[Any]:
    """Return the trace of the branch that the caller is in."""
    path: list[Any] = dspy.settings.trace
    return path


def joined(first: list[Any], second: list[Any]) -> list[Any]:
    """Concatenate two traces, without duplicates."""
    return list({id(entry): entry for entry in (*first, *second)}.values())
