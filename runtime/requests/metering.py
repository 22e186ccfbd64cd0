"""Making any DSPy model answer to the budget.

DSPy has no hook that can refuse a request. So inside a budget, models and adapters are replaced
by twins: shallow copies whose class also inherits one of the mixins below. The originals are
not changed, and a twin shares its original's history, cache entries and connections.
"""

import copy
import functools
import time
import zlib
from asyncio import sleep, to_thread
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any, TypeVar

import dspy
from dspy.utils.exceptions import AdapterParseError

from stratagem.runtime.adapter.lean import CUT_OFF, unusable
from stratagem.runtime.common.errors import ReplyError
from stratagem.runtime.common.loops import in_thread, off_loop
from stratagem.runtime.context.ledger import Ledger
from stratagem.runtime.requests.notes import with_notes
from stratagem.runtime.requests.pipeline import Attempts
from stratagem.runtime.requests.retention import uncached_if_unusable
from stratagem.runtime.requests.streaming import streamed

T = TypeVar("T")

SAMPLING_TEMPERATURE = 0.7


class MeteredLM(dspy.BaseLM):
    """Admits, retries and charges each request."""

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        attempts = Attempts(self, prompt, options, asynchronous=False)
        if (stored := attempts.replayed()) is not None:
            return stored
        while True:
            with attempts.next(cached=attempts.is_cached()) as lm:
                send = functools.partial(super(MeteredLM, lm).__call__, prompt, **attempts.options)
                if (seconds := attempts.ledger.seconds_left) is None:
                    return attempts.got(send())
                if not wait([reply := in_thread(send)], seconds).done:
                    raise attempts.ledger.out_of_time()
                return attempts.got(reply.result())
            time.sleep(attempts.delay)

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        if self._is_sync_only():
            return await off_loop(lambda: self(prompt, **options))
        attempts = Attempts(self, prompt, options, asynchronous=True)
        if (stored := attempts.replayed()) is not None:
            return stored
        while True:
            cached = attempts.may_be_cached and await to_thread(attempts.is_cached)
            with attempts.next(cached=cached) as lm:
                async with attempts.ledger.on_time():
                    with streamed(lm):
                        reply = await super(MeteredLM, lm).acall(prompt, **attempts.options)
                return attempts.got(reply)
            await sleep(attempts.delay)

    def _is_sync_only(self) -> bool:
        rest: Any = super()
        if rest.acall.__func__ is not dspy.BaseLM.acall:
            return False
        overrides_call = rest.__call__.__func__ is not dspy.BaseLM.__call__
        return overrides_call or not (self.async_engine or isinstance(self.engine, str))


class _MeteredAdapter:
    """Meters the model that a predictor brings along, keeps samples distinct, and adds notes."""

    def __call__(
        self, lm: Any, lm_kwargs: dict[str, Any], signature: Any, demos: Any, inputs: Any
    ) -> Any:
        rest: Any = super()
        shown, inputs = with_notes(signature, inputs)
        with uncached_if_unusable(), _whole_reply(signature):
            return rest.__call__(metered(lm), _for_sample(lm, lm_kwargs), shown, demos, inputs)

    async def acall(
        self, lm: Any, lm_kwargs: dict[str, Any], signature: Any, demos: Any, inputs: Any
    ) -> Any:
        rest: Any = super()
        shown, inputs = with_notes(signature, inputs)
        with uncached_if_unusable(), _whole_reply(signature):
            return await rest.acall(metered(lm), _for_sample(lm, lm_kwargs), shown, demos, inputs)


@contextmanager
def _whole_reply(signature: Any) -> Iterator[None]:
    """Inside a pattern, refuse a reply that is cut off, which DSPy's adapters would mend."""
    if dspy.settings.get("stratagem_place") is None:
        yield
        return
    try:
        with dspy.context(stratagem_ledger=(ledger := Ledger())):
            yield
    except AdapterParseError as error:
        if isinstance(error, ReplyError):
            error.signature = signature  # Without notes: DSPy's optimizers find the role by it.
            raise
        problem = CUT_OFF if ledger.cut_off else f"{error.adapter_name} can't read it"
        raise unusable(signature, problem, error.lm_response) from error
    if ledger.cut_off:
        raise unusable(signature, CUT_OFF)


def metered(lm: dspy.BaseLM) -> dspy.BaseLM:
    return _twin(lm, MeteredLM)


def metered_adapter(adapter: dspy.Adapter | None) -> dspy.Adapter:
    return _STOCK_ADAPTER if adapter is None else _twin(adapter, _MeteredAdapter)


def chosen_adapter() -> dspy.Adapter | None:
    """The adapter that the user has set, if any."""
    adapter: dspy.Adapter | None = dspy.settings.adapter
    return None if adapter is _STOCK_ADAPTER else adapter


def _for_sample(lm: dspy.BaseLM, options: dict[str, Any]) -> dict[str, Any]:
    """Inside `Run.sample`, options that neither the cache nor the model answers twice alike."""
    sample = dspy.settings.get("stratagem_sample")
    if not sample:
        return options
    merged = {**lm.kwargs, **options}
    options = {**options, "rollout_id": f"{merged.get('rollout_id')}/{sample}"}
    # DSPy marks by this key the reasoning models, which always sample and take no temperature.
    if not merged.get("temperature") and "max_completion_tokens" not in lm.kwargs:
        options["temperature"] = SAMPLING_TEMPERATURE
    if merged.get("seed") is not None:
        options["seed"] = zlib.crc32(f"{merged['seed']}/{sample}".encode()) >> 1
    return options


def _twin(original: T, mixin: type) -> T:
    if isinstance(original, mixin):
        return original
    twin = copy.copy(original)
    twin.__class__ = _mixed(mixin, type(original))  # type: ignore[arg-type]
    return twin


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    # DSPy goes by the class's name, in stream listeners and in saved state.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    bases = (mixin,) if issubclass(mixin, base) else (mixin, base)
    return type(base.__name__, bases, names)


_STOCK_ADAPTER = _twin(dspy.XMLAdapter(use_native_function_calling=True), _MeteredAdapter)
