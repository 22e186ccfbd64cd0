"""Short names for models, programs and searches that are the same in every process.

Stores are keyed by them, so they must stay the same in every release too. None may depend on where
our code stands or on what its private parts are called. `tests/compatibility` holds us to that.
"""

import functools
import inspect
import secrets
import types
import weakref
from collections.abc import Iterable
from typing import Any

import dspy
from dspy.predict.parameter import Parameter

from stratagem.optimizers.scoring import metrics
from stratagem.optimizers.scoring.metrics.judging import Judge
from stratagem.optimizers.scoring.metrics.records import Fields
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.parts import parts_of
from stratagem.runtime.core.text import digest, is_data
from stratagem.runtime.lm.adapter.reply import fields_in_words
from stratagem.runtime.retrieval.vectors import Embedder, remember

_NO_BEARING = frozenset({"api_key", "timeout"})
_LOOPS = ("forward", "aforward", "solve")
# Store format 1 took these into its keys: a private class name, and the constants and helpers
# that each built-in metric had then. They are fixed here so that the code is free to change.
_PART_NAMES = {"Tuned": "_Kept"}
_METRICS: dict[str, list[Any]] = {
    "exact_match": [[], [None, "_pairs"]],
    "multiple_choice": [
        [],
        [None, None, None, None, "as_text", None, None, None, None, None, "_pairs"],
    ],
    "numeric": [[1e-14, 1e-06], [None, None, "_pairs", "_number", None, None, None]],
    "token_f1": [[0.8], [None, "_pairs", None, None, None]],
}
_COMPARED_DIMENSIONS = 16
_PROCESS = secrets.token_hex(16)
_histories: dict[int, object] = {}  # Held so that no id is used again.
_own_engines: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def model_fingerprint(lm: Any) -> str:
    """An engine of the user's own could say anything, so it is known for its lifetime only."""
    server = getattr(lm, "server_id", None)
    if not server and not (isinstance(lm, dspy.LM) and isinstance(lm.engine, str)):
        try:
            server = _own_engines.setdefault(lm.engine, secrets.token_hex(16))
        except TypeError:  # It has no engine. Its metered copies share its history.
            server = f"{_PROCESS}/{id(_histories.setdefault(id(lm.history), lm.history))}"
    options = {name: value for name, value in lm.kwargs.items() if name not in _NO_BEARING}
    return digest(lm.model, lm.model_type, server, options)


def program_fingerprint(program: dspy.Module) -> str:
    """All that a search may change in a program, and the models that it runs on."""
    parts: list[Any] = []
    for path, part in parts_of(program, (dspy.Module, Parameter)).items():
        parts += [path, _PART_NAMES.get(name := type(part).__qualname__, name)]
        if isinstance(part, dspy.Predict):
            lm = part.lm or dspy.settings.lm
            parts += [part.signature.dump_state(), fields_in_words(part.signature), part.config]
            parts += [list(map(dict, part.demos)), getattr(part, "nearest", None)]
            parts += [model_fingerprint(lm) if isinstance(lm, dspy.BaseLM) else None]
        elif isinstance(part, Pattern):
            parts += [{k: v for k, v in part.settings().items() if is_data(v)}, part.budget]
        elif isinstance(part, Parameter):
            parts += [part.dump_state()]
    return digest(parts)


def embedder_fingerprint(embedder: Embedder, text: str) -> str:
    """A hosted or local model goes by its name. A function can hold any model, so it also goes by
    the vector that it gives this text."""
    model = (
        getattr(embedder, "model", embedder) if isinstance(embedder, dspy.Embedder) else embedder
    )
    options = getattr(embedder, "default_kwargs", {})
    options = {name: value for name, value in options.items() if name not in _NO_BEARING}
    if isinstance(model, str):
        return digest(model, options)
    (vector,) = embedder([text])
    remember(embedder, {text: vector})
    start = [f"{float(value):.2g}" for value in list(vector)[:_COMPARED_DIMENSIONS]]
    return digest(function_fingerprint(model), options, len(vector), start)


def code_fingerprint(program: dspy.Module) -> Any:
    """The loops and the plain attributes of the user's own modules."""
    return [
        [_scalars(vars(part).values()), *(_code(vars(type(part)).get(name)) for name in _LOOPS)]
        for part in parts_of(program, dspy.Module).values()
        if not type(part).__module__.startswith(("dspy.", "stratagem."))
    ]


def function_fingerprint(function: Any) -> Any:
    """Its name, its own code, and the plain values that it holds or names.

    A change that this misses makes nothing stale. The search only stays on its old budget.
    """
    if is_data(function):
        return function
    if isinstance(function, Fields):
        return "fields", {k: function_fingerprint(each) for k, each in function.metrics.items()}
    if isinstance(function, Judge):
        return "judge", function.rubric, program_fingerprint(function.program)
    if isinstance(function, functools.partial):
        given = [*enumerate(function.args), *function.keywords.items()]
        return function_fingerprint(function.func), [(k, function_fingerprint(v)) for k, v in given]
    if (name := getattr(function, "__name__", "")) and function is getattr(metrics, name, None):
        return name, *_METRICS.get(name, [])
    if isinstance(function, types.FunctionType):
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        held += map(function.__globals__.get, function.__code__.co_names)
        return _code(function), _scalars(held), [_code(value) for value in held]
    owner = getattr(function, "__self__", function)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if isinstance(owner, dspy.BaseLM) or not callable(function):
        return name
    code = _code(getattr(function, "__func__", type(function).__call__))
    return name, code, _scalars(getattr(owner, "__dict__", {}).values())


def _code(function: Any) -> Any:
    """Its source where there is one, since bytecode differs between versions of Python."""
    if not isinstance(function, types.FunctionType):
        return None
    code = function.__code__
    if (function.__module__ or "").startswith("stratagem."):
        return code.co_qualname
    try:
        return code.co_names, inspect.getsource(code)
    except (OSError, SyntaxError):
        return code.co_names, code.co_code.hex(), _scalars(code.co_consts)


def _scalars(values: Iterable[Any]) -> list[Any]:
    """Not lists and dicts, which may be tallies that change as it runs."""
    return [value for value in values if isinstance(value, str | int | float)]
