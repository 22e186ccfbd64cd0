"""Short names for models, programs and searches that are the same in every process."""

import functools
import hashlib
import inspect
import json
import secrets
import types
import weakref
from collections.abc import Iterable
from typing import Any

import dspy
from dspy.predict.parameter import Parameter

from stratagem.runtime.adapter.reply import form_of
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.parts import parts_of
from stratagem.runtime.common.text import is_data, text_of

_NO_BEARING = frozenset({"api_key", "timeout"})
_LOOPS = ("forward", "aforward", "solve")
_PROCESS = secrets.token_hex(16)
_kept: dict[int, object] = {}  # So that no id is used again.
_strangers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def digest(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=text_of)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def model_mark(lm: Any) -> str:
    """An engine of the user's own could say anything, so it is known for its lifetime only."""
    server = getattr(lm, "server_id", None)
    if not server and not (isinstance(lm, dspy.LM) and isinstance(lm.engine, str)):
        try:
            server = _strangers.setdefault(lm.engine, secrets.token_hex(16))
        except TypeError:  # It has no engine. Its metered twins share its history.
            server = f"{_PROCESS}/{id(_kept.setdefault(id(lm.history), lm.history))}"
    options = {name: value for name, value in lm.kwargs.items() if name not in _NO_BEARING}
    return digest(lm.model, lm.model_type, server, options)


def program_mark(program: dspy.Module) -> str:
    """All that a search may change in a program, and the models that it runs on."""
    parts: list[Any] = []
    for path, part in parts_of(program, (dspy.Module, Parameter)).items():
        parts += [path, type(part).__qualname__]
        if isinstance(part, dspy.Predict):
            lm = part.lm or dspy.settings.lm
            parts += [part.signature.dump_state(), _shape(part.signature), part.config]
            parts += [list(map(dict, part.demos)), getattr(part, "nearest", None)]
            parts += [model_mark(lm) if isinstance(lm, dspy.BaseLM) else None]
        elif isinstance(part, Pattern):
            parts += [{k: v for k, v in part.settings().items() if is_data(v)}, part.budget]
        elif isinstance(part, Parameter):
            parts += [part.dump_state()]
    return digest(parts)


def code_mark(program: dspy.Module) -> Any:
    """The loops and the plain attributes of the user's own modules."""
    return [
        [_scalars(vars(part).values()), *(_code(vars(type(part)).get(name)) for name in _LOOPS)]
        for part in parts_of(program, dspy.Module).values()
        if not type(part).__module__.startswith(("dspy.", "stratagem."))
    ]


def function_mark(function: Any) -> Any:
    """Its name, its own code, and the plain values that it holds or names.

    A change that this misses makes nothing stale. The search only stays on its old budget.
    """
    if is_data(function):
        return function
    if isinstance(function, functools.partial):
        given = [*enumerate(function.args), *function.keywords.items()]
        return function_mark(function.func), [(k, function_mark(v)) for k, v in given]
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


def _shape(signature: Any) -> str:
    try:
        return f"{signature.signature} {form_of(signature).shape}"
    except InputError:  # Its types are for one of DSPy's adapters.
        return str(signature.signature)
