"""A plan's schema and validation, and the references between its steps."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, NotRequired

import pydantic
from typing_extensions import TypeAliasType, TypedDict

from stratagem.runtime.core.text import jsonable, text_of
from stratagem.runtime.lm.adapter.schema import Schema
from stratagem.runtime.tools.parameters import offered
from stratagem.runtime.tools.toolbox import Toolbox, call_schema
from stratagem.signatures.plans import Join, Plan, PlanStep, Ref
from stratagem.signatures.turns import ToolCall


def step_type(tools: Toolbox) -> Any:
    """Return the planner's step type: a union over the tools, with references allowed in it."""

    class _Union:
        def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> Schema:
            ref, join = handler(pydantic.TypeAdapter(Ref | Join).core_schema)["anyOf"]
            return {
                "anyOf": [
                    call_schema(tool, _allow_references(offered(tool.parameters), ref, join))
                    for tool in tools
                ]
            }

    fields: dict[str, Any] = {"id": int, "purpose": str}
    if any(tool.side_effects for tool in tools):
        note = pydantic.Field(description="steps that must succeed first")
        fields["after"] = NotRequired[Annotated[list[int], note]]
    fields["call"] = TypeAliasType("Call", Annotated[ToolCall, _Union()])
    return TypedDict("Step", fields)  # type: ignore[operator]


def as_shown(plan: Plan, tools: Toolbox) -> list[dict[str, Any]]:
    """Return the plan's steps as the planner would have written them."""
    hidden = set() if any(tool.side_effects for tool in tools) else {"after"}
    return [step.model_dump(exclude=hidden) for step in plan.steps]


def faults(plan: Plan, tools: Toolbox, earlier: Collection[int] = ()) -> list[str]:
    """Return the plan's errors. `earlier` has the step ids of previous rounds.

    A step may cite only earlier steps, which rules out cycles.
    """
    found, known = [], set(earlier)
    planned = {step.id for step in plan.steps}
    for step in plan.steps:
        if step.id in known:
            found.append(f"The id {step.id} is used twice.")
        citations = cited(step)
        for other in needed(step, citations):
            if other == step.id and other not in earlier:
                found.append(f"Step {step.id} cites itself.")
            elif other not in known:
                why = "comes later" if other in planned else "doesn't exist"
                found.append(f"Step {step.id} cites step {other}, which {why}.")
        if problem := _call_problem(step, tools, cites=bool(citations)):
            found.append(f"Step {step.id}: {problem}")
        known.add(step.id)
    return found


def _call_problem(step: PlanStep, tools: Toolbox, *, cites: bool) -> str | None:
    if step.tool not in tools or not cites:
        return tools.problem(ToolCall(tool=step.tool, args=fill(step.args, str)))
    # The types of results are known only when the step runs.
    parameters = tools[step.tool].parameters
    missing = set(parameters.get("required", ())) - step.args.keys()
    is_closed = parameters.get("additionalProperties") is False
    if missing or (is_closed and step.args.keys() - parameters["properties"].keys()):
        return f"{step.tool} takes the arguments {', '.join(parameters['properties'])}."
    return None


def _allow_references(node: Schema, ref: Schema, join: Schema) -> Schema:
    """Return the schema with a reference allowed in place of each value inside it."""

    def value(child: Schema) -> Schema:
        options = [_allow_references(option, ref, join) for option in child.get("anyOf", [child])]
        if not any(option.keys() & {"type", "enum", "const"} for option in options):
            return child  # It takes anything already.
        is_text = any(option.get("type") == "string" and "enum" not in option for option in options)
        notes = (
            {"description": child["description"]}
            if "anyOf" in child and "description" in child
            else {}
        )
        references = [dict(ref), dict(join)] if is_text else [dict(ref)]
        return {"anyOf": [*options, *references], **notes}

    node = dict(node)
    if "properties" in node:
        node["properties"] = {name: value(child) for name, child in node["properties"].items()}
    if "prefixItems" in node:
        node["prefixItems"] = [value(child) for child in node["prefixItems"]]
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = value(node[key])
    return node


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
