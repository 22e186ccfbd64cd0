"""The driver, which submits runs to workers and makes their model requests.

API keys, the budget, the rate limiter and the response cache thus stay in one process. Only an
embedded model runs on the workers, once the driver has admitted its request.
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

WORKER_TIMEOUT = 60
MAX_CACHED_PROGRAMS = 32
_STOCK_OPTIONS = ("temperature", "max_tokens", "max_completion_tokens", "seed", "n", "rollout_id")
_ATTRIBUTES = ("model_type", "embedded", "prices", "server_id", "concurrency")


class Cluster:
    """A session on a Dask client, for one search, evaluation or batch. Close it after use."""

    def __init__(self, client: Any) -> None:
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
        except TimeoutError:
            raise InputError("The cluster has no worker. Start one with: dask worker URL") from None
        self.threads: list[int] = list(client.nthreads().values())
        self.client = client
        self.models: list[dspy.BaseLM] = []
        self._infos: dict[object, messages.ModelInfo] = {}
        self._shared: Any = cachetools.LRUCache(MAX_CACHED_PROGRAMS)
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
        """Await `work(*shared, *own)` on a worker. `shared` is sent to the cluster only once."""
        number, context = next(self._numbers), current()
        adapter = chosen_adapter()
        settings = {
            "lm": dspy.settings.lm,
            "rm": dspy.settings.rm,
            "adapter": adapter and without_mixin(adapter),
        }
        ours = {
            name: getattr(context, name) for name in ("sample", "provided", "notes", "held_out")
        }
        task = messages.Task(number, self._inbox.name, work, own, settings, ours)
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def notify(event: Any) -> None:
            with suppress(RuntimeError):  # Its loop has closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._runs[number] = notify
        key = f"stratagem-run-{uuid.uuid4().hex}"
        future = self.client.submit(
            worker.run, self.pack(task), self._shared_future(shared), key=key
        )
        in_thread(future.result).add_done_callback(notify)
        attempt = None
        try:
            while isinstance(event := await events.get(), list):
                queue, message_number, message = event
                if attempt is None or attempt.queue_name != queue:
                    if attempt:  # Dask has restarted the run after losing its worker.
                        await attempt.abandon()
                    attempt = _Attempt(self, queue)
                attempt.receive(message_number, self.unpack(message))
            result: T = self._result_of(event)
            return result
        finally:
            del self._runs[number]
            future.release()
            if attempt:
                await attempt.close()

    def pack(self, value: Any) -> bytes:
        try:
            return messages.pack(value, self._model_info)
        except Exception as error:
            raise InputError(
                f"The program, a tool or the metric can't be sent to a worker: {error}. "
                "Open such a thing inside the function that uses it."
            ) from error

    def unpack(self, content: bytes) -> Any:
        return messages.unpack(content, lambda info: self.models[info.number])

    def _result_of(self, done: Any) -> Any:
        try:
            result = self.unpack(done.result())
        except Exception as error:
            raise StratagemError(f"A run failed on the cluster: {error!r}") from error
        if isinstance(result, Exception):
            raise result
        return result

    def _shared_future(self, shared: tuple[Any, ...]) -> Any:
        """Return a future of the shared values, which Dask recomputes if its workers are lost."""
        if (key := tuple(map(id, shared))) not in self._shared:
            name = f"stratagem-program-{uuid.uuid4().hex}"
            self._shared[key] = shared, self.client.submit(bytes, self.pack(shared), key=name)
        return self._shared[key][1]

    def _model_info(self, lm: dspy.BaseLM) -> messages.ModelInfo:
        is_stock = isinstance(lm.engine, str)  # Any other of its options may be a secret.
        options = {k: v for k, v in lm.kwargs.items() if k in _STOCK_OPTIONS or not is_stock}
        # A model's metered copies share its options, and the copies of a program have equal ones.
        key = lm.model, id(lm.engine) if lm.engine else id(lm.history), repr(lm.kwargs), lm.cache
        with self._lock:
            if key not in self._infos:
                self._infos[key] = messages.ModelInfo(
                    number=len(self.models),
                    name=lm.model,
                    options=options,
                    capabilities={name: getattr(lm, name) for name in messages.CAPABILITIES},
                    attributes={k: getattr(lm, k) for k in _ATTRIBUTES if hasattr(lm, k)},
                    is_stock=is_stock,
                )
                self.models.append(lm)
            return self._infos[key]

    def _read(self) -> None:
        while (message := self._inbox.get()) is not None:
            if notify := self._runs.get(message[0]):
                notify(list(message[1:]))


class _Attempt:
    """Serves the requests of one worker's attempt at a run, in the caller's context."""

    def __init__(self, cluster: Cluster, queue_name: str) -> None:
        self.queue_name = queue_name
        self._cluster = cluster
        self._queue = in_thread(lambda: distributed.Queue(queue_name, client=cluster.client))
        self._handlers: list[asyncio.Task[None]] = []
        self._completing: dict[int, asyncio.Future[Any]] = {}

    def receive(self, number: int, message: Any) -> None:
        if isinstance(message, messages.Completed):
            if not (waiting := self._completing.pop(number)).done():
                waiting.set_result(message.outcome)
        else:
            self._handlers.append(asyncio.create_task(self._handle(number, message)))

    async def abandon(self) -> None:
        await self.close()
        if replies := current().stored_replies:
            replies.restart()

    async def close(self) -> None:
        for task in self._handlers:
            task.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)
        self._queue.add_done_callback(lambda opened: opened.exception() or opened.result().close())

    async def complete(self, number: int, lm: Any, request: Any) -> Any:
        self._completing[number] = outcome = asyncio.get_running_loop().create_future()
        await self._send(number, self._cluster.pack(messages.Complete(lm.opened_with, request)))
        if isinstance(response := await outcome, Exception):
            raise response
        return response

    async def _handle(self, number: int, message: messages.Call | messages.Build) -> None:
        lm = self._cluster.models[message.model]
        try:
            if isinstance(message, messages.Build):
                response_bytes = self._cluster.pack(
                    build_request(lm, message.prompt, message.options)
                )
            else:
                response_bytes = self._cluster.pack(await self._call(number, lm, message))
        except Exception as error:
            response_bytes = self._cluster.pack(error)
        await self._send(number, response_bytes)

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

    async def _send(self, number: int, response_bytes: bytes) -> None:
        await off_loop(lambda: self._queue.result().put([number, response_bytes]))
