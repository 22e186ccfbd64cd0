"""Images, audio and files in demos, as data and back. Nothing is read or fetched for them."""

from typing import Any

import dspy

from stratagem.runtime.adapter.prompt import holds_media
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.text import jsonable

_KEY = "$media"
_KINDS = ("Audio", "File", "Image")  # By name, since DSPy imports each when it is first used.


def value_to_save(value: Any) -> Any:
    if not holds_media(value):
        return jsonable(value)
    if isinstance(value, list):
        return [value_to_save(item) for item in value]
    kind = type(value).__name__
    if kind not in _KINDS or type(value) is not getattr(dspy, kind):
        raise InputError(
            f"A demo holds a {kind}, which an artifact can't. "
            "Use dspy.Image, dspy.Audio or dspy.File."
        )
    return {_KEY: kind, **dict(value)}


def loaded_value(value: Any) -> Any:
    if isinstance(value, list):
        return [loaded_value(item) for item in value]
    if isinstance(value, dict) and value.get(_KEY) in _KINDS:
        kind = getattr(dspy, value[_KEY])
        return kind(**{name: part for name, part in value.items() if name != _KEY})
    return value
