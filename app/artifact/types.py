"""Python types from saved JSON Schemas, built without importing or evaluating anything.

A rebuilt type has the schema of the original, so it gives the same prompts. Validators and
methods are code, and are not in the file.
"""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import functools
import ipaddress
import json
import pathlib
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal, Union

import pydantic
from typing_extensions import TypeAliasType

from stratagem.artifact.classes import class_for, dspy_type
from stratagem.artifact.notes import BOUNDS, NOTE, TEXT_CHANGES, is_linear_regex
from stratagem.runtime.core.citations import QUOTE_FORMAT, Quote
from stratagem.runtime.lm.adapter.schema import Schema, definition_name

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_FORMATS: dict[str, Any] = {
    QUOTE_FORMAT: Quote,
    "binary": bytes,
    "date": datetime.date,
    "date-time": datetime.datetime,
    "duration": datetime.timedelta,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "ipvanyaddress": pydantic.IPvAnyAddress,
    "password": pydantic.SecretStr,
    "time": datetime.time,
    "uri": pydantic.AnyUrl,
    **dict.fromkeys(("path", "file-path", "directory-path"), pathlib.Path),
    **dict.fromkeys(("uuid", *(f"uuid{version}" for version in range(1, 9))), uuid.UUID),
}
MAX_HTTP_URL_LENGTH = 2083  # Pydantic's schema tells an HttpUrl from any other by this alone.
_KINDS_OF_TIME: dict[tuple[str, str], Any] = {
    ("date", "past"): pydantic.PastDate,
    ("date", "future"): pydantic.FutureDate,
    ("date-time", "past"): pydantic.PastDatetime,
    ("date-time", "future"): pydantic.FutureDatetime,
    ("date-time", "aware"): pydantic.AwareDatetime,
    ("date-time", "naive"): pydantic.NaiveDatetime,
}
_LIMITS = {
    "minimum": "ge",
    "exclusiveMinimum": "gt",
    "maximum": "le",
    "exclusiveMaximum": "lt",
    "multipleOf": "multiple_of",
    "minLength": "min_length",
    "maxLength": "max_length",
    "minItems": "min_length",
    "maxItems": "max_length",
    "pattern": "pattern",
}
# Keywords that hold further schemas. Pydantic writes these again from the rebuilt type.
_NESTING = frozenset(
    {"$ref", "additionalProperties", "anyOf", "items", "prefixItems", "propertyNames"}
)


class _Keywords:
    """Makes a type's schema carry the saved keywords, and no others."""

    def __init__(self, node: Schema) -> None:
        self._saved = {k: v for k, v in node.items() if k not in _NESTING | {NOTE}}

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> Schema:
        nested = {key: value for key, value in handler(core).items() if key in _NESTING | {NOTE}}
        return nested | copy.deepcopy(self._saved)


@functools.cache
def builder_for(definitions_json: str) -> "TypeBuilder":
    """Return a cached builder, so that equal definitions give the same classes."""
    return TypeBuilder(definitions_json)


class TypeBuilder:
    def __init__(self, definitions_json: str) -> None:
        self._source = definitions_json
        self._definitions: dict[str, Schema] = json.loads(definitions_json)
        self._built: dict[str, Any] = {}
        for name in self._definitions:
            self._named(name)

    def build(self, node: Schema) -> Any:
        base, limits = self._base(node), _limits(node)
        if node.keys() <= _NESTING | {"type", "enum", "const", NOTE}:
            return Annotated[base, *limits] if limits else base
        return Annotated[base, *limits, _Keywords(node)]

    def _base(self, node: Schema) -> Any:
        note = node.get(NOTE, {})
        if "$ref" in node:
            return self._named(definition_name(node))
        if note.get("type") == "Decimal":
            return decimal.Decimal
        if "const" in node or "enum" in node:
            return Literal[tuple(node.get("enum") or [node["const"]])]
        if "anyOf" in node:
            return Union[tuple(map(self.build, node["anyOf"]))]  # noqa: UP007
        if "prefixItems" in node:
            return tuple[tuple(map(self.build, node["prefixItems"]))]  # type: ignore[misc]
        if node.get("type") == "array":
            return self._collection(node)
        if node.get("type") == "object":
            return self._mapping(node)
        return _scalar(node)

    def _collection(self, node: Schema) -> Any:
        item, kind = self.build(node.get("items", {})), node.get(NOTE, {}).get("type")
        if kind == "tuple":
            return tuple[item, ...]  # type: ignore[valid-type]
        containers: dict[str, Any] = {"frozenset": frozenset, "deque": collections.deque}
        return containers.get(kind, set if node.get("uniqueItems") else list)[item]

    def _mapping(self, node: Schema) -> Any:
        keys = node.get(NOTE, {}).get("keys") or node.get("propertyNames") or {}
        is_text = not keys.keys() & {"$ref", "type", "anyOf"}
        key = self.build({"type": "string", **keys} if is_text else keys)
        values = node.get("additionalProperties")
        return dict[key, self.build(values) if isinstance(values, dict) else Any]  # type: ignore[valid-type, misc]

    def _named(self, name: str) -> Any:
        if name not in self._built:
            # Stands in for the type inside itself.
            self._built[name] = _looked_up_later(lambda: self._built[name])
            node = self._definitions[name]
            if known := node.get(NOTE, {}).get("dspy"):
                self._built[name] = dspy_type(known, node[NOTE].get("language"))
            elif made := class_for(name, node, self.build):
                self._built[name] = _picklable(made, self._source, name)
            else:
                alias = TypeAliasType(name, self.build(node))  # type: ignore[misc]
                self._built[name] = _looked_up_later(lambda: alias)  # DSPy takes no bare alias.
        return self._built[name]


def _scalar(node: Schema) -> Any:
    form, note = node.get("format", ""), node.get(NOTE, {})
    if form == "uri" and node.get("maxLength") == MAX_HTTP_URL_LENGTH:
        return pydantic.HttpUrl
    kind_of_time = _KINDS_OF_TIME.get((form, note.get("zone") or note.get("when")))
    return kind_of_time or _FORMATS.get(form) or _SCALARS.get(node.get("type", ""), Any)


def _limits(node: Schema) -> list[Any]:
    """Return the type's constraints, as metadata for `Annotated`."""
    note, limits = node.get(NOTE, {}), {}
    if not node.keys() & {"prefixItems", "format", "$ref"} or node.get("format") == QUOTE_FORMAT:
        limits = {ours: node[key] for key, ours in _LIMITS.items() if key in node}
    if not is_linear_regex(limits.get("pattern", "")):
        del limits["pattern"]
    if bounds := note.get("bounds"):
        reader = pydantic.TypeAdapter[Any](_FORMATS.get(node.get("format", ""), decimal.Decimal))
        limits |= {name: reader.validate_python(bounds[name]) for name in BOUNDS if name in bounds}
    limits |= {name: note[name] for name in ("max_digits", "decimal_places") if name in note}
    changes: Any = {change: True for change in TEXT_CHANGES if note.get(change)}
    return [
        *([pydantic.StringConstraints(**changes)] if changes else []),
        *([pydantic.Field(**limits)] if limits else []),
    ]


def _looked_up_later(find: Callable[[], Any]) -> Any:
    return Annotated[
        object, pydantic.GetPydanticSchema(lambda _, make: make.generate_schema(find()))
    ]


def _picklable(built: Any, definitions_json: str, name: str) -> Any:
    """Make a rebuilt class pickle with its definitions, since no module holds it."""

    def reduce(value: Any, protocol: int) -> tuple[Any, ...]:
        if isinstance(value, enum.Enum):
            state = value.value
        else:
            state = tuple(value) if isinstance(value, tuple) else value.__getstate__()
        return _unpickled, (definitions_json, name, state)

    built.__reduce_ex__ = reduce
    built.__rebuilt_by__ = _rebuilt, (definitions_json, name)  # For sending the class to a worker.
    return built


def _rebuilt(definitions_json: str, name: str) -> Any:
    return builder_for(definitions_json).build({"$ref": f"#/$defs/{name}"})


def _unpickled(definitions_json: str, name: str, state: Any) -> Any:
    built = _rebuilt(definitions_json, name)
    if issubclass(built, enum.Enum):
        return built(state)
    if issubclass(built, tuple):
        return built(*state)
    value = built.__new__(built)
    if dataclasses.is_dataclass(built):
        vars(value).update(state)
    else:
        value.__setstate__(state)
    return value
