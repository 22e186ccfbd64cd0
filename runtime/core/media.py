"""Detection and serialization of images, audio and files in nested values."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import dspy
import pydantic

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.text import is_data, jsonable, text_of

_SAVED_KINDS = ("Audio", "File", "Image")  # By name, since DSPy imports each when it is first used.
_KEY = "$media"
SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)


def is_media(item: Any) -> bool:
    is_custom = isinstance(item, dspy.Type) and not isinstance(item, dspy.ToolCalls)
    return is_custom and not isinstance(item.format(), str)


def holds_media(value: Any) -> bool:
    return with_media_replaced(value, lambda _: None) is not value


def with_media_replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Apply `replace` to each media item. A value without any is returned unchanged.

    Containers that hold media become lists and dicts.
    """
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dspy.Type):
        return replace(value) if is_media(value) else value
    parts = _parts_of(value)
    replaced = {key: with_media_replaced(part, replace) for key, part in parts.items()}
    if all(replaced[key] is part for key, part in parts.items()):
        return value
    return list(replaced.values()) if isinstance(value, list | tuple) else replaced


def with_media_named(value: Any, found: list[Any]) -> Any:
    """Replace each media item with a name such as [Image 1], and append the item to `found`."""

    def name(item: Any) -> str:
        found.append(item)
        return media_name(item, len(found))

    return with_media_replaced(value, name)


def media_name(item: Any, number: int) -> str:
    return f"[{type(item).__name__} {number}]"


def as_data(value: Any) -> Any:
    """Return JSON data, with media as dicts of their fields. Nothing is read or fetched."""
    return jsonable(with_media_replaced(value, _as_fields))


def data_or_text(value: Any) -> Any:
    """Return `as_data(value)`, with any part that is not serializable as its text."""
    try:
        return as_data(value)
    except RecursionError:
        return text_of(value)
    except InputError:
        if isinstance(value, Mapping):
            return {str(key): data_or_text(item) for key, item in value.items()}
        return list(map(data_or_text, value)) if isinstance(value, list | tuple) else text_of(value)


def is_lossless(value: Any) -> bool:
    """True if serializing loses nothing: the value has no secret, excluded field or object."""

    def hides_nothing(item: Any) -> bool:
        if isinstance(item, pydantic.BaseModel) and (
            item.__pydantic_private__ or len(_parts_of(item)) < len(dict(item))
        ):
            return False
        parts = item if isinstance(item, set | frozenset) else _parts_of(item).values()
        return not isinstance(item, SECRETS) and all(map(hides_nothing, parts))

    try:
        if not is_data(value):
            as_data(value)
        return hides_nothing(value)
    except (InputError, RecursionError):
        return False


def from_data(value: Any) -> Any:
    if isinstance(value, list):
        return [from_data(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get(_KEY) in _SAVED_KINDS:
        kind = getattr(dspy, value[_KEY])
        return kind(**{name: part for name, part in value.items() if name != _KEY})
    return {key: from_data(item) for key, item in value.items()}


def check_can_be_saved(value: Any) -> None:
    with_media_replaced(value, _as_fields)


def _as_fields(item: Any) -> dict[str, Any]:
    kind = type(item).__name__
    if kind not in _SAVED_KINDS or type(item) is not getattr(dspy, kind):
        raise InputError(f"A {kind} can't be saved. Use dspy.Image, dspy.Audio or dspy.File.")
    return {_KEY: kind, **dict(item)}


def _parts_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, pydantic.BaseModel):
        fields = type(value).model_fields
        return {name: part for name, part in value if not (name in fields and fields[name].exclude)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else {}
