"""References to earlier steps inside a step's arguments."""

from collections.abc import Callable
from typing import Any

from stratagem.runtime.core.text import jsonable, text_of
from stratagem.runtime.lm.adapter.schema import Schema
from stratagem.signatures.plans import PlanStep


def cited(step: PlanStep) -> list[int]:
    """Return the ids of the steps whose results its arguments use."""
    found: list[int] = []
    fill(step.args, lambda number: found.append(number))
    return found


def needed(step: PlanStep, citations: list[int]) -> list[int]:
    """Return the ids of a step's dependencies: those that it cites, and those in `after`."""
    return list(dict.fromkeys([*citations, *step.after]))


def fill(args: dict[str, Any], result_of: Callable[[int], Any]) -> dict[str, Any]:
    """Return the arguments with each reference replaced by its result, which is not searched."""

    def filled(value: Any) -> Any:
        match value:
            case {"result_of": int(number)} if len(value) == 1 and not isinstance(number, bool):
                return result_of(number)
            case {"join": list(pieces)} if len(value) == 1:
                return "".join(text_of(filled(piece)) for piece in pieces)
            case dict():
                return {key: filled(item) for key, item in value.items()}
            case list():
                return [filled(item) for item in value]
        return value

    return {name: filled(value) for name, value in jsonable(args).items()}


def as_declared(value: Any, node: Schema) -> Any:
    """Convert values to text wherever the schema allows only a string."""
    options = [one for one in node.get("anyOf", [node]) if one.get("type") != "null"]
    if value is None or len(options) != 1:
        return value
    (only,) = options
    if only.get("type") == "string":
        return text_of(value)
    if isinstance(value, list) and "items" in only:
        return [as_declared(item, only["items"]) for item in value]
    if isinstance(value, dict) and (declared := only.get("properties")):
        return {key: as_declared(item, declared.get(key, {})) for key, item in value.items()}
    return value
