"""Getting between DSPy and any model or adapter.

DSPy has no hook that can refuse a request. So we work on shallow copies whose class also inherits
one of these mixins. The originals are not changed, and a copy shares its original's history,
cache entries and connections. `requests/metering.py` says what the mixins do with a call.
"""

import copy
import functools
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import dspy

from stratagem.runtime.bridge.calls import ModelCall

T = TypeVar("T")


class InterceptedLM(dspy.BaseLM):
    """A model that hands each call to a subclass instead of sending it."""

    def _intercept(self, call: ModelCall) -> Any:
        raise NotImplementedError

    async def _intercept_async(self, call: ModelCall) -> Any:
        raise NotImplementedError

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        return self._intercept(ModelCall(self, prompt, options, _own_methods))

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        return await self._intercept_async(ModelCall(self, prompt, options, _own_methods))

    def _is_sync_only(self) -> bool:
        own = _own_methods(self)
        if own.acall.__func__ is not dspy.BaseLM.acall:
            return False
        overrides_call = own.__call__.__func__ is not dspy.BaseLM.__call__
        return overrides_call or not (self.async_engine or isinstance(self.engine, str))


def _own_methods(lm: InterceptedLM) -> Any:
    return super(InterceptedLM, lm)


@dataclass(frozen=True)
class AdapterCall:
    """The arguments with which a predictor calls its adapter."""

    lm: Any
    lm_kwargs: dict[str, Any]
    signature: Any
    demos: Any
    inputs: dict[str, Any]


class InterceptedAdapter:
    """An adapter whose subclass may change each call's arguments, and sees how it ends."""

    def _intercept(self, call: AdapterCall) -> AbstractContextManager[AdapterCall]:
        raise NotImplementedError

    def __call__(self, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> Any:
        own: Any = super()
        with self._intercept(AdapterCall(lm, lm_kwargs, signature, demos, inputs)) as call:
            return own.__call__(call.lm, call.lm_kwargs, call.signature, call.demos, call.inputs)

    async def acall(self, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> Any:
        own: Any = super()
        with self._intercept(AdapterCall(lm, lm_kwargs, signature, demos, inputs)) as call:
            return await own.acall(call.lm, call.lm_kwargs, call.signature, call.demos, call.inputs)


def with_mixin(original: T, mixin: type) -> T:
    """The object itself if it has the mixin, or else a shallow copy that has."""
    if isinstance(original, mixin):
        return original
    copied = copy.copy(original)
    copied.__class__ = _mixed(mixin, type(original))  # type: ignore[arg-type]
    return copied


def without_mixin(mixed: T) -> T:
    """A shallow copy of the class that it had at first."""
    copied = copy.copy(mixed)
    copied.__class__ = vars(type(mixed)).get("_unmixed", type(mixed))
    return copied


def with_async_engine(lm: dspy.BaseLM, engine: Any) -> dspy.BaseLM:
    copied = copy.copy(lm)
    copied._async_engine_spec = engine
    return copied


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    # DSPy goes by the class's name, in stream listeners and in saved state.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    bases = (mixin,) if issubclass(mixin, base) else (mixin, base)
    return type(base.__name__, bases, names | {"_unmixed": base})


def default_adapter() -> dspy.Adapter:
    """The one that DSPy uses when none is configured."""
    return dspy.XMLAdapter(use_native_function_calling=True)
