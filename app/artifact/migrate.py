"""Support for artifacts that earlier releases wrote. No other module knows how they differ."""

import json
import re
from typing import Any

import dspy

from stratagem.artifact.format import Artifact
from stratagem.runtime.core.parts import SUBAGENTS, roles_of
from stratagem.runtime.core.task import own_instructions
from stratagem.runtime.lm.adapter.schema import Schema
from stratagem.runtime.tools.parameters import SchemaParameters
from stratagem.runtime.tools.tool import Tool


def saved_parts(artifact: Artifact, parts: dict[str, Any]) -> dict[str, Any]:
    """Return the parts that the file should hold. The first release saved no sub-agents."""
    if any(f"{SUBAGENTS}[" in path for path in artifact.patterns):
        return parts
    return {path: part for path, part in parts.items() if f"{SUBAGENTS}[" not in path}


def fill_in(artifact: Artifact, program: dspy.Module) -> None:
    """Complete a file from before adapters were saved, from the program that it is loaded into.

    Such a file has no text for DSPy's default instructions, even where they name other fields.
    """
    vars(program)["_adapter_is_unknown"] = artifact.adapter is None
    for path, role in roles_of(program).items() if artifact.adapter is None else ():
        saved = artifact.roles[path].signature if path in artifact.roles else None
        if saved and not (saved.instructions or own_instructions(role.signature)):
            saved.instructions = role.signature.instructions


def has_unknown_adapter(program: dspy.Module) -> bool:
    """True for a program from such a file, which `save` must not claim an adapter for."""
    return bool(vars(program).get("_adapter_is_unknown"))


def enum_names(values: list[Any]) -> list[str]:
    """Name an enum's members after their values. The first release saved no names."""
    names = [re.sub(r"\W", "_", str(value)).upper() for value in values]
    if len(set(names)) < len(names) or not all(name[:1].isalpha() for name in names):
        return [f"VALUE_{number}" for number in range(len(values))]
    return names


def is_same_history(saved: str, current: str) -> bool:
    """True for two forms of an optional history. The first release saved its JSON Schema."""
    return current == json.dumps({"dspy": "History", "optional": True}) and '"messages"' in saved


def tool_parameters(saved: Schema, tool: Tool) -> Schema:
    """Correct a `dspy.Tool`'s saved schema. The first release required every argument of one."""
    if not isinstance(tool._parameters, SchemaParameters):
        return saved
    required = tool.parameters.get("required", ())
    return saved | {"required": [name for name in saved.get("required", ()) if name in required]}
