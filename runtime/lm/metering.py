"""Making any DSPy model and adapter answer to the budget.

Inside a budget, each is replaced by a copy that also inherits one of the classes below.
"""

import functools
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback
from dspy.utils.exceptions import AdapterParseError

from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.bridge.mixins import (
    AdapterCall,
    InterceptedAdapter,
    InterceptedLM,
    default_adapter,
    with_mixin,
)
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.error_messages import is_about_logprobs
from stratagem.runtime.core.errors import BudgetExceededError, FlaggedError, InputError, ReplyError
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.loops import off_loop, run_sync
from stratagem.runtime.core.messages import request_record
from stratagem.runtime.core.recorder import Call, recorded_stage
from stratagem.runtime.lm import pipeline
from stratagem.runtime.lm.adapter.conversation import for_other_adapters
from stratagem.runtime.lm.adapter.fenced import FencedForm
from stratagem.runtime.lm.adapter.lean import CUT_OFF, LeanAdapter, unusable
from stratagem.runtime.lm.adapter.tagged import TaggedFields
from stratagem.runtime.lm.notes import with_notes
from stratagem.runtime.lm.pipeline import uncached_if_unusable

SAMPLING_TEMPERATURE = 0.7


class MeteredLM(InterceptedLM):
    """Sends each request through the pipeline, and adds it to the current step."""

    def __call__(self, prompt: Any = None, **options: Any) -> Any:
        with _recorded_request(prompt) as call:
            call.returned = super().__call__(prompt, **options)
        return call.returned

    async def acall(self, prompt: Any = None, **options: Any) -> Any:
        with _recorded_request(prompt) as call:
            call.returned = await super().acall(prompt, **options)
        return call.returned

    def _intercept(self, call: ModelCall) -> Any:
        _check_not_on_a_worker(call.lm)
        if current().answer_stream and current().stream_listener and not self._is_sync_only():
            return run_sync(pipeline.send_async(call))  # Only an async request is streamed.
        return pipeline.send(call)

    async def _intercept_async(self, call: ModelCall) -> Any:
        if self._is_sync_only():
            return await off_loop(lambda: self._intercept(call))
        _check_not_on_a_worker(call.lm)
        return await pipeline.send_async(call)


@contextmanager
def _recorded_request(prompt: Any) -> Iterator[Call]:
    """Add the request to the current step. One made without a predictor is its own step."""
    is_bare = current().requests is None
    with recorded_stage({}) if is_bare else nullcontext(Call()) as call:
        try:
            yield call
        except dspy.LMError as error:
            if is_bare:
                _note_failure(error)
            raise
        finally:
            if (requests := current().requests) is not None:
                requests.append(request_record(prompt, call.returned))


def _note_failure(error: Exception) -> None:
    """Mark the run as affected by a failed request, even if the caller catches the error."""
    if ledger := current().ledger:
        ledger.note_survived(error)


def _check_not_on_a_worker(lm: dspy.BaseLM) -> None:
    if dspy.settings.get("driver"):
        raise InputError(
            f"The model {lm.model} was opened on a worker, where no budget would count it. Open it "
            "on the driver, and give it to the program or to the metric, as judge(lm=) does."
        )


class _MeteredAdapter(InterceptedAdapter):
    """Meters the model that a predictor brings along, keeps samples distinct, and adds notes."""

    def __call__(self, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> Any:
        with recorded_stage(inputs) as call:
            call.returned = super().__call__(lm, lm_kwargs, signature, demos, inputs)
        return call.returned

    async def acall(self, lm: Any, lm_kwargs: Any, signature: Any, demos: Any, inputs: Any) -> Any:
        with recorded_stage(inputs) as call:
            call.returned = await super().acall(lm, lm_kwargs, signature, demos, inputs)
        return call.returned

    @contextmanager
    def _intercept(self, call: AdapterCall) -> Iterator[AdapterCall]:
        signature, inputs = with_notes(call.signature, call.inputs)
        if not (is_lean := isinstance(self, LeanAdapter)):
            signature, inputs = for_other_adapters(signature, inputs)
        options, demos = _for_sample(call.lm, call.lm_kwargs), call.demos
        if held_out := current().held_out:
            demos = [demo for demo in demos if not held_out.excludes(demo)]
        # Fenced code may have ended before its reply was cut off, which our adapter can tell.
        may_be_cut = is_lean and bool(FencedForm.of(call.signature))
        with (
            uncached_if_unusable(),
            _whole_reply(call.signature, may_be_cut=may_be_cut),
            _streamed(call.signature, self),
        ):
            try:
                yield AdapterCall(metered(call.lm), options, signature, demos, inputs)
            except FlaggedError as error:
                raise ReplyError(f"The model gave no reply. {error}", call.signature) from None
            except (dspy.LMError, BudgetExceededError) as error:
                # `Run.choose` asks again without log probabilities.
                if not (options.get("logprobs") and is_about_logprobs(str(error))):
                    _note_failure(error)
                raise


_STOCK_ADAPTER = with_mixin(default_adapter(), _MeteredAdapter)


def metered(lm: dspy.BaseLM) -> dspy.BaseLM:
    return with_mixin(lm, MeteredLM)


def metered_adapter(adapter: dspy.Adapter | None) -> dspy.Adapter:
    return _STOCK_ADAPTER if adapter is None else with_mixin(adapter, _MeteredAdapter)


class _AdapterGuard(BaseCallback):
    """Meters an adapter that a plain module sets inside a budget, for each predictor's call."""

    def __init__(self) -> None:
        self._open: dict[str, ExitStack] = {}

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        adapter = dspy.settings.adapter
        if isinstance(instance, dspy.Predict) and not isinstance(adapter, _MeteredAdapter):
            self._open[call_id] = stack = ExitStack()
            stack.enter_context(dspy.context(adapter=metered_adapter(adapter)))

    def on_module_end(self, call_id: str, outputs: Any, exception: Any = None) -> None:
        if stack := self._open.pop(call_id, None):
            stack.close()


def plain_code_settings() -> dict[str, Any]:
    """Return the DSPy settings for a block of the user's code, which may set its own adapter."""
    callbacks = dspy.settings.callbacks or []
    is_guarded = any(isinstance(each, _AdapterGuard) for each in callbacks)
    return {} if is_guarded else {"callbacks": [*callbacks, _AdapterGuard()]}


def chosen_adapter() -> dspy.Adapter | None:
    """Return the adapter that the user has set, if any."""
    adapter: dspy.Adapter | None = dspy.settings.adapter
    return None if adapter is _STOCK_ADAPTER else adapter


@contextmanager
def _streamed(signature: Any, adapter: Any) -> Iterator[None]:
    """Stream this reply to the caller, in place of DSPy, if the caller asked for that."""
    is_lean = isinstance(adapter, LeanAdapter)
    if (context := current()).answer_stream is None or not (is_lean or _text_outputs(signature)):
        yield
        return
    signature = signature if is_lean else _text_outputs(signature)
    with context.answer_stream.listening(signature) as listener:
        if listener and not (is_lean or isinstance(adapter, dspy.JSONAdapter)):
            is_xml = isinstance(adapter, dspy.XMLAdapter)
            listener = TaggedFields(listener, list(signature.output_fields), is_xml=is_xml)
        listened = context.but(stream_listener=listener or context.stream_listener)
        with using(listened, send_stream=None):
            yield


@functools.lru_cache(maxsize=256)
def _text_outputs(signature: Any) -> Any:
    """Return a signature of the text outputs alone, or None if there are none."""
    names = [name for name, field in signature.output_fields.items() if field.annotation is str]
    return dspy.make_signature({k: (str, dspy.OutputField()) for k in names}) if names else None


@contextmanager
def _whole_reply(signature: Any, *, may_be_cut: bool) -> Iterator[None]:
    """Refuse a truncated reply inside a pattern, which DSPy's adapters would complete."""
    if not (context := current()).in_a_pattern:
        yield
        return
    ledger = Ledger(context.ledger)
    try:
        with using(context.but(ledger=ledger)):
            yield
    except ReplyError as error:
        error.signature = signature  # Without notes: DSPy's optimizers find the role by it.
        raise
    except AdapterParseError as error:
        problem = CUT_OFF if ledger.cut_off else f"{error.adapter_name} can't read it"
        raise unusable(signature, problem, error.lm_response) from error
    if ledger.cut_off and not may_be_cut:
        raise unusable(signature, CUT_OFF)


def _for_sample(lm: dspy.BaseLM, options: dict[str, Any]) -> dict[str, Any]:
    """Return options that give each sample of `Run.sample` its own cache key and seed."""
    sample = current().sample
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
