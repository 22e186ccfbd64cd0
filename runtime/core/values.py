"""Typed values as plain data: to be read back by their types, or to be compared."""

import copy
import dataclasses
import enum
import json
import types
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import dspy
import pydantic
from pydantic.fields import FieldInfo
from typing_extensions import is_typeddict

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.text import jsonable, plain_answer
from stratagem.signatures.turns import Turn


def snapshot(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return deep copies, so that later mutation can't change a recorded field.

    Turns and tools are shared: they don't change, and a tool's copy would clone what it calls.
    """
    lists = (value if isinstance(value, list) else [value] for value in values.values())
    shared = {id(x): x for items in lists for x in items if isinstance(x, Turn | dspy.Tool)}

    def copied(value: Any) -> Any:
        try:
            return value if isinstance(value, str) else copy.deepcopy(value, dict(shared))
        except Exception:  # It holds a lock, a connection or the like.
            return value

    return {name: copied(value) for name, value in values.items()}


def is_record(value: Any) -> bool:
    """True for an instance of a pydantic model or a dataclass, other than DSPy's types."""
    if isinstance(value, pydantic.BaseModel):
        return not isinstance(value, dspy.Type | pydantic.RootModel)
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_record_type(kind: Any) -> bool:
    """True if it is a pydantic model, a dataclass or a `TypedDict`."""
    is_model = isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
    return is_model or dataclasses.is_dataclass(kind) or is_typeddict(kind)


def fields_of(record: Any) -> dict[str, Any]:
    """Return a record's values by attribute name, without computed and excluded ones."""
    if not isinstance(record, pydantic.BaseModel):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    declared = type(record).model_fields
    return {k: v for k, v in record if not (k in declared and declared[k].exclude)}


def declared_fields(kind: Any) -> dict[str, FieldInfo]:
    return getattr(kind, "__pydantic_fields__", {})


def keys_read(field: FieldInfo) -> list[str]:
    """Return the aliases under which a field is read. The first is the one that a schema shows."""
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias]
    return [each for each in choices if isinstance(each, str)]


def written_keys(record: Any) -> dict[str, str]:
    """Return the key in JSON of each attribute that has an alias."""
    aliases = {name: keys_read(field) for name, field in declared_fields(type(record)).items()}
    return {name: keys[0] for name, keys in aliases.items() if keys}


def as_read(value: Any) -> Any:
    """Return JSON data that validates as this value. Pydantic's own dump may not."""
    if isinstance(value, list | tuple):
        return list(map(as_read, value))
    if isinstance(value, Mapping):
        return jsonable({key: as_read(item) for key, item in value.items()})
    if not is_record(value):
        return jsonable(value)
    keys = written_keys(value)
    try:
        return {keys.get(name, name): as_read(item) for name, item in fields_of(value).items()}
    except InputError:  # Only its own serializer can write some part of it.
        return jsonable(value)


def comparison_key(value: Any, annotation: Any = None) -> str:
    """Return a key that is equal for equivalent values.

    Text goes as in `plain_answer`, numbers by their value, and times by the moment. Sets have no
    order, and neither have lists that `annotation` or a record declares to hold closed labels.
    """
    return json.dumps(_comparable(value, annotation), sort_keys=True)


def _comparable(value: Any, annotation: Any) -> Any:
    if is_record(value):
        kinds = {name: field.annotation for name, field in declared_fields(type(value)).items()}
        return {name: _comparable(item, kinds.get(name)) for name, item in fields_of(value).items()}
    if isinstance(value, Mapping):
        return jsonable({key: _comparable(item, None) for key, item in value.items()})
    if isinstance(value, list | tuple | set | frozenset):
        items = [_comparable(item, None) for item in value]
        has_order = isinstance(value, list | tuple) and not is_list_of_labels(annotation)
        return items if has_order else sorted(items, key=json.dumps)
    if isinstance(value, Decimal) and value.is_finite():
        return int(value) if value == value.to_integral_value() else str(value.normalize())
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    data = jsonable(value)
    return plain_answer(data) if isinstance(data, str) else data


def bare_type(annotation: Any) -> Any:
    """Return the type without `Annotated` and `| None` around it."""
    if get_origin(annotation) is Annotated:
        return bare_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        others = [each for each in get_args(annotation) if each is not type(None)]
        return bare_type(others[0]) if len(others) == 1 else annotation
    return annotation


def is_list_of_labels(annotation: Any) -> bool:
    whole = bare_type(annotation)
    if get_origin(whole) is not list or not get_args(whole):
        return False
    item = bare_type(get_args(whole)[0])
    return get_origin(item) is Literal or isinstance(item, enum.EnumType)
