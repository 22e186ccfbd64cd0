"""A schema in a few words, for models that aren't shown the schema itself."""

import json
from collections import Counter
from typing import Any

from stratagem.runtime.lm.adapter.schema import Schema, definition_name, walk

_BOUNDS = {
    "format": "{}",
    "minimum": ">= {}",
    "exclusiveMinimum": "> {}",
    "maximum": "<= {}",
    "exclusiveMaximum": "< {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "pattern": "matching {}",
    "minItems": "{} or more",
    "maxItems": "at most {}",
    "description": "{}",
}
_ALWAYS_NAMED = ("Join", "Ref")  # The planner's instruction speaks of them.


def describe(schema: Schema) -> str:
    """Describe a schema, as in `{"tags": [string], "score": integer (>= 0)}`.

    A type that is used more than once, or that is a choice, is named and defined on later lines.
    """
    definitions = schema.get("$defs", {})
    uses = Counter(definition_name(node) for node in walk(schema) if "$ref" in node)
    inlined = {
        name: node
        for name, node in definitions.items()
        if uses[name] == 1 and "anyOf" not in node and name not in _ALWAYS_NAMED
    }
    lines = [_shape(schema, inlined)]
    for name, node in definitions.items():
        if "anyOf" in node:
            lines += [f"{name} is one of:", *(f"- {_shape(one, inlined)}" for one in node["anyOf"])]
        elif name not in inlined:
            lines.append(f"{name} = {_shape(node, inlined)}")
    return "\n".join(lines)


def _shape(node: Schema, inlined: dict[str, Schema]) -> str:
    bounds = {"minItems", "maxItems"} if "prefixItems" in node else set()
    notes = [
        " ".join(text.format(node[key]).split())
        for key, text in _BOUNDS.items()
        if key in node.keys() - bounds
    ]
    bare = _bare(node, inlined)
    return f"{bare} ({', '.join(notes)})" if notes else bare


def _bare(node: Schema, inlined: dict[str, Schema]) -> str:
    def inner(child: Any) -> str:
        return _shape(child, inlined) if isinstance(child, dict) else "any"

    if "$ref" in node:
        name = definition_name(node)
        return inner(inlined[name]) if name in inlined else name
    if "const" in node or "enum" in node:
        return " | ".join(map(_quoted, node.get("enum") or [node["const"]]))
    if "anyOf" in node:
        return " | ".join(map(inner, node["anyOf"]))
    if "prefixItems" in node:
        return f"[{', '.join(map(inner, node['prefixItems']))}]"
    if node.get("type") == "array":
        return f"[{inner(node.get('items'))}, ...]"
    if "properties" in node:
        pairs = (f"{_quoted(key)}: {inner(child)}" for key, child in node["properties"].items())
        return f"{{{', '.join(pairs)}}}"
    if node.get("type") == "object":
        key = inner(node.get("propertyNames", {"type": "string"}))
        return f"{{{key}: {inner(node.get('additionalProperties'))}, ...}}"
    return str(node.get("type", "any"))


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
