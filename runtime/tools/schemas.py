"""The JSON Schema of a tool's arguments, in the forms in which it is kept and offered."""

import json
from typing import Any

from stratagem.runtime.lm.adapter.schema import Schema, canonical, rewrite, self_contained

_NULL = {"type": "null"}
_BRANCHES = ("allOf", "anyOf", "oneOf")
_MAY_ADD_PROPERTIES = {*_BRANCHES, "$ref", "patternProperties", "if", "dependentSchemas"}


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
