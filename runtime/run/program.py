"""Running any module with a record, a budget and streaming, and the record's JSON form."""

import dataclasses
import functools
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from math import isfinite
from types import NoneType
from typing import Any

import dspy
from dspy.predict.parameter import Parameter

from stratagem.runtime.budget import Budget, spending
from stratagem.runtime.core.calling import call_module, is_pattern
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.media import data_or_text
from stratagem.runtime.core.parts import parts_of
from stratagem.runtime.core.record import ModelRequest, RunRecord, Step
from stratagem.runtime.core.recorder import BARE_OUTPUT, Recorder, outputs_of
from stratagem.runtime.core.task import label_set, signature_of
from stratagem.runtime.core.text import digest, is_data
from stratagem.runtime.core.values import snapshot
from stratagem.runtime.lm.deltas import Delta, Deltas
from stratagem.runtime.lm.metering import plain_code_settings

_AS_THEY_ARE = frozenset((str, int, bool, NoneType))
_PROMPT_SETTINGS = ("nearest", "covering", "shortlist")


async def run_program(
    program: dspy.Module,
    inputs: Mapping[str, Any],
    *,
    budget: Budget | None = None,
    version: str | None = None,
    on_step: Callable[[Step], None] | None = None,
    on_delta: Callable[[Delta], None] | None = None,
) -> tuple[Any, RunRecord]:
    """Run the program as a plain call would. Return what it returned, and the run's record.

    Any exception that it raises has the record as `run`. Nothing is kept after the call.

    Args:
        version: `version_of(program)`, to avoid computing it for each call.
        on_step: Gets each step as it ends, maybe in another thread.
        on_delta: Gets the outputs' text as it is written, maybe in another thread.
    """
    version, given = version or version_of(program), snapshot(inputs)
    recorder, context = Recorder(program), current()
    context = context.but(recorder=recorder, requests=None, watcher=on_step or context.watcher)
    fields = {*signature_of(program).output_fields, BARE_OUTPUT} if on_delta else ()
    call = functools.partial(call_module, program, dict(inputs))

    def record(returned: Any, error: BaseException | None) -> RunRecord:
        return dataclasses.replace(recorder.finish(given, ledger, returned, error), version=version)

    settings = {} if is_pattern(program) else plain_code_settings()
    with spending(budget, context, **settings) as ledger:
        try:
            async with ledger.on_time():
                returned = await (streamed(call, fields, on_delta) if on_delta else call())
        except BaseException as error:
            vars(error)["run"] = record(None, error)
            raise
    return returned, record(returned, None)


async def streamed(
    call: Callable[[], Awaitable[Any]], fields: Collection[str], send: Callable[[Delta], None]
) -> Any:
    """Await the call, and send the text of these output fields as it is written."""
    deltas = Deltas(fields, send)
    with using(current().but(answer_stream=deltas)):
        returned = await call()
    deltas.finish(outputs_of(returned))
    return returned


def version_of(program: dspy.Module) -> str:
    """Return a short hash of the program's instructions, demos and settings, but not its models."""
    state: list[Any] = []
    for path, part in parts_of(program, (dspy.Module, Parameter)).items():
        if isinstance(part, dspy.Predict):
            demos = [data_or_text(dict(demo)) for demo in part.demos]
            state += [path, part.signature.dump_state(), demos, part.config]
            state += [(k, v) for k in _PROMPT_SETTINGS if (v := getattr(part, k, None))]
            state += ["text"] if getattr(part, "reply_form", None) == "text" else []
            state += filter(None, map(label_set, part.signature.output_fields.values()))
        elif isinstance(part, Parameter):
            state += [path, part.dump_state()]
        elif is_pattern(part):
            state += [path, {k: v for k, v in part.settings().items() if is_data(v)}]
        else:
            attributes = ((k, v) for k, v in vars(part).items() if not k.startswith("_"))
            state += [path, {k: v for k, v in attributes if isinstance(v, int | float)}]
    return digest(state)[:12]


def record_json(record: RunRecord, *, steps: bool = True) -> dict[str, Any]:
    """Return the record as JSON data. Each step has a `kind`, such as `model` or `tool`."""
    data: dict[str, Any] = _json(record if steps else dataclasses.replace(record, steps=()))
    if not steps:
        del data["steps"]
    return {name: data.pop(name) for name in ("id", "time", "version")} | data


def _json(value: Any) -> Any:
    """A server converts a record for each request, so the commonest types come first."""
    kind: Any = type(value)
    if kind in _AS_THEY_ARE or (kind is float and isfinite(value)):
        return value
    if kind is ModelRequest:
        return {"messages": list(map(dict, value.messages)), "reply": value.reply}
    if kind is dict and all(type(k) is str and type(v) in (str, float) for k, v in value.items()):
        return {key: _json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_json, value))
    if not hasattr(kind, "__dataclass_fields__"):
        return data_or_text(value)
    head, names = _layout(kind)
    return head | {
        name: item if type(item := getattr(value, name)) in _AS_THEY_ARE else _json(item)
        for name in names
    }


@functools.lru_cache(maxsize=256)
def _layout(cls: Any) -> tuple[dict[str, str], list[str]]:
    """Return the constant entries of a dataclass's JSON form, and the names of its fields."""
    head = {"kind": re.sub("(?<=.)(Step|Record)$", "", cls.__name__).lower()}
    return head if issubclass(cls, Step) else {}, [each.name for each in dataclasses.fields(cls)]
