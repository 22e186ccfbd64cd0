"""JSON Schemas of Python types: a canonical form, and the form that servers are sent."""

import re
from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

_ONE_CHILD = ("items", "additionalProperties", "propertyNames", "contains", "not")
_LIST_OF_CHILDREN = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED_CHILDREN = ("properties", "patternProperties", "$defs")

# What OpenAI's strict mode takes. Validation enforces whatever else the type demands.
_STRICT_KEYWORDS = (
    {"$defs", "$ref", "anyOf", "const", "enum", "type"}
    | {"additionalProperties", "properties", "required", "items", "maxItems", "minItems"}
    | {"exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf"}
    | {"format", "maxLength", "minLength", "pattern"}
)
_STRICT_FORMATS = {
    "date",
    "date-time",
    "duration",
    "time",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
}
_MAX_LABELS = 1000
_MAX_CHARACTERS, _LARGE_ENUM, _MAX_LARGE_ENUM_LENGTH = 120_000, 250, 15_000
_MAX_PROPERTIES = 5000
_MAX_DEPTH = 10


def canonical(schema: Schema) -> Schema:
    """Return the schema without titles, and with its keywords in a fixed order."""
    names = _short_names(schema)

    def tidy(node: Schema) -> Schema:
        if "oneOf" in node:  # A tagged union's branches exclude each other anyway.
            node["anyOf"] = node.pop("oneOf")
        if isinstance(node.get("type"), list):
            rest = {key: value for key, value in node.items() if key != "description"}
            options = [{"type": t} if t == "null" else rest | {"type": t} for t in node["type"]]
            node = {key: node[key] for key in node.keys() - rest.keys()} | {"anyOf": options}
        if "$ref" in node:
            node["$ref"] = f"#/$defs/{names[definition_name(node)]}"
        if "$defs" in node:
            node["$defs"] = dict(sorted((names[k], v) for k, v in node["$defs"].items()))
        return {key: node[key] for key in sorted(node.keys() - {"title", "discriminator"})}

    return rewrite(schema, tidy)


def outline(schema: Schema) -> Schema:
    """Return the schema without descriptions, and without the definitions that it doesn't use."""
    root = {key: value for key, value in schema.items() if key != "$defs"}
    used: Schema = {}
    pending = [root]
    while pending:
        for node in walk(pending.pop()):
            if "$ref" in node and definition_name(node) not in used:
                pending.append(used.setdefault(definition_name(node), resolve(node, schema)))
    return rewrite(
        {**root, "$defs": used}, lambda node: {k: v for k, v in node.items() if k != "description"}
    )


def self_contained(schema: Schema) -> Schema:
    """Return the schema with its references inlined. Where a type recurs, anything is allowed."""
    definitions = {**schema.get("definitions", {}), **schema.get("$defs", {})}

    def expand(node: Schema, open_names: tuple[str, ...]) -> Schema:
        def inline(part: Schema) -> Schema:
            if not isinstance(part.get("$ref"), str):
                return part
            name = part.pop("$ref").rpartition("/")[2]
            if name in open_names or name not in definitions:
                return part
            return expand(definitions[name], (*open_names, name)) | part

        return rewrite({k: v for k, v in node.items() if k not in ("$defs", "definitions")}, inline)

    return expand(schema, ())


def response_format(schema: Schema) -> dict[str, Any]:
    """Return the schema as DSPy's `Config.response_format`, strict where that is possible."""
    closed = rewrite(schema, _close)
    return {"type": "json_schema", "name": "reply", "schema": closed, "strict": _is_strict(closed)}


def resolve(node: Schema, root: Schema) -> Schema:
    """Return the definition that a `$ref` node points to."""
    definition: Schema = root["$defs"][definition_name(node)]
    return definition


def definition_name(node: Schema) -> str:
    return str(node["$ref"]).removeprefix("#/$defs/")


def walk(node: Schema) -> Iterator[Schema]:
    yield node
    for child in _children(node):
        yield from walk(child)


def _short_names(root: Schema) -> dict[str, str]:
    """Pydantic tells namesakes apart by their modules, which a loaded program doesn't have."""
    names: dict[str, str] = {}

    def visit(node: Schema) -> None:
        for part in walk({key: value for key, value in node.items() if key != "$defs"}):
            if "$ref" in part and (name := definition_name(part)) not in names:
                short = re.sub(r"__\d+$", "", name).rpartition("__")[2] or name
                while short in names.values():
                    short += "_"
                names[name] = short
                visit(resolve(part, root))

    visit(root)
    return {name: name for name in root.get("$defs", ())} | names


def _close(node: Schema) -> Schema:
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    # Descriptions go too: they stand in the prompt, and some servers would bill them twice.
    node = {key: value for key, value in node.items() if key in _STRICT_KEYWORDS | {"prefixItems"}}
    if node.get("format") not in _STRICT_FORMATS:
        node.pop("format", None)
    if "properties" in node:
        node["required"] = list(node["properties"])
        node.setdefault("additionalProperties", False)
    elif node.get("type") == "object":
        node.setdefault("additionalProperties", True)
    if "enum" in node and "type" not in node:
        return {"anyOf": [{"enum": [value], "type": _type_of(value)} for value in node["enum"]]}
    return node


def _type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number"}
    return names.get(type(value), "null")


def _is_strict(schema: Schema) -> bool:
    nodes = list(walk(schema))
    return (
        all(node.keys() & {"type", "anyOf", "$ref"} for node in nodes)
        and not any("prefixItems" in node for node in nodes)
        and not any(node.get("additionalProperties", False) is not False for node in nodes)
        and sum(len(node.get("enum", ())) for node in nodes) <= _MAX_LABELS
        and sum(len(node.get("properties", ())) for node in nodes) <= _MAX_PROPERTIES
        and not any(_is_ambiguous(node["anyOf"], schema) for node in nodes if "anyOf" in node)
        and _depth(schema) <= _MAX_DEPTH
        and _is_short_enough(nodes)
    )


def _is_short_enough(nodes: list[Schema]) -> bool:
    def length(values: Any) -> int:
        return sum(len(value) for value in values if isinstance(value, str))

    enums = [node.get("enum", ()) for node in nodes]
    names = [node.get(key, ()) for node in nodes for key in ("properties", "$defs")]
    constants = [node.get("const") for node in nodes]
    return sum(map(length, [*enums, *names, constants])) <= _MAX_CHARACTERS and all(
        len(labels) <= _LARGE_ENUM or length(labels) <= _MAX_LARGE_ENUM_LENGTH for labels in enums
    )


def _is_ambiguous(options: list[Schema], root: Schema) -> bool:
    """Strict mode tells a union's objects apart by their first key, or by its constant value."""
    objects = [(resolve(one, root) if "$ref" in one else one).get("properties") for one in options]
    firsts = [next(iter(fields.items())) for fields in objects if fields]
    openings = [(key, repr(node.get("const", node.get("enum")))) for key, node in firsts]
    return len(set(openings)) < len(openings)


def _depth(node: Schema) -> int:
    return ("properties" in node) + max(map(_depth, _children(node)), default=0)


def _children(node: Schema) -> Iterator[Schema]:
    for key, value in node.items():
        if key in _ONE_CHILD and isinstance(value, dict):
            yield value
        elif key in _LIST_OF_CHILDREN:
            yield from value
        elif key in _NAMED_CHILDREN:
            yield from value.values()


def rewrite(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Return a copy with `change` applied to every node, from the leaves up."""
    copied: Schema = {}
    if not isinstance(node, dict):  # JSON Schema also writes "anything" as true.
        return copied
    for key, value in node.items():
        if key in _ONE_CHILD and isinstance(value, dict):
            value = rewrite(value, change)
        elif key in _LIST_OF_CHILDREN:
            value = [rewrite(child, change) for child in value]
        elif key in _NAMED_CHILDREN:
            value = {name: rewrite(child, change) for name, child in value.items()}
        copied[key] = value
    return change(copied)
