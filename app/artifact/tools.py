"""Tools in an artifact: described there, given again by whoever loads it, and checked."""

from collections.abc import Iterable

from stratagem.artifact.format import ToolSpec
from stratagem.runtime.adapter.schema import outline
from stratagem.runtime.adapter.shape import describe
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.tools.arguments import SchemaParameters
from stratagem.runtime.tools.schemas import offered, tidy
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox


def tools_of(pattern: Pattern) -> Toolbox:
    tools = getattr(pattern, "tools", None)
    return tools if isinstance(tools, Toolbox) else Toolbox([])


def tool_specs(pattern: Pattern) -> list[ToolSpec]:
    return [
        ToolSpec(
            name=tool.name,
            description=tool.description,
            parameters=tool.parameters,
            side_effects=tool.side_effects,
            approval=bool(tool.approval),
        )
        for tool in tools_of(pattern)
    ]


def tool_difference(saved: Iterable[ToolSpec], given: Toolbox) -> str | None:
    """How the tools' names or parameters differ, in words."""
    specs = {spec.name: spec for spec in saved}
    if specs.keys() != (names := {tool.name for tool in given}):
        return f"it was compiled with the tools {sorted(specs)}, not {sorted(names)}"
    for tool in given:
        before = tidy(specs[tool.name].parameters)
        if isinstance(tool._parameters, SchemaParameters):
            # The first release took a dspy.Tool's arguments as required unless they had defaults.
            still = tool.parameters.get("required", ())
            before["required"] = [name for name in before.get("required", ()) if name in still]
        was, now = (describe(outline(offered(each))) for each in (before, tool.parameters))
        if was != now:
            return f"the tool {tool.name!r} took {was}, and now takes {now}"
    return None


def as_saved(specs: list[ToolSpec], given: Toolbox) -> list[Tool]:
    """The tools in their saved order and words. None loses its side effects or its approval."""
    return [
        Tool(
            given[spec.name],
            description=spec.description,
            side_effects=spec.side_effects or given[spec.name].side_effects,
            approval=given[spec.name].approval or spec.approval,
        )
        for spec in specs
    ]
