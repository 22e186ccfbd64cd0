"""Tools in an artifact: described there, given again by whoever loads it, and checked."""

from collections.abc import Iterable

from stratagem.artifact.format import ToolSpec
from stratagem.artifact.migrate import tool_parameters
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.lm.adapter.schema import outline
from stratagem.runtime.lm.adapter.shape import describe
from stratagem.runtime.tools.parameters import offered, tidy
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox


def tools_of(pattern: Pattern) -> Toolbox:
    tools = getattr(pattern, "tools", None)
    return tools if isinstance(tools, Toolbox) else Toolbox([])


def tool_specs(pattern: Pattern) -> list[ToolSpec]:
    """Describe a pattern's tools. A loaded one keeps the read-only declarations of its file."""
    saved = vars(pattern).get("_saved_read_only", {})
    return [
        ToolSpec(
            name=tool.name,
            description=tool.description,
            parameters=tool.parameters,
            side_effects=tool.side_effects,
            read_only=saved.get(tool.name, tool.read_only) and not tool.side_effects,
            approval=bool(tool.approval),
        )
        for tool in tools_of(pattern)
    ]


def tool_difference(saved: Iterable[ToolSpec], given: Toolbox) -> str | None:
    """Describe how the tools' names or parameters differ, if they do."""
    specs = {spec.name: spec for spec in saved}
    if specs.keys() != (names := {tool.name for tool in given}):
        return f"it was compiled with the tools {sorted(specs)}, not {sorted(names)}"
    for tool in given:
        before = tool_parameters(tidy(specs[tool.name].parameters), tool)
        was, now = (describe(outline(offered(each))) for each in (before, tool.parameters))
        if was != now:
            return f"the tool {tool.name!r} took {was}, and now takes {now}"
    return None


def as_saved(specs: list[ToolSpec], given: Toolbox) -> list[Tool]:
    """Return the tools with their saved order and descriptions.

    A file can add side effects or approval to a tool. Only the tool's code can make it read-only.
    """
    return [
        Tool(
            given[spec.name],
            description=spec.description,
            side_effects=spec.side_effects or None,
            approval=given[spec.name].approval or spec.approval,
        )
        for spec in specs
    ]
