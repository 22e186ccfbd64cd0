"""Python types from saved JSON Schemas, built without importing or evaluating anything.

A rebuilt type has the schema of the original, so it gives the same prompts. Validators and
methods are code, and are not in the file.
"""

import copy
import datetime
import enum
import functools
import json
import keyword
import re
import uuid
from typing import Annotated, Any, ForwardRef, Literal, Union

import pydantic
import pydantic_core
from typing_extensions import TypeAliasType

from stratagem.runtime.adapter.schema import Schema, definition_name

_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_FORMATS = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "duration": datetime.timedelta,
    "time": datetime.time,
    "uuid": uuid.UUID,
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
        self._saved = {key: value for key, value in node.items() if key not in _NESTING}

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> Schema:
        nested = {key: value for key, value in handler(core).items() if key in _NESTING}
        return nested | copy.deepcopy(self._saved)


@functools.cache
def builder_for(definitions_json: str) -> "TypeBuilder":
    """The same definitions give the same classes, also after a value has been unpickled."""
    return TypeBuilder(definitions_json)


class TypeBuilder:
    def __init__(self, definitions_json: str) -> None:
        self._source = definitions_json
        self._definitions: dict[str, Schema] = (definitions := json.loads(definitions_json))
        self._aliases = {name: f"Type{number}" for number, name in enumerate(definitions)}
        self._built: dict[str, Any] = {}
        for name in definitions:
            self._named(name)
        namespace = {self._aliases[name]: built for name, built in self._built.items()}
        for built in self._built.values():
            if isinstance(built, type) and issubclass(built, pydantic.BaseModel):
                built.model_rebuild(_types_namespace=namespace)

    def build(self, node: Schema) -> Any:
        base = self._base(node)
        if node.keys() <= _NESTING | {"type", "enum", "const"}:
            return base
        limits = {ours: node[key] for key, ours in _LIMITS.items() if key in node}
        if not _is_regex(limits.get("pattern", "")):
            del limits["pattern"]
        if limits and not node.keys() & {"prefixItems", "format", "$ref"}:
            return Annotated[base, pydantic.Field(**limits), _Keywords(node)]
        return Annotated[base, _Keywords(node)]

    def _base(self, node: Schema) -> Any:
        if "$ref" in node:
            return self._named(definition_name(node))
        if "const" in node or "enum" in node:
            return Literal[tuple(node.get("enum") or [node["const"]])]
        if "anyOf" in node:
            return Union[tuple(map(self.build, node["anyOf"]))]  # noqa: UP007
        if "prefixItems" in node:
            return tuple[tuple(map(self.build, node["prefixItems"]))]  # type: ignore[misc]
        if node.get("type") == "array":
            container: Any = set if node.get("uniqueItems") else list
            return container[self.build(node.get("items", {}))]
        if node.get("type") == "object":
            names, values = node.get("propertyNames"), node.get("additionalProperties")
            key = (
                self.build({"type": "string", **names} if "$ref" not in names else names)
                if names
                else str
            )
            return dict[key, self.build(values) if isinstance(values, dict) else Any]  # type: ignore[valid-type, misc]
        return _FORMATS.get(node.get("format", "")) or _SCALARS.get(node.get("type", ""), Any)

    def _named(self, name: str) -> Any:
        if name not in self._built:
            # Stands in for the type inside itself. The name is ours, never the file's.
            self._built[name] = ForwardRef(self._aliases[name])
            node = self._definitions[name]
            if "properties" in node:
                self._built[name] = _picklable(self._model(name, node), self._source, name)
            elif "enum" in node:
                self._built[name] = _picklable(_enum(name, node), self._source, name)
            else:
                self._built[name] = _alias(TypeAliasType(name, self.build(node)))
        return self._built[name]

    def _model(self, name: str, node: Schema) -> type[pydantic.BaseModel]:
        fields: dict[str, Any] = {}
        for number, (key, child) in enumerate(node["properties"].items()):
            options: dict[str, Any] = {}
            if key not in node.get("required", ()):
                # The schema doesn't show what a default factory makes; most make an empty one.
                default = child.get("default", {"array": [], "object": {}}.get(child.get("type")))
                options["default_factory"] = lambda default=default: copy.deepcopy(default)
                options["validate_default"] = default is not None
            usable = key.isidentifier() and not (
                key.startswith("_") or keyword.iskeyword(key) or hasattr(pydantic.BaseModel, key)
            )
            field = pydantic.Field(alias=key, **options)
            fields[key if usable else f"field_{number}"] = self.build(child), field
        extra: Any = {True: "allow", False: "forbid", None: "ignore"}[
            node["additionalProperties"] is not False if "additionalProperties" in node else None
        ]
        config = pydantic.ConfigDict(extra=extra, protected_namespaces=())
        return pydantic.create_model(
            name, __doc__=node.get("description"), __config__=config, **fields
        )


def _picklable(built: Any, definitions_json: str, name: str) -> Any:
    """No module holds a rebuilt class, so its values are pickled with its definitions."""

    def reduce(value: Any, protocol: int) -> tuple[Any, ...]:
        state = value.value if isinstance(value, enum.Enum) else value.__getstate__()
        return _unpickled, (definitions_json, name, state)

    built.__reduce_ex__ = reduce
    return built


def _unpickled(definitions_json: str, name: str, state: Any) -> Any:
    built = builder_for(definitions_json).build({"$ref": f"#/$defs/{name}"})
    if issubclass(built, enum.Enum):
        return built(state)
    value = built.__new__(built)
    value.__setstate__(state)
    return value


def _enum(name: str, node: Schema) -> Any:
    values = node["enum"]
    names = [re.sub(r"\W", "_", str(value)).upper() for value in values]
    if len(set(names)) < len(names) or not all(name[:1].isalpha() for name in names):
        names = [f"VALUE_{number}" for number in range(len(values))]
    kind: Any = {"string": enum.StrEnum, "integer": enum.IntEnum}.get(
        node.get("type", ""), enum.Enum
    )
    built = kind(name, list(zip(names, values, strict=True)))
    built.__doc__ = node.get("description")
    return built


def _alias(alias: Any) -> Any:
    """DSPy takes no alias as a field's type, so it rides along as an annotation."""
    return Annotated[
        object, pydantic.GetPydanticSchema(lambda _, make: make.generate_schema(alias))
    ]


def _is_regex(pattern: str) -> bool:
    """Whether pydantic's linear-time engine can run it."""
    try:
        pydantic_core.SchemaValidator(pydantic_core.core_schema.str_schema(pattern=pattern))
    except pydantic_core.SchemaError:
        return False
    return True
