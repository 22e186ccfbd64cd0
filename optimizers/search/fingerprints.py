"""Short names for models, programs and searches that are the same in every process."""

import functools
import hashlib
import json
import secrets
import types
import weakref
from typing import Any

import dspy
from dspy.predict.parameter import Parameter

from stratagem.runtime.adapter.reply import form_of
from stratagem.runtime.errors import InputError
from stratagem.runtime.parts import parts_of
from stratagem.runtime.pattern import Pattern
from stratagem.runtime.text import is_data, text_of

_NO_BEARING = frozenset({"api_key", "timeout"})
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


_PROCESS = secrets.token_hex(16)
_kept: dict[int, object] = {}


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


def function_mark(function: Any) -> Any:
    """Its name, its own code, and the plain values that it holds."""
    if is_data(function):
        return function
    if isinstance(function, functools.partial):
        given = [*enumerate(function.args), *function.keywords.items()]
        return function_mark(function.func), [(k, function_mark(v)) for k, v in given]
    if isinstance(function, types.CodeType):
        constants = [function_mark(constant) for constant in function.co_consts]
        return function.co_qualname, function.co_code.hex(), function.co_names, constants
    if isinstance(function, types.FunctionType):
        # Only what can't change while it runs: a list or a dict might be a tally.
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return function_mark(function.__code__), [v for v in held if isinstance(v, str | float)]
    return getattr(function, "__qualname__", type(function).__qualname__)


def _shape(signature: Any) -> str:
    try:
        return f"{signature.signature} {form_of(signature).shape}"
    except InputError:  # Its types are for one of DSPy's adapters.
        return str(signature.signature)
