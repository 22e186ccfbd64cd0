"""A worker's side: it runs one example, and asks the driver for each reply."""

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

_SECONDS_BETWEEN_LOOKS = 1


def run(packed_task: bytes, packed_shared: bytes) -> bytes:
    """What Dask calls. An error is returned, not raised, since Dask would log the arguments."""
    try:
        task: messages.Task = _unpack(packed_task)
        shared = _unpack_once(packed_shared)
    except Exception as error:
        problem = f"A worker can't load the program, its tools or the metric: {error!r}."
        return _pack(InputError(f"{problem} Install the same code on every worker."))
    with closing(_Line(task)) as line, using(Context(**task.context), **task.settings, driver=line):
        try:
            return _pack(run_sync(task.work(*shared, *task.arguments)))
        except Exception as error:
            return _pack(error)


class _Line:
    """Two of the scheduler's queues: the driver's for all questions, and one for our answers."""

    def __init__(self, task: messages.Task) -> None:
        self._task = task
        self._worker = distributed.get_worker()
        self._key = self._worker.get_current_task()
        self._inbox: Any = None
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._answers: dict[int, bytes] = {}

    def ask(self, question: Any) -> Any:
        number = next(self._numbers)
        while isinstance(answer := self._exchange(number, question), messages.Complete):
            try:
                model = _embedded(json.dumps(answer.opened_with))
                question = messages.Completed(model.engine.complete(answer.request))
            except Exception as error:
                question = messages.Completed(error)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._inbox:
            self._inbox.close()
            self._own.close()

    def _exchange(self, number: int, question: Any) -> Any:
        """A run's branches ask at once. Whichever reads an answer files it for its owner."""
        with _opening:
            if self._inbox is None:
                self._own = distributed.Queue(client=self._worker.client)
                self._inbox = distributed.Queue(self._task.inbox, client=self._worker.client)
        self._inbox.put([self._task.number, self._own.name, number, _pack(question)])
        while number not in self._answers:
            with self._lock:
                if number not in self._answers:
                    self._read()
        return _unpack(self._answers.pop(number))

    def _read(self) -> None:
        arrival = in_thread(self._own.get)  # The scheduler would log each timeout as an error.
        while not wait([arrival], _SECONDS_BETWEEN_LOOKS).done:
            # Dask cancels the tasks of a driver that has died, but can't end their threads.
            task = self._worker.state.tasks.get(self._key)
            if task is None or task.state == "cancelled":
                self._own.put(None)
                raise InputError("The driver no longer wants this run.")
        number, answer = arrival.result()
        self._answers[number] = answer


class _RemoteModel(MeteredLM):
    def __init__(self, facts: messages.ModelFacts) -> None:
        engine = SimpleNamespace(complete=_never, is_stock=facts.is_stock, **facts.capabilities)
        super().__init__(facts.name, cache=False, engine=engine)
        self.facts = facts
        self.kwargs = dict(facts.options)
        for name, value in facts.attributes.items():
            setattr(self, name, value)
        if facts.is_stock:
            self._build_adapter_request = self._build  # The hook that DSPy has for proxies.

    def _intercept(self, call: ModelCall) -> Any:
        return pipeline.relay(call, self._ask)

    def _is_sync_only(self) -> bool:
        return True

    def _ask(self, call: ModelCall, limits: Limits) -> pipeline.Relayed:
        question = messages.Call(
            self.facts.number, call.prompt, self._changed() | call.options, limits
        )
        answer: pipeline.Relayed = dspy.settings.driver.ask(question)
        return answer

    def _build(self, prompt: Any, options: dict[str, Any] | None) -> Any:
        return dspy.settings.driver.ask(messages.Build(self.facts.number, prompt, options))

    def _changed(self) -> dict[str, Any]:
        """The options that a program has given to its own copy of the model."""
        return {k: v for k, v in self.kwargs.items() if v != self.facts.options.get(k)}


def _never(request: Any) -> Any:
    raise StratagemError("On a worker, call the model itself and not its engine.")


def _pack(value: Any) -> bytes:
    try:
        return messages.pack(value, lambda model: model.facts)
    except Exception as error:
        return _pack(InputError(f"A worker's result can't be sent to the driver: {error!r}."))


def _unpack(content: bytes) -> Any:
    return messages.unpack(content, _RemoteModel)


_unpack_once = functools.lru_cache(maxsize=16)(_unpack)
_opening = threading.Lock()


@functools.lru_cache(maxsize=4)
def _embedded(opened_with: str) -> dspy.LM:
    return local(**json.loads(opened_with))
