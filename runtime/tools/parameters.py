"""A tool's parameters: their JSON Schema, and the validation of a model's arguments."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, NotRequired, get_args, get_origin, get_type_hints

import dspy
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from stratagem.runtime.core.errors import InputError, explain
from stratagem.runtime.core.text import jsonable
from stratagem.runtime.lm.adapter.schema import Schema, canonical, rewrite, self_contained, walk
from stratagem.runtime.tools.provided import SCHEMA_MARKER, is_provided

_CONFIG = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
_MARKED_REQUIRED = " (Required)"  # How DSPy's conversion of an MCP tool ends a description.
_UNDESCRIBED = "No description provided."
_NULL = {"type": "null"}
_BRANCHES = ("allOf", "anyOf", "oneOf")
_MAY_ADD_PROPERTIES = {*_BRANCHES, "$ref", "patternProperties", "if", "dependentSchemas"}


class ProvidedParameter(NamedTuple):
    annotation: Any
    is_required: bool


class Parameters:
    """Parameters with Python types. `check` converts, or raises ValueError.

    Attributes:
        defaults: The default values of the optional parameters, where known.
        provided: The parameters that the caller gives.
    """

    def __init__(
        self,
        types: Mapping[str, Any],
        optional: set[str],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.defaults = dict(defaults or {})
        self.provided = {
            k: ProvidedParameter(v, k not in optional) for k, v in types.items() if is_provided(v)
        }
        own = {name: kind for name, kind in types.items() if name not in self.provided}
        fields = {k: NotRequired[v] if k in optional else v for k, v in own.items()}
        arguments = pydantic.with_config(_CONFIG)(TypedDict("Arguments", fields))  # type: ignore[operator]
        self._validator: pydantic.TypeAdapter[dict[str, Any]] = pydantic.TypeAdapter(arguments)
        schema = self._validator.json_schema(schema_generator=_WithEnumNames)
        if any(SCHEMA_MARKER in node for node in walk(schema)):
            raise InputError("Provided marks a tool's own parameter, and not a field of a record")
        self.schema = tidy(schema)
        for name, node in self.schema["properties"].items():
            if description := _description_of(own[name]):
                node["description"] = "; ".join(
                    filter(None, [description, node.get("description")])
                )
            if self.defaults.get(name) is not None:
                with suppress(InputError):  # A default that is not JSON is left out.
                    node["default"] = jsonable(self.defaults[name])

    def check(self, args: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._validator.validate_python(without_nulls(dict(args), self.schema))
        except pydantic.ValidationError as error:
            raise ValueError(explain(error)) from None


class SchemaParameters(Parameters):
    """Parameters known by their JSON Schema alone."""

    def __init__(
        self, schema: Schema, provided: Mapping[str, ProvidedParameter] | None = None
    ) -> None:
        declared = closed(schema if "$schema" in schema else in_latest_draft(schema))
        self._declared = declared | self_contained(declared) if "$ref" not in schema else declared
        self.schema = tidy(declared)
        self.provided = dict(provided or {})
        self.defaults = {k: node.get("default") for k, node in self.schema["properties"].items()}

    def check(self, args: Mapping[str, Any]) -> dict[str, Any]:
        import jsonschema
        import referencing

        given: dict[str, Any] = without_nulls(jsonable(args), self.schema)
        schema = self._declared
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        # An empty registry, or the library would fetch the addresses that a schema refers to.
        errors = kind(schema, registry=referencing.Registry()).iter_errors(given)
        if error := jsonschema.exceptions.best_match(errors):
            raise ValueError(": ".join([*map(str, error.path), error.message]))
        return given


class _WithEnumNames(GenerateJsonSchema):
    """Adds member names to the schema of a non-string enum, whose values say nothing alone."""

    def enum_schema(self, schema: Any) -> Schema:
        node: Schema = super().enum_schema(schema)
        members: list[Enum] = schema["members"]
        if not all(isinstance(member.value, str) for member in members):
            names = ", ".join(f"{member.value} is {member.name}" for member in members)
            node["description"] = "; ".join(filter(None, [node.get("description"), names]))
        return node


def parameters_of(function: Callable[..., Any], name: str) -> Parameters:
    try:
        declared = inspect.signature(function).parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY for p in declared):
            raise TypeError("its parameters can't be passed by name")
        fixed = getattr(function, "keywords", {})  # What a partial has set is not the model's.
        named = [
            p
            for p in declared
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in fixed
        ]
        types = _types_of(named, function)
        defaults = {p.name: p.default for p in named if p.default is not p.empty}
        optional = set(defaults)
        for p in named:
            if isinstance(p.default, FieldInfo):  # As in `k: int = Field(3, ge=1)`.
                types[p.name] = Annotated[types[p.name], p.default]
                optional -= {p.name} if p.default.is_required() else set()
                del defaults[p.name]
        return Parameters(types, optional, defaults)
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        raise InputError(
            f"{name} can't be a tool: {str(error).splitlines()[0]}. "
            "Wrap it in a function whose parameters have types that JSON can carry."
        ) from None


def parameters_declared_by(tool: dspy.Tool, own: Parameters) -> Parameters:
    """Return the function's parameters, or the tool's if it declares more than they do."""
    declared = {name: dict(node) for name, node in tool.args.items() if name not in own.provided}
    notes, typed = tool.arg_desc or {}, own.schema["properties"]
    for name in declared.keys() & notes.keys():
        if (description := notes[name].removesuffix(_MARKED_REQUIRED)) != _UNDESCRIBED:
            declared[name].setdefault("description", description)
    if any(_declares_more(node, typed.get(name)) for name, node in declared.items()):
        # For an argument taken by **kwargs, only its description can mark it as required.
        required = [
            name
            for name in declared
            if name in own.schema.get("required", ())
            or notes.get(name, "").endswith(_MARKED_REQUIRED)
        ]
        return SchemaParameters({"properties": declared, "required": required}, own.provided)
    for name, node in typed.items():
        if description := declared.get(name, {}).get("description"):
            node["description"] = description
    return own


def _declares_more(declared: Schema, typed: Schema | None) -> bool:
    notes = {"default", "description"}
    return typed is None or bool(declared.keys() - notes and not typed.keys() - notes)


def _types_of(parameters: Iterable[inspect.Parameter], function: Any) -> dict[str, Any]:
    """Resolve the parameters' annotations. The return type may exist only for a type checker."""
    while isinstance(function, functools.partial):
        function = function.func
    routine = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    written = {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}
    names = getattr(routine, "__globals__", {})
    return get_type_hints(SimpleNamespace(__annotations__=written), names, include_extras=True)


def _description_of(annotation: Any) -> str:
    """Return the description in `Annotated[str, "..."]`, also if that is nested in the type."""
    parts = get_args(annotation)
    texts = [part for part in parts if isinstance(part, str)]
    if get_origin(annotation) is Annotated and texts:
        return texts[0]
    return next(filter(None, map(_description_of, parts)), "")


def closed(schema: Schema) -> Schema:
    """Return the schema with unknown arguments forbidden, unless a keyword may declare them."""
    is_open = schema.keys() & _MAY_ADD_PROPERTIES
    return schema if is_open else {"additionalProperties": False, **schema}


def in_latest_draft(schema: Schema) -> Schema:
    """Convert Draft 7 tuples, which are lists in `items`, to `prefixItems`."""

    def renamed(node: Schema) -> Schema:
        if isinstance(node.get("items"), list):
            node["prefixItems"] = [in_latest_draft(item) for item in node.pop("items")]
        return node

    return rewrite(schema, renamed)


def tidy(schema: Schema) -> Schema:
    """Normalize a schema of any draft to one object with properties and no references."""
    whole = self_contained({"type": "object", **in_latest_draft(schema)})
    return canonical(_as_one_object({"properties": {}, **rewrite(whole, _as_one_object)}))


def offered(parameters: Schema) -> Schema:
    """Return the schema that a model is shown, with defaults in the descriptions.

    A strict schema makes the model name every property, so null may stand for an optional one.
    """
    return rewrite(parameters, _with_optional_properties)


def without_nulls(value: Any, node: Schema) -> Any:
    """Remove the nulls that stand for omitted properties, at any depth."""
    if not isinstance(value, list | dict):
        return value
    options = node.get("anyOf", [node])
    if isinstance(value, list):
        items = next((option["items"] for option in options if "items" in option), None)
        return [without_nulls(item, items) for item in value] if isinstance(items, dict) else value
    objects = [option for option in options if option.get("type") == "object"]
    if not (isinstance(value, dict) and objects):
        return value
    fitting = max(objects, key=lambda option: len(value.keys() & option.get("properties", {})))
    properties, others = fitting.get("properties", {}), fitting.get("additionalProperties")
    kept = {}
    for name, item in value.items():
        child = properties.get(name, others if isinstance(others, dict) else {})
        is_optional = name not in fitting.get("required", ()) and (name in properties or not others)
        if item is not None or not is_optional or _null_is_a_value(child):
            kept[name] = without_nulls(item, child)
    return kept


def _null_is_a_value(node: Schema) -> bool:
    """True if null differs from the default, as in `limit: int | None = 10`."""
    return _NULL in node.get("anyOf", ()) and node.get("default") is not None


def _with_optional_properties(node: Schema) -> Schema:
    if "properties" not in node:
        return node
    properties = {}
    for name, child in node["properties"].items():
        if name not in node.get("required", ()):
            if (default := child.get("default")) is not None:
                notes = [child.get("description"), f"default {_quoted(default)}"]
                child = child | {"description": ", ".join(filter(None, notes))}
            if _NULL not in child.get("anyOf", [child]):
                child = {"anyOf": [child, _NULL]}
        properties[name] = child
    return node | {"properties": properties}


def _as_one_object(node: Schema) -> Schema:
    """Merge the properties of an object's branches into it. Validation still uses the branches."""
    if "properties" not in node or not node.keys() & set(_BRANCHES):
        return node
    properties, required = dict(node["properties"]), list(node.get("required", ()))
    for keyword in _BRANCHES:
        for branch in node.pop(keyword, ()):
            required += branch.get("required", ()) if keyword == "allOf" else ()
            for name, child in branch.get("properties", {}).items():
                known = properties.setdefault(name, child)
                if known != child and name not in node["properties"]:
                    properties[name] = {"anyOf": [*known.get("anyOf", [known]), child]}
    return node | {"properties": properties} | ({"required": required} if required else {})


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
