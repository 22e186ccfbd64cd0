"""The registry of patterns by name. An artifact names a pattern, never a module to import."""

import importlib
import re
from importlib.metadata import entry_points
from typing import Any

from stratagem.runtime.core.errors import InputError

_GROUP = "stratagem.patterns"
# Each is imported when it is first named, from the module of its name in `stratagem.modules`.
_BUILT_IN = (
    "cascade",
    "chain-of-thought",
    "classifier",
    "code-act",
    "few-shot",
    "lats",
    "llm-compiler",
    "plan-and-execute",
    "plan-and-solve",
    "rag",
    "react",
    "reflexion",
    "rewoo",
    "self-consistency",
    "self-discover",
    "self-refine",
    "zero-shot",
)
_patterns: dict[str, type] = {}


def register(name: str, pattern: type) -> None:
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise InputError(f"A pattern's name is written like 'my-pattern', not {name!r}.")
    if name in _BUILT_IN and not pattern.__module__.startswith("stratagem."):
        pattern_named(name)
    # The same class may be defined again, as when a notebook's cell is run twice.
    if (holder := _patterns.get(name)) and (
        holder.__name__ != pattern.__name__ or holder.__module__.startswith("stratagem.")
    ):
        raise InputError(f"The name {name!r} is taken by {holder.__name__}. Choose another.")
    _patterns[name] = pattern


def pattern_named(name: str) -> Any:
    """Return the pattern with this name, loading a built-in one or an entry point if needed."""
    if name in _BUILT_IN:
        importlib.import_module(f"stratagem.modules.{name.replace('-', '_')}")
    if name not in _patterns:
        for entry in entry_points(group=_GROUP, name=name):
            try:
                entry.load()  # Defining the class registers it.
            except Exception as error:
                raise InputError(f"Can't import {entry.value} for {name!r}: {error!r}") from error
    if name not in _patterns:
        raise InputError(
            f"There is no pattern named {name!r}. Choose from {', '.join(pattern_names())}, "
            "or first import the module that defines it (in the CLI, with --pattern FILE.py)."
        )
    return _patterns[name]


def pattern_names() -> list[str]:
    return sorted({*_BUILT_IN, *_patterns, *entry_points(group=_GROUP).names})
