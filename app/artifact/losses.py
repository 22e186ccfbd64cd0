"""Differences in behaviour between a saved program and a loaded one, which `load` refuses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dspy

from stratagem.artifact.format import Artifact
from stratagem.artifact.notes import affects_values
from stratagem.artifact.parts import patterns_of
from stratagem.artifact.signatures import code_in
from stratagem.artifact.tools import tools_of
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.parts import roles_of
from stratagem.runtime.core.text import is_data, jsonable
from stratagem.runtime.run.role import Role


def code_in_program(program: dspy.Module) -> list[str]:
    """Name the parts of a program's types that are code, such as validators."""
    # A Role has the types of its pattern's task, and those that the pattern's code gives it.
    parts = [*patterns_of(program).values(), *roles_of(program).values()]
    signatures = {part.signature: None for part in parts if not isinstance(part, Role)}
    return list({code: None for signature in signatures for code in code_in(signature)})


def lost_code(artifact: Artifact, present: list[str]) -> Iterator[str]:
    """Describe the saved validators and the like, unless the types have such code of their own.

    Names are not compared, since a validator may be renamed or moved.
    """
    saved = list(filter(affects_values, artifact.left_out))
    if saved and not any(map(affects_values, present)):
        yield (
            f"It had {', '.join(saved)}. Pass your signature or program as into=, "
            "or in the CLI --signature FILE.py:Class."
        )


def lost_models(artifact: Artifact, roles: dict[str, Any], models: dict[str, Any]) -> Iterator[str]:
    """Describe the roles that lack their own model, or an option that the file could not hold."""
    for path, spec in artifact.roles.items():
        role = roles.get(path)
        if path in models or (role and role.lm):
            continue
        remedy = f"Pass models={{{path!r}: ...}}."
        if spec.own_model:
            yield f"The role {path} had its own model, {spec.own_model}. {remedy}"
        elif lost := [name for name in spec.unsaved_options if not (role and name in role.config)]:
            yield f"The role {path} had options that its model must set: {lost}. {remedy}"


def changed_options(artifact: Artifact, patterns: dict[str, Any]) -> Iterator[str]:
    """Describe the options and tool descriptions that differ from the saved ones."""
    for path, pattern in patterns.items():
        spec = artifact.patterns[path]
        for option, value in pattern.settings().items():
            if is_data(value) and jsonable(value) != spec.settings.get(option, jsonable(value)):
                yield f"{path} had {option}={spec.settings[option]!r}, not {value!r}. Set it back."
        saved, given = (
            [(tool.name, tool.description) for tool in tools]
            for tools in (spec.tools, tools_of(pattern))
        )
        if saved != given:
            yield (
                f"The tools of {path} had other descriptions or another order. "
                "Restore those that `stratagem inspect` shows."
            )


def refuse(file: Path, losses: list[str]) -> None:
    """Raise InputError if there are any losses."""
    if losses:
        raise InputError(
            f"{file} would not behave as it did when saved. {' '.join(losses)} To accept the "
            "difference, pass allow_changes=True, or in the CLI --allow-changes."
        )
