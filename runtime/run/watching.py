"""Passing steps and text to whoever watches a run, as they happen."""

import asyncio
import contextvars
import queue
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Generic, TypeVar

import dspy

from stratagem.runtime.budget import spending
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.loops import in_background
from stratagem.runtime.core.record import Result, Step, Usage, result
from stratagem.runtime.core.recorder import outputs_of
from stratagem.runtime.lm.deltas import Delta
from stratagem.runtime.run.program import run_program

Event = TypeVar("Event")


def announce(step: Step) -> None:
    if watcher := current().watcher:
        watcher(step)


def inside(role: str) -> AbstractContextManager[Any]:
    """Mark the block's steps as nested in this role or tool."""
    context = current()
    if not (outer := context.watcher):
        return nullcontext()

    def watcher(step: Step) -> None:
        outer(replace(step, within=(role, *step.within)))

    return using(context.but(watcher=watcher))


def watch(program: dspy.Module, /, **inputs: Any) -> "Watch[Step]":
    """Run a program and yield its steps as they end, under `for` or `async for`.

        steps = watch(agent, question="...")
        for step in steps:
            print(step.role)
        print(steps.result.answer)

    Steps of nested patterns come too, with `within` set. Leaving the loop cancels the run.
    """
    return Watch(lambda _: _result(program, inputs))


def stream(program: dspy.Module, /, **inputs: Any) -> "Watch[Step | Delta]":
    """Yield steps as `watch` does, and among them each output's text as it is written.

        events = stream(agent, message="...")
        for event in events:
            if isinstance(event, Delta):
                print(event.text, end="")

    Since its last `restart`, a field's pieces add up to its final value. An output that is no
    text comes whole, as JSON, at the end.
    """
    return Watch(lambda send: _result(program, inputs, send))


async def _result(
    program: dspy.Module, inputs: dict[str, Any], on_delta: Callable[[Delta], None] | None = None
) -> Result:
    returned, run = await run_program(program, inputs, on_delta=on_delta)
    return result(outputs_of(returned), run)


class Watch(Generic[Event]):
    """A run that starts when it is iterated over.

    Args:
        run: Makes the call, given a function for sending events other than steps.
    """

    def __init__(self, run: Callable[[Callable[[Any], None]], Awaitable[dspy.Prediction]]) -> None:
        self._run = run
        self._context = contextvars.copy_context()
        self._started = False
        self._ledger = Ledger(None)
        self._result: dspy.Prediction | None = None

    @property
    def result(self) -> Any:
        """The program's outputs and their `run`, once all steps have been taken."""
        if self._result is None:
            raise InputError("There is no result yet. Loop over the steps to their end first.")
        return self._result

    @property
    def usage(self) -> Usage:
        """What the run has spent so far, also if the loop was left early."""
        return self._ledger.usage

    def __iter__(self) -> Iterator[Event]:
        events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()

        async def drive() -> None:
            await self._start(events.put)

        with in_background(drive()) as ended:
            ended.add_done_callback(lambda _: events.put(None))
            yield from iter(events.get, None)
            ended.result()

    async def __aiter__(self) -> AsyncIterator[Event]:
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(event: Event | None) -> None:  # A synchronous module reports from its own thread.
            loop.call_soon_threadsafe(events.put_nowait, event)

        task = self._start(put)
        task.add_done_callback(lambda _: put(None))
        try:
            while (event := await events.get()) is not None:
                yield event
            await task
        finally:
            task.cancel()

    def _start(self, send: Callable[[Any], None]) -> asyncio.Task[None]:
        if self._started:
            raise InputError("This run has been watched. Call watch again to make another.")
        self._started = True

        async def run() -> None:
            with spending(context=current().but(watcher=send)) as self._ledger:
                self._result = await self._run(send)

        return asyncio.create_task(run(), context=self._context.copy())
