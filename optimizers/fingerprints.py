"""Fingerprints: digests of models, programs and functions that are the same in every process.

The response cache is keyed by those of models and embedders, so these must also stay the same in
every release. `tests/compatibility` holds us to that.
"""

import functools
import inspect
import secrets
import types
import weakref
from collections.abc import Iterable, Set
from enum import Enum
from typing import Any

import dspy
from dspy.predict.parameter import Parameter

from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.parts import parts_of
from stratagem.runtime.core.text import digest, is_data
from stratagem.runtime.lm.adapter.reply import fields_in_words
from stratagem.runtime.retrieval.vectors import Embedder, remember

_IRRELEVANT_OPTIONS = frozenset({"api_key", "timeout"})
_VOLATILE = frozenset({"history", "stage", "traces", "train"})  # DSPy's own.
_COMPARED_DIMENSIONS = 16
_PROCESS = secrets.token_hex(16)
_histories: dict[int, object] = {}  # Held so that no id is used again.
_own_engines: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def model_fingerprint(lm: Any) -> str:
    """Identify a model. One on a custom engine is identified only for that engine's lifetime."""
    server = getattr(lm, "server_id", None)
    if not server and not (isinstance(lm, dspy.LM) and isinstance(lm.engine, str)):
        try:
            server = _own_engines.setdefault(lm.engine, secrets.token_hex(16))
        except TypeError:  # It has no engine. Its metered copies share its history.
            server = f"{_PROCESS}/{id(_histories.setdefault(id(lm.history), lm.history))}"
    options = {name: value for name, value in lm.kwargs.items() if name not in _IRRELEVANT_OPTIONS}
    return digest(lm.model, lm.model_type, server, options)


def program_fingerprint(program: dspy.Module) -> str:
    """Identify all that a proposer may change in a program, and the models that it runs on."""
    parts: list[Any] = []
    for path, part in parts_of(program, (dspy.Module, Parameter)).items():
        parts += [path, type(part).__qualname__]
        if isinstance(part, dspy.Module):
            parts.append(attributes_fingerprint(part))
        if isinstance(part, dspy.Predict):
            lm = part.lm or dspy.settings.lm
            parts += [part.signature.dump_state(), fields_in_words(part.signature), part.config]
            parts += [list(map(dict, part.demos))]
            parts += [model_fingerprint(lm) if isinstance(lm, dspy.BaseLM) else None]
        elif isinstance(part, Pattern):
            parts += [{k: v for k, v in part.settings().items() if is_data(v)}, part.budget]
        elif isinstance(part, Parameter):
            parts += [part.dump_state()]
    return digest(parts)


def attributes_fingerprint(owner: object, depth: int = 2) -> dict[str, Any]:
    """Identify an object's public attributes that are data, functions or a user's settings."""
    found = {}
    for name, value in vars(owner).items():
        if name.startswith("_") or name in _VOLATILE:
            continue
        if is_data(value) or isinstance(value, types.FunctionType | functools.partial):
            found[name] = function_fingerprint(value)
        elif isinstance(value, Enum | Set):
            found[name] = sorted(map(str, value)) if isinstance(value, Set) else str(value)
        elif depth and _is_users_object(value):
            found[name] = attributes_fingerprint(value, depth - 1)
    return found


def _is_users_object(value: object) -> bool:
    is_ours = type(value).__module__.partition(".")[0] in ("builtins", "dspy", "stratagem")
    return hasattr(value, "__dict__") and not (
        is_ours or isinstance(value, type | dspy.Module | dspy.BaseLM)
    )


def embedder_fingerprint(embedder: Embedder, text: str) -> str:
    """Identify an embedder: a model by its name, and a function also by its vector for `text`."""
    model = (
        getattr(embedder, "model", embedder) if isinstance(embedder, dspy.Embedder) else embedder
    )
    options = getattr(embedder, "default_kwargs", {})
    options = {name: value for name, value in options.items() if name not in _IRRELEVANT_OPTIONS}
    if isinstance(model, str):
        return digest(model, options)
    (vector,) = embedder([text])
    remember(embedder, {text: vector})
    start = [f"{float(value):.2g}" for value in list(vector)[:_COMPARED_DIMENSIONS]]
    return digest(function_fingerprint(model), options, len(vector), start)


def function_fingerprint(function: Any) -> Any:
    """Identify a function by its name, its code, and the plain values that it refers to."""
    if is_data(function):
        return function
    if isinstance(function, functools.partial):
        given = [*enumerate(function.args), *function.keywords.items()]
        return function_fingerprint(function.func), [(k, function_fingerprint(v)) for k, v in given]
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
    """A function's source where there is one, since bytecode differs between versions of Python."""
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
    """The strings and numbers. Lists and dicts may be counters that change at run time."""
    return [value for value in values if isinstance(value, str | int | float)]
