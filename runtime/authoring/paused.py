"""A paused run's state: writing it, and reading it for the program that it belongs to."""

import json
import secrets
from collections.abc import Mapping
from typing import Any, Literal

import dspy
import pydantic

from stratagem.runtime.adapter.prompt import system_message
from stratagem.runtime.common.errors import ApprovalNeeded, InputError
from stratagem.runtime.common.media import as_data, data_or_text
from stratagem.runtime.common.parts import parts_of, roles_of
from stratagem.runtime.common.text import digest
from stratagem.runtime.context.context import current
from stratagem.runtime.context.journal import Journal, SavedEntry, waiting_in
from stratagem.runtime.tools.provided import IDENTIFIERS
from stratagem.runtime.tools.tool import ForeignTool, tools_within

FORMAT = 1
_DAMAGED = "This state is damaged: {}. Pass the text of ApprovalNeeded.state unchanged."


class PausedRun(pydantic.BaseModel, extra="forbid"):
    """The state's structure.

    Attributes:
        program: A digest of the program's prompts and tools.
        provided: For each provided text, integer or UUID, a digest of it with `salt`.
    """

    format: Literal[1]
    program: str
    salt: str
    provided: dict[str, str]
    inputs: dict[str, Any]
    seconds: float
    journal: list[SavedEntry]


def pause(
    program: dspy.Module, inputs: Mapping[str, Any], journal: Journal, seconds: float
) -> ApprovalNeeded:
    salt = secrets.token_hex(16)
    paused = PausedRun(
        format=1,
        program=_program_digest(program),
        salt=salt,
        provided=_provided_digests(program, salt),
        inputs=as_data(dict(inputs)),
        seconds=round(seconds, 3),
        journal=journal.saved(),
    )
    data = paused.model_dump(mode="json", exclude_defaults=True)
    state = json.dumps(data | {"checksum": _checksum(data)}, ensure_ascii=False)
    return ApprovalNeeded([call for _, call in waiting_in(paused.journal)], state)


def read_paused(program: dspy.Module, state: str | bytes) -> PausedRun:
    try:
        data = json.loads(state)
    except (TypeError, ValueError, RecursionError):
        raise InputError(_DAMAGED.format("it is not JSON text")) from None
    if not (isinstance(data, dict) and type(data.get("format")) is int and "checksum" in data):
        raise InputError(_DAMAGED.format("it is not that of a paused run"))
    if data["format"] > FORMAT:
        raise InputError(
            f"This state has format {data['format']}, but this version reads {FORMAT}. "
            "Upgrade Stratagem."
        )
    if data.pop("checksum") != _checksum(data):
        raise InputError(_DAMAGED.format("its checksum doesn't match"))
    try:
        paused = PausedRun.model_validate(data)
    except pydantic.ValidationError:
        raise InputError(_DAMAGED.format("parts of it are missing")) from None
    if paused.program != _program_digest(program):
        raise InputError(
            "This state is from another program, or from this one before its prompts, options or "
            "tools changed. Resume it with the pattern that paused, as it was then."
        )
    now = _provided_digests(program, paused.salt)
    for name in sorted(now.keys() | paused.provided.keys()):
        if paused.provided.get(name) != now.get(name):
            raise InputError(
                f"The run paused with another value for {name!r}. Provide the one that it had."
            )
    return paused


def _checksum(data: Any) -> str:
    """The same after a database has reordered the keys, or has written 1.0 as 1."""

    def number(text: str) -> float | int:
        return int(value) if (value := float(text)).is_integer() else value

    return digest(json.loads(json.dumps(data), parse_float=number))


def _program_digest(program: dspy.Module) -> str:
    """The same for a program and for the one loaded from its file, on any model."""
    roles = {
        path: [system_message(role.signature), list(role.signature.fields), _demos(role)]
        for path, role in roles_of(program).items()
    }
    names = [
        getattr(part, "pattern_name", None) for part in parts_of(program, dspy.Module).values()
    ]
    own = [tool for tool in tools_within(program) if not isinstance(tool, ForeignTool)]
    tools = {digest(tool.name, tool.description, tool.parameters) for tool in own}
    return digest(roles, names, sorted(tools))


def _demos(role: dspy.Predict) -> list[Any]:
    fields = role.signature.fields
    return [{k: data_or_text(demo[k]) for k in fields if k in demo} for demo in role.demos]


def _provided_digests(program: dspy.Module, salt: str) -> dict[str, str]:
    needed = {name for tool in tools_within(program) for name in tool._parameters.provided}
    return {
        name: digest(salt, value)
        for name, value in current().provided.items()
        if name in needed and isinstance(value, IDENTIFIERS)
    }
