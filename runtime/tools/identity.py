"""What provided values hold: whom they identify, and which secrets must not be shown."""

import dataclasses
import datetime
import json
import numbers
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import quote, quote_plus
from uuid import UUID

import pydantic

from stratagem.runtime.core.context import current
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.media import SECRETS, data_or_text, from_data
from stratagem.runtime.core.text import is_data, jsonable, text_of

BLANK = "[redacted]"
MAX_PARTS = 10_000
MAX_OBJECT_DEPTH = 2
MIN_SECRET_CHARS = 4
MIN_PRIVATE_CHARS = 8
_SCALARS = (str, bytes, numbers.Number, UUID, PurePath, datetime.date, datetime.time)
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|credentials?|(api|access|secret|private)[-_]?key|cookie|jwt"
    r"|(?<![a-z])auth|authorization)$",
    re.IGNORECASE,
)


def identity_of(value: Any, _path: tuple[int, ...] = (), _depth: int = 0) -> Any:
    """Return JSON data that differs between customers, and not between processes.

    A secret may be renewed, so it has no identity. Nor has an object such as a connection, which
    holds no public data. Both give None.
    """
    if value is None or isinstance(value, SECRETS) or id(value) in _path:
        return None
    if isinstance(value, Enum):
        return [type(value).__name__, value.name]
    if isinstance(value, _SCALARS):
        return [isinstance(value, str | UUID), str(value)]
    path = (*_path, id(value))
    if isinstance(value, list | tuple | deque | Set):
        items = [identity_of(item, path, _depth) for item in value]
        return sorted(items, key=json.dumps) if isinstance(value, Set) else items
    if (fields := _fields_of(value)) is not None:
        pairs = ([identity_of(k), identity_of(v, path, _depth)] for k, v in fields.items())
        return sorted(pairs, key=json.dumps)
    if _depth == MAX_OBJECT_DEPTH:
        return None
    if not (attributes := _attributes_of(value)):
        return _json_form(value)
    # Flags, measurements and lists are an object's working state, not who it stands for.
    stable = {
        name: identity_of(item, path, _depth + 1)
        for name, item in attributes.items()
        if not isinstance(item, bool | float | list | deque | set | Mapping)
        or (isinstance(item, dict) and is_data(item))
    }
    return sorted([name, item] for name, item in stable.items() if item) or None


def _json_form(value: Any) -> Any:
    try:
        return None if isinstance(value, Iterator) else jsonable(value)
    except InputError:
        return None


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a record's fields, also those that it excludes from its JSON."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, pydantic.BaseModel):
        return dict(value) | (value.__pydantic_private__ or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else None


def _attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's public attributes, and the private ones behind its properties."""
    if isinstance(value, type | ModuleType):
        return {}
    kind = type(value)
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    return {
        name: getattr(value, name, None)
        for name in (*getattr(value, "__dict__", ()), *slots)
        if not name.startswith("_") or isinstance(getattr(kind, name[1:], None), property)
    }


def redact(value: Any) -> Any:
    """Return the value with each provided secret blanked, or the value itself if it has none."""
    pattern = _pattern(in_an_error=False) if current().provided else None
    if not pattern or not pattern.search(text_of(value)):
        return value

    def blanked(data: Any) -> Any:
        if isinstance(data, dict):
            return {blanked(key): blanked(item) for key, item in data.items()}
        if isinstance(data, list):
            return list(map(blanked, data))
        return pattern.sub(BLANK, data) if isinstance(data, str) else data

    return from_data(blanked(data_or_text(value)))


def redact_error(text: str) -> str:
    """Blank the secrets, and any other provided text that is long enough to be one."""
    pattern = _pattern(in_an_error=True)
    return pattern.sub(BLANK, text) if pattern else text


def _pattern(*, in_an_error: bool) -> re.Pattern[str] | None:
    forms = set()
    for text, is_secret in _provided_texts():
        if len(text) >= (MIN_SECRET_CHARS if is_secret else MIN_PRIVATE_CHARS) and (
            is_secret or in_an_error
        ):
            escaped = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
            raw = text.encode(errors="replace")
            forms |= {text, quote(raw), quote_plus(raw), *(each[1:-1] for each in escaped)}
            forms.add(re.sub(r"^(Bearer|Basic|Token) +(?=\S)", "", text))
    longest_first = sorted(forms, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if forms else None


def _provided_texts() -> Iterator[tuple[str, bool]]:
    """Yield each text in the provided values, and whether its type or its name marks a secret."""
    queue, seen = deque[tuple[Any, bool, int]]([(current().provided, False, 0)]), set[int]()
    for _ in range(MAX_PARTS):
        if not queue:
            return
        value, is_secret, depth = queue.popleft()
        if isinstance(value, SECRETS):
            queue.appendleft((value.get_secret_value(), True, depth))
        elif isinstance(value, str | bytes):
            text = value if isinstance(value, str) else value.decode(errors="replace")
            if is_secret or depth == 1 or not text.isalpha():  # A word in a record is no token.
                yield text, is_secret
        elif not isinstance(value, _SCALARS) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, list | tuple | Set):
                queue += ((item, is_secret, depth + 1) for item in islice(value, MAX_PARTS))
                continue
            fields = _fields_of(value) or (_attributes_of(value) if depth <= 2 else {})
            for name, item in islice(fields.items(), MAX_PARTS):
                # `auth={"user": ...}` is a record, in which each field has its own name.
                is_named = isinstance(item, str | bytes | list) and _SECRET_NAME.search(str(name))
                queue.append((item, is_secret or bool(is_named), depth + 1))
