"""Coercing JSON data to a schema, where that is unambiguous."""

import json
from typing import Any

from stratagem.runtime.lm.adapter.schema import Schema, resolve

_KINDS: dict[str, Any] = {"object": dict, "array": list, "string": str, "null": type(None)}


def fitted(value: Any, schema: Schema) -> Any:
    """Return the data without keys that the schema lacks, and with the schema's labels.

    So "3" becomes 3 where 3 is a label, and the other way round. Nothing else is changed.
    """

    def fit(part: Any, node: Schema) -> Any:
        if "$ref" in node:
            return fit(part, resolve(node, schema))
        if "anyOf" in node:
            forms = [fit(part, option) for option in node["anyOf"] if may_be(part, option)]
            return part if not forms or part in forms else max(forms, key=lambda f: len(str(f)))
        if labels := _labels(node):
            return part if part in labels else next(iter(_spelled_like(part, labels)), part)
        if isinstance(part, list):
            fixed = node.get("prefixItems", [])
            nodes = [*fixed, *[node.get("items", {})] * (len(part) - len(fixed))]
            return list(map(fit, part, nodes))
        if isinstance(part, dict):
            known, others = node.get("properties"), node.get("additionalProperties")
            return {
                key: fit(item, (known or {}).get(key, others if isinstance(others, dict) else {}))
                for key, item in part.items()
                if known is None or key in known or others not in (None, False)
            }
        return part

    def may_be(part: Any, option: Schema) -> bool:
        node = resolve(option, schema) if "$ref" in option else option
        if labels := _labels(node):
            return part in labels or bool(_spelled_like(part, labels))
        if "type" not in node:
            return True
        if not isinstance(part, _KINDS.get(node["type"], int | float)):
            return False
        tags = {key: child for key, child in node.get("properties", {}).items() if _labels(child)}
        return all(key in part for key in node.get("required", ())) and all(
            may_be(part[key], child) for key, child in tags.items() if key in part
        )

    return fit(value, schema)


def _labels(node: Schema) -> list[Any]:
    return list(node.get("enum") or ([node["const"]] if "const" in node else []))


def _spelled_like(value: Any, labels: list[Any]) -> list[Any]:
    return [label for label in labels if _spelling(label) == _spelling(value)]


def _spelling(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
