"""Passing steps and text to whoever watches a run, as they happen."""

import asyncio
import contextvars
import queue
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Generic, TypeVar

import dspy

from stratagem.runtime.budget import spending
from stratagem.runtime.core.calling import call_module
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.loops import in_background
from stratagem.runtime.core.record import Step, Usage
from stratagem.runtime.core.task import signature_of
from stratagem.runtime.lm.deltas import Delta, Deltas

Event = TypeVar("Event")
P = TypeVar("P", bound=dspy.Prediction)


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
    return Watch(lambda _: call_module(program, inputs))


def stream(program: dspy.Module, /, **inputs: Any) -> "Watch[Step | Delta]":
    """As `watch`, and among the steps yield each output's text as it is written.

        events = stream(agent, message="...")
        for event in events:
            if isinstance(event, Delta):
                print(event.text, end="")

    Since its last `restart`, a field's pieces add up to its final value. An output that is no
    text comes whole, as JSON, at the end.
    """
    fields = signature_of(program).output_fields
    return Watch(lambda send: streamed(lambda: call_module(program, inputs), fields, send))


async def streamed(
    call: Callable[[], Awaitable[P]], fields: Collection[str], send: Callable[[Delta], None]
) -> P:
    deltas = Deltas(fields, send)
    with using(current().but(answer_stream=deltas)):
        prediction = await call()
    deltas.finish(dict(prediction))
    return prediction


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
        """The program's prediction, once all steps have been taken."""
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
