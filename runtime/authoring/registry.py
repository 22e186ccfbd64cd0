"""Patterns by name. An artifact names a pattern, never something to import."""

import re
from importlib.metadata import entry_points
from typing import Any

from stratagem.runtime.common.errors import InputError

_GROUP = "stratagem.patterns"
_patterns: dict[str, type] = {}


def register(name: str, pattern: type) -> None:
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise InputError(f"A pattern's name is written like 'my-pattern', not {name!r}.")
    # The same class may be defined again, as when a notebook's cell is run twice.
    if (holder := _patterns.get(name)) and (
        holder.__name__ != pattern.__name__ or holder.__module__.startswith("stratagem.")
    ):
        raise InputError(f"The name {name!r} is taken by {holder.__name__}. Choose another.")
    _patterns[name] = pattern


def pattern_named(name: str) -> Any:
    """A pattern that is defined, or that an installed package offers under this name."""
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
    return sorted(_patterns.keys() | entry_points(group=_GROUP).names)
