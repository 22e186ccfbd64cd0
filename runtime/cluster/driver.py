"""The driver's side: it hands runs to workers, and makes their requests to the models.

So the keys, the budget, the pace and the store are in one process, and work as they do without a
cluster. Only an embedded model runs on the workers, once the driver has admitted its request.
"""

import asyncio
import copy
import itertools
import threading
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import cachetools
import distributed
import dspy

from stratagem.runtime.bridge.converters import build_request
from stratagem.runtime.bridge.mixins import with_async_engine, without_mixin
from stratagem.runtime.budget import spending
from stratagem.runtime.cluster import messages, worker
from stratagem.runtime.core.context import current
from stratagem.runtime.core.errors import InputError, StratagemError
from stratagem.runtime.core.loops import in_thread, off_loop
from stratagem.runtime.lm.metering import chosen_adapter, metered
from stratagem.runtime.lm.pipeline import Relayed

T = TypeVar("T")

_SECONDS_FOR_A_WORKER = 60
_PROGRAMS_KEPT = 32
_STOCK_OPTIONS = ("temperature", "max_tokens", "max_completion_tokens", "seed", "n", "rollout_id")
_ATTRIBUTES = ("model_type", "embedded", "prices", "server_id", "concurrency")


class Cluster:
    """One search's, evaluation's or batch's use of a Dask client. Close it afterwards."""

    def __init__(self, client: Any) -> None:
        try:
            client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
        except TimeoutError:
            raise InputError("The cluster has no worker. Start one with: dask worker URL") from None
        self.threads: list[int] = list(client.nthreads().values())
        self.client = client
        self.models: list[dspy.BaseLM] = []
        self._facts: dict[object, messages.ModelFacts] = {}
        self._shared: Any = cachetools.LRUCache(_PROGRAMS_KEPT)
        self._numbers = itertools.count()
        self._runs: dict[int, Callable[[Any], object]] = {}
        self._lock = threading.Lock()
        self._inbox = distributed.Queue(client=client)
        self._reader = in_thread(self._read)

    def close(self) -> None:
        with suppress(Exception):  # The scheduler may be gone.
            self._inbox.put(None)
            self._reader.result(timeout=5)
            self._inbox.close()
        self._shared.clear()

    async def run(self, work: Callable[..., Awaitable[T]], shared: tuple[Any, ...], *own: Any) -> T:
        """`await work(*shared, *own)` on a worker. What is `shared` is sent to it only once."""
        number, context = next(self._numbers), current()
        adapter = chosen_adapter()
        settings = {
            "lm": dspy.settings.lm,
            "rm": dspy.settings.rm,
            "adapter": adapter and without_mixin(adapter),
        }
        ours = {name: getattr(context, name) for name in ("sample", "provided", "notes")}
        task = messages.Task(number, self._inbox.name, work, own, settings, ours)
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def tell(event: Any) -> None:
            with suppress(RuntimeError):  # Its loop has closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._runs[number] = tell
        key = f"stratagem-run-{uuid.uuid4().hex}"
        future = self.client.submit(worker.run, self.pack(task), self._sent(shared), key=key)
        in_thread(future.result).add_done_callback(tell)
        attempt = None
        try:
            while isinstance(event := await events.get(), list):
                queue, question_number, question = event
                if attempt is None or attempt.queue_name != queue:
                    if attempt:  # Dask has begun the run anew, since its worker was lost.
                        await attempt.abandon()
                    attempt = _Attempt(self, queue)
                attempt.take(question_number, self.unpack(question))
            result: T = self._result_of(event)
            return result
        finally:
            del self._runs[number]
            future.release()
            if attempt:
                await attempt.close()

    def pack(self, value: Any) -> bytes:
        try:
            return messages.pack(value, self._facts_of)
        except Exception as error:
            raise InputError(
                f"The program, a tool or the metric can't be sent to a worker: {error}. "
                "Open such a thing inside the function that uses it."
            ) from error

    def unpack(self, content: bytes) -> Any:
        return messages.unpack(content, lambda facts: self.models[facts.number])

    def _result_of(self, done: Any) -> Any:
        try:
            result = self.unpack(done.result())
        except Exception as error:
            raise StratagemError(f"The cluster failed to make a run: {error!r}") from error
        if isinstance(result, Exception):
            raise result
        return result

    def _sent(self, shared: tuple[Any, ...]) -> Any:
        """As a task's result, which Dask makes again if the workers that have it are lost."""
        if (key := tuple(map(id, shared))) not in self._shared:
            name = f"stratagem-program-{uuid.uuid4().hex}"
            self._shared[key] = shared, self.client.submit(bytes, self.pack(shared), key=name)
        return self._shared[key][1]

    def _facts_of(self, lm: dspy.BaseLM) -> messages.ModelFacts:
        is_stock = isinstance(lm.engine, str)  # Any other of its options may be a secret.
        options = {k: v for k, v in lm.kwargs.items() if k in _STOCK_OPTIONS or not is_stock}
        # A model's metered copies share its options, and the copies of a program have equal ones.
        key = lm.model, id(lm.engine) if lm.engine else id(lm.history), repr(lm.kwargs), lm.cache
        with self._lock:
            if key not in self._facts:
                self._facts[key] = messages.ModelFacts(
                    number=len(self.models),
                    name=lm.model,
                    options=options,
                    capabilities={name: getattr(lm, name) for name in messages.CAPABILITIES},
                    attributes={k: getattr(lm, k) for k in _ATTRIBUTES if hasattr(lm, k)},
                    is_stock=is_stock,
                )
                self.models.append(lm)
            return self._facts[key]

    def _read(self) -> None:
        while (message := self._inbox.get()) is not None:
            if tell := self._runs.get(message[0]):
                tell(list(message[1:]))


class _Attempt:
    """Answers the questions of one worker's attempt at a run, in the caller's context."""

    def __init__(self, cluster: Cluster, queue_name: str) -> None:
        self.queue_name = queue_name
        self._cluster = cluster
        self._queue = in_thread(lambda: distributed.Queue(queue_name, client=cluster.client))
        self._answering: list[asyncio.Task[None]] = []
        self._completing: dict[int, asyncio.Future[Any]] = {}

    def take(self, number: int, question: Any) -> None:
        if isinstance(question, messages.Completed):
            if not (waiting := self._completing.pop(number)).done():
                waiting.set_result(question.outcome)
        else:
            self._answering.append(asyncio.create_task(self._answer(number, question)))

    async def abandon(self) -> None:
        await self.close()
        if replies := current().stored_replies:
            replies.restart()

    async def close(self) -> None:
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)
        self._queue.add_done_callback(lambda opened: opened.exception() or opened.result().close())

    async def complete(self, number: int, lm: Any, request: Any) -> Any:
        self._completing[number] = outcome = asyncio.get_running_loop().create_future()
        await self._send(number, self._cluster.pack(messages.Complete(lm.opened_with, request)))
        if isinstance(response := await outcome, Exception):
            raise response
        return response

    async def _answer(self, number: int, question: messages.Call | messages.Build) -> None:
        lm = self._cluster.models[question.model]
        try:
            if isinstance(question, messages.Build):
                answer = self._cluster.pack(build_request(lm, question.prompt, question.options))
            else:
                answer = self._cluster.pack(await self._call(number, lm, question))
        except Exception as error:
            answer = self._cluster.pack(error)
        await self._send(number, answer)

    async def _call(self, number: int, lm: Any, call: messages.Call) -> Relayed:
        if getattr(lm, "embedded", False):
            engine = copy.copy(lm.async_engine)
            engine.complete = lambda request: self.complete(number, lm, request)
            lm = with_async_engine(lm, engine)
        with spending(call.limits, disable_history=True) as ledger:
            try:
                value = await metered(lm).acall(call.prompt, **call.options)
            except (dspy.LMError, StratagemError) as error:
                value = error
        return Relayed(value, ledger.usage, ledger.uncached, ledger.cut_off)

    async def _send(self, number: int, answer: bytes) -> None:
        await off_loop(lambda: self._queue.result().put([number, answer]))
