"""The worker, which runs one example and sends each model request to the driver."""

import functools
import itertools
import json
import threading
from concurrent.futures import wait
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import distributed
import dspy

from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.cluster import messages
from stratagem.runtime.core.context import Context, using
from stratagem.runtime.core.errors import InputError, StratagemError
from stratagem.runtime.core.ledger import Limits
from stratagem.runtime.core.loops import in_thread, run_sync
from stratagem.runtime.lm import pipeline
from stratagem.runtime.lm.metering import MeteredLM
from stratagem.runtime.local.local import local

POLL_SECONDS = 1


def run(packed_task: bytes, packed_shared: bytes) -> bytes:
    """Run a task. An error is returned, since Dask would log the arguments if it were raised."""
    try:
        task: messages.Task = _unpack(packed_task)
        shared = _unpack_once(packed_shared)
    except Exception as error:
        problem = f"A worker can't load the program, its tools or the metric: {error!r}."
        return _pack(InputError(f"{problem} Install the same code on every worker."))
    with (
        closing(_Channel(task)) as channel,
        using(Context(**task.context), **task.settings, driver=channel),
    ):
        try:
            return _pack(run_sync(task.work(*shared, *task.arguments)))
        except Exception as error:
            return _pack(error)


class _Channel:
    """A channel to the driver: its shared queue for requests, and our own for responses."""

    def __init__(self, task: messages.Task) -> None:
        self._task = task
        self._worker = distributed.get_worker()
        self._key = self._worker.get_current_task()
        self._inbox: Any = None
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._responses: dict[int, bytes] = {}

    def ask(self, message: Any) -> Any:
        number = next(self._numbers)
        while isinstance(response := self._exchange(number, message), messages.Complete):
            try:
                model = _embedded(json.dumps(response.opened_with))
                message = messages.Completed(model.engine.complete(response.request))
            except Exception as error:
                message = messages.Completed(error)
        if isinstance(response, Exception):
            raise response
        return response

    def close(self) -> None:
        if self._inbox:
            self._inbox.close()
            self._own.close()

    def _exchange(self, number: int, message: Any) -> Any:
        """Send a message and await its response. Any waiting branch may read another's."""
        with _opening:
            if self._inbox is None:
                self._own = distributed.Queue(client=self._worker.client)
                self._inbox = distributed.Queue(self._task.inbox, client=self._worker.client)
        self._inbox.put([self._task.number, self._own.name, number, _pack(message)])
        while number not in self._responses:
            with self._lock:
                if number not in self._responses:
                    self._read()
        return _unpack(self._responses.pop(number))

    def _read(self) -> None:
        arrival = in_thread(self._own.get)  # The scheduler would log each timeout as an error.
        while not wait([arrival], POLL_SECONDS).done:
            # Dask cancels the tasks of a driver that has died, but can't end their threads.
            task = self._worker.state.tasks.get(self._key)
            if task is None or task.state == "cancelled":
                self._own.put(None)
                raise InputError("The driver has cancelled this run.")
        number, response = arrival.result()
        self._responses[number] = response


class _RemoteModel(MeteredLM):
    def __init__(self, info: messages.ModelInfo) -> None:
        engine = SimpleNamespace(complete=_unavailable, is_stock=info.is_stock, **info.capabilities)
        super().__init__(info.name, cache=False, engine=engine)
        self.info = info
        self.kwargs = dict(info.options)
        for name, value in info.attributes.items():
            setattr(self, name, value)
        if info.is_stock:
            self._build_adapter_request = self._build  # The hook that DSPy has for proxies.

    def _intercept(self, call: ModelCall) -> Any:
        return pipeline.relay(call, self._ask)

    def _is_sync_only(self) -> bool:
        return True

    def _ask(self, call: ModelCall, limits: Limits) -> pipeline.Relayed:
        message = messages.Call(
            self.info.number, call.prompt, self._overrides() | call.options, limits
        )
        response: pipeline.Relayed = dspy.settings.driver.ask(message)
        return response

    def _build(self, prompt: Any, options: dict[str, Any] | None) -> Any:
        return dspy.settings.driver.ask(messages.Build(self.info.number, prompt, options))

    def _overrides(self) -> dict[str, Any]:
        """Return the options that the program has overridden on its copy of the model."""
        return {k: v for k, v in self.kwargs.items() if v != self.info.options.get(k)}


def _unavailable(request: Any) -> Any:
    raise StratagemError("On a worker, call the model itself and not its engine.")


def _pack(value: Any) -> bytes:
    try:
        return messages.pack(value, lambda model: model.info)
    except Exception as error:
        return _pack(InputError(f"A worker's result can't be sent to the driver: {error!r}."))


def _unpack(content: bytes) -> Any:
    return messages.unpack(content, _RemoteModel)


_unpack_once = functools.lru_cache(maxsize=16)(_unpack)
_opening = threading.Lock()


@functools.lru_cache(maxsize=4)
def _embedded(opened_with: str) -> dspy.LM:
    return local(**json.loads(opened_with))
