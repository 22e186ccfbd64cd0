"""Images, audio and files in demos, as data and back. Nothing is read or fetched for them."""

from typing import Any

import dspy

from stratagem.runtime.adapter.media import SAVED_KINDS, check_can_be_saved
from stratagem.runtime.adapter.prompt import holds_media
from stratagem.runtime.common.text import jsonable

_KEY = "$media"


def value_to_save(value: Any) -> Any:
    if not holds_media(value):
        return jsonable(value)
    if isinstance(value, list):
        return [value_to_save(item) for item in value]
    check_can_be_saved(value)
    return {_KEY: type(value).__name__, **dict(value)}


def loaded_value(value: Any) -> Any:
    if isinstance(value, list):
        return [loaded_value(item) for item in value]
    if isinstance(value, dict) and value.get(_KEY) in SAVED_KINDS:
        kind = getattr(dspy, value[_KEY])
        return kind(**{name: part for name, part in value.items() if name != _KEY})
    return value
