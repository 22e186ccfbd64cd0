"""Patterns by name. An artifact names a pattern, never something to import."""

import re
from typing import Any

from stratagem.runtime.errors import InputError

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
    if name not in _patterns:
        raise InputError(
            f"There is no pattern named {name!r}. Choose from {', '.join(sorted(_patterns))}, "
            "or first import the module that defines it."
        )
    return _patterns[name]
