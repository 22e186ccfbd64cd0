"""Making the untuned program that an artifact describes."""

import copy
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import dspy

from stratagem.artifact.contents import patterns_of
from stratagem.artifact.format import Artifact, SignatureSpec, ToolSpec
from stratagem.artifact.signatures import from_spec
from stratagem.artifact.tools import as_saved, tool_difference
from stratagem.runtime.authoring.registry import pattern_named
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.parts import ROOT, SUBAGENTS, outermost
from stratagem.runtime.core.text import is_data, jsonable
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox

_FLAGS = ("documents", "evaluator")
_SUBAGENT = re.compile(rf"{SUBAGENTS}\[([^]]+)\]$")


def build(
    file: Path,
    artifact: Artifact,
    tools: Toolbox,
    hooks: dict[str, Any],
    signature: Any,
    root: str = ROOT,
) -> dspy.Module:
    """Make the program, or its part at `root`. Those with a `signature`'s fields use its types."""
    subagents = {found[1]: path for path in artifact.patterns if (found := _SUBAGENT.search(path))}

    @functools.cache
    def tool(name: str) -> Tool:
        """Return a copy of the given tool, which will get the file's demos, or build it."""
        return (
            copy.deepcopy(tools[name]) if name in tools else Tool(part(subagents[name]), name=name)
        )

    def task_of(spec: SignatureSpec, path: str) -> Any:
        is_own = signature and list(signature.fields) == [*spec.inputs, *spec.outputs]
        return signature if is_own and not _SUBAGENT.search(path) else from_spec(spec)

    def part(path: str) -> dspy.Module:
        spec = artifact.patterns.get(path)
        if spec is None and path in artifact.roles and path not in artifact.modules:
            return dspy.Predict(task_of(artifact.roles[path].signature, path))
        if spec is None or spec.name is None:
            raise InputError(
                f"{file} holds a module that is no named pattern. Use load(path, into=module), "
                "or in the CLI --program FILE.py:NAME."
            )
        kind, within = pattern_named(spec.name), "" if path == ROOT else f"{path}."
        task = part(f"{within}module") if spec.wraps else task_of(spec.signature, path)
        supplies: dict[str, Any] = {name: part(within + name) for name in kind.module_options}
        if spec.tools:
            supplies["tools"] = as_saved(
                spec.tools, Toolbox(tool(each.name) for each in spec.tools)
            )
        if missing := [name for name in spec.needs if name not in hooks]:
            raise InputError(
                f"{file} was compiled with {missing[0]}=, which a file can't hold. Pass it to load"
                + (f", or in the CLI with --{missing[0]}." if missing[0] in _FLAGS else ".")
            )
        supplies |= {name: hooks[name] for name in spec.needs}
        return kind(task, **spec.settings, **supplies)

    if root != ROOT:
        return part(root)
    saved = _tools_to_be_given(artifact, subagents, tools)
    if artifact.report and artifact.report.optimizer == "PatternSearch":
        # Whoever loads it needn't know whether the winner uses what the search was given.
        tools = tools if saved else Toolbox([])
        hooks = hooks if any(spec.needs for spec in artifact.patterns.values()) else {}
    if ROOT in artifact.patterns and (problem := tool_difference(saved.values(), tools)):
        raise InputError(f"{file} doesn't fit the tools given: {problem}. Pass its own tools.")
    if unused := hooks.keys() - {name for s in artifact.patterns.values() for name in s.needs}:
        raise InputError(f"{file} was compiled without {min(unused)}=. Leave it out.")
    program = part(ROOT)
    set_options(program, other_options(artifact, program))  # Of patterns that another one made.
    return program


def _tools_to_be_given(
    artifact: Artifact, subagents: dict[str, str], given: Toolbox
) -> dict[str, ToolSpec]:
    """Return the tools that the caller must pass: a sub-agent, or else the sub-agent's tools."""
    whole = tuple(path for name, path in subagents.items() if name in given)
    return {
        tool.name: tool
        for path, spec in artifact.patterns.items()
        for tool in spec.tools
        if tool.name in given or not (path.startswith(whole) or tool.name in subagents)
    }


def set_options(program: dspy.Module, options: Iterable[tuple[str, str, Any]]) -> None:
    for path, option, value in options:
        setattr(patterns_of(program)[path], option, value)


def searched_patterns(artifact: Artifact, program: dspy.Module) -> list[str]:
    """Return the paths at which a search has exchanged a pattern inside the user's module."""
    if not artifact.report or artifact.report.optimizer not in ("Optimizer", "PatternSearch"):
        return []
    return [
        path
        for path, pattern in outermost(patterns_of(program)).items()
        if path != ROOT
        and path in artifact.patterns
        and artifact.patterns[path].name not in (None, pattern.pattern_name)
    ]


def searched_options(artifact: Artifact, program: dspy.Module) -> list[tuple[str, str, Any]]:
    """Return those of the `other_options` that an optimizer may have chosen."""
    patterns = patterns_of(program)
    return [
        (path, option, value)
        for path, option, value in other_options(artifact, program)
        if option in patterns[path].tunable_options
        or value in [jsonable(s[option]) for s in patterns[path].search_settings if option in s]
    ]


def other_options(artifact: Artifact, program: dspy.Module) -> list[tuple[str, str, Any]]:
    """Return the path, name and saved value of each pattern's option that differs from the file."""
    return [
        (path, option, saved[option])
        for path, pattern in patterns_of(program).items()
        for saved in [artifact.patterns[path].settings if path in artifact.patterns else {}]
        for option, value in pattern.settings().items()
        if option in saved and is_data(value) and jsonable(value) != saved[option]
    ]
