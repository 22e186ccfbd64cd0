"""Look-alikes of the user's classes, made from the definitions in a saved schema."""

import collections
import copy
import dataclasses
import enum
import keyword
from collections.abc import Callable
from typing import Annotated, Any, NotRequired

import dspy
import pydantic
from typing_extensions import TypedDict

from stratagem.artifact.migrate import enum_names
from stratagem.artifact.notes import DSPY_TYPES, MODEL_SETTINGS, NOTE
from stratagem.runtime.lm.adapter.schema import Schema

Build = Callable[[Schema], Any]


def class_for(name: str, node: Schema, build: Build) -> type | None:
    """Build the class that a definition describes. Return None for a type alias."""
    note = node.get(NOTE, {})
    made: Any
    match note.get("type"):
        case "TypedDict":
            made = _typed_dict(name, node, build)
        case "dataclass":
            made = _dataclass(name, node, build)
        case "NamedTuple":
            made = _named_tuple(name, node, build)
        case "RootModel":
            root = {key: value for key, value in node.items() if key not in (NOTE, "description")}
            base: Any = pydantic.RootModel
            made = pydantic.create_model(name, __base__=base[build(root)])
        case _ if "properties" in node:
            made = _model(name, node, build)
        case _ if "enum" in node:
            made = _enum(name, node)
        case _:
            return None
    made.__doc__ = node.get("description")
    kind: type = made
    return kind


def dspy_type(name: str, language: str | None = None) -> Any:
    known = getattr(dspy, DSPY_TYPES[DSPY_TYPES.index(name)])
    return known[str(language)] if language and name == "Code" else known


def _model(name: str, node: Schema, build: Build) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = _fields(node, build)
    config: Any = _settings(node) | {"protected_namespaces": (), "defer_build": True}
    return pydantic.create_model(name, __config__=config, **fields)


def _dataclass(name: str, node: Schema, build: Build) -> type:
    fields = []
    for attribute, (kind, field) in _fields(node, build).items():
        if field.is_required():
            fields.append((attribute, Annotated[kind, field], dataclasses.field()))
        else:
            fields.append((attribute, kind, field))
    settings: Any = _settings(node) | {"defer_build": True}
    is_frozen = settings.pop("frozen", False)
    plain = dataclasses.make_dataclass(name, fields, frozen=is_frozen)
    return pydantic.dataclasses.dataclass(plain, config=settings, frozen=is_frozen)


def _typed_dict(name: str, node: Schema, build: Build) -> Any:
    kinds = {
        key: build(child) if key in node.get("required", ()) else NotRequired[build(child)]
        for key, child in node["properties"].items()
    }
    made = TypedDict(name, kinds)  # type: ignore[misc]
    if "additionalProperties" in node:
        settings: Any = _settings(node)
        return pydantic.with_config(settings)(made)
    return made


def _named_tuple(name: str, node: Schema, build: Build) -> type:
    names, items = node[NOTE]["names"], node.get("prefixItems", [])
    defaults = [item["default"] for item in items if "default" in item]
    made = collections.namedtuple(name, names, defaults=defaults)  # type: ignore[misc]
    made.__annotations__ = dict(zip(names, map(build, items), strict=True))
    return made


def _enum(name: str, node: Schema) -> Any:
    values = node["enum"]
    names = node.get(NOTE, {}).get("names") or enum_names(values)
    kind: Any = {"string": enum.StrEnum, "integer": enum.IntEnum}.get(
        node.get("type", ""), enum.Enum
    )
    return kind(name, list(zip(names, values, strict=True)))


def _settings(node: Schema) -> dict[str, Any]:
    saved = node.get(NOTE, {}).get("settings", {})
    settings: dict[str, Any] = {name: bool(saved[name]) for name in MODEL_SETTINGS if name in saved}
    if "additionalProperties" in node:
        settings["extra"] = "forbid" if node["additionalProperties"] is False else "allow"
    return settings


def _fields(node: Schema, build: Build) -> dict[str, tuple[Any, Any]]:
    """Return each attribute's type and pydantic field."""
    fields, aliases = {}, node.get(NOTE, {}).get("aliases", {})
    for number, (key, child) in enumerate(node["properties"].items()):
        alias = aliases.get(key, {"name": key, "read": [key], "written": key})
        attribute = alias["name"] if _is_usable(alias["name"]) else f"field_{number}"
        options = {} if key in node.get("required", ()) else _default(child)
        if alias["read"] != [attribute]:
            first, *others = alias["read"]
            options["validation_alias"] = pydantic.AliasChoices(first, *others) if others else first
        if alias["written"] != attribute:
            options["serialization_alias"] = alias["written"]
        fields[attribute] = build(child), pydantic.Field(**options)
    return fields


def _default(node: Schema) -> dict[str, Any]:
    # A schema doesn't show what a default factory makes. Without a note, it was something empty.
    kinds: dict[Any, Any] = {"array": [], "object": {}, "string": "", "integer": 0, "number": 0.0}
    empty = None if "format" in node else kinds.get(node.get("type"))
    default = node.get("default", node.get(NOTE, {}).get("default", empty))
    options = {"validate_default": default is not None}
    if "default" in node and not isinstance(default, list | dict):
        return options | {"default": default}
    return options | {"default_factory": lambda: copy.deepcopy(default)}


def _is_usable(name: str) -> bool:
    is_taken = name.startswith("_") or keyword.iskeyword(name) or hasattr(pydantic.BaseModel, name)
    return name.isidentifier() and not is_taken
