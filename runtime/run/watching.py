"""Passing steps to whoever watches a run, as they happen."""

import asyncio
import contextvars
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import dspy

from stratagem.runtime.common.calling import call_module
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.loops import in_background
from stratagem.runtime.common.record import Step
from stratagem.runtime.context.context import current, using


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


def watch(program: dspy.Module, /, **inputs: Any) -> "Watch":
    """Run a program and yield its steps as they end, under `for` or `async for`.

        steps = watch(agent, question="...")
        for step in steps:
            print(step.role)
        print(steps.result.answer)

    Steps of nested patterns come too, with `within` set. Leaving the loop cancels the run.
    """
    return Watch(program, inputs)


class Watch:
    def __init__(self, program: dspy.Module, inputs: dict[str, Any]) -> None:
        self._program = program
        self._inputs = inputs
        self._context = contextvars.copy_context()
        self._started = False
        self._result: dspy.Prediction | None = None

    @property
    def result(self) -> Any:
        """The program's prediction, once all steps have been taken."""
        if self._result is None:
            raise InputError("There is no result yet. Loop over the steps to their end first.")
        return self._result

    def __iter__(self) -> Iterator[Step]:
        steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()

        async def drive() -> None:
            await self._start(steps.put)

        with in_background(drive()) as ended:
            ended.add_done_callback(lambda _: steps.put(None))
            yield from iter(steps.get, None)
            ended.result()

    async def __aiter__(self) -> AsyncIterator[Step]:
        steps: asyncio.Queue[Step | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(step: Step | None) -> None:  # A synchronous module reports from its own thread.
            loop.call_soon_threadsafe(steps.put_nowait, step)

        task = self._start(put)
        task.add_done_callback(lambda _: put(None))
        try:
            while step := await steps.get():
                yield step
            await task
        finally:
            task.cancel()

    def _start(self, watcher: Callable[[Step], None]) -> asyncio.Task[None]:
        if self._started:
            raise InputError("This run has been watched. Call watch again to make another.")
        self._started = True

        async def run() -> None:
            with using(current().but(watcher=watcher)):
                self._result = await call_module(self._program, self._inputs)

        return asyncio.create_task(run(), context=self._context.copy())
