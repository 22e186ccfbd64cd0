"""Serialization and validation of a paused run's state."""

import json
import math
import re
import secrets
from collections.abc import Mapping
from typing import Any, Literal

import dspy
import pydantic

from stratagem.runtime.core.context import current
from stratagem.runtime.core.errors import ApprovalNeeded, InputError
from stratagem.runtime.core.journal import Journal, SavedEntry, pending_calls
from stratagem.runtime.core.media import as_data, data_or_text
from stratagem.runtime.core.parts import parts_of, roles_of
from stratagem.runtime.core.text import digest, is_data
from stratagem.runtime.lm.adapter.prompt import system_message
from stratagem.runtime.tools.provided import IDENTIFIERS, identity_of
from stratagem.runtime.tools.tool import ForeignTool, tools_within

FORMAT = 2
MAX_STATE_BYTES = 16_000_000
_ESCAPE = "$json"
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_DAMAGED = "This state is damaged: {}. Pass the text of ApprovalNeeded.state unchanged."


class PausedRun(pydantic.BaseModel, extra="forbid"):
    """The state's structure.

    Attributes:
        program: A digest of the program's prompts and tools.
        provided: For each provided value, a digest of its identity with `salt`. Format 1 has one
            only for a text, an integer or a UUID.
    """

    format: Literal[1, 2]
    program: str
    salt: str
    provided: dict[str, str]
    inputs: dict[str, Any]
    seconds: float
    journal: list[SavedEntry]


def pause(
    program: dspy.Module, inputs: Mapping[str, Any], journal: Journal, seconds: float
) -> ApprovalNeeded:
    """Return the error that pauses a run. Raise `InputError` if it could not be resumed."""
    for agent in parts_of(program, dspy.ReAct).values():
        if names := [tool.name for tool in tools_within(agent) if not tool.read_only]:
            raise InputError(
                f"The run can't pause for approval, since a plain dspy.ReAct would call "
                f"{', '.join(names)} again on resuming. "
                "Use stratagem.ReAct, or declare the tools with @stratagem.read_only."
            )
    entries = journal.saved()
    saved_inputs = {name: each if is_data(each) else as_data(each) for name, each in inputs.items()}
    state = write_state(program, saved_inputs, entries, seconds)
    if (size := len(state.encode())) > MAX_STATE_BYTES:
        raise InputError(
            f"The run can't pause for approval, since its state would take {size:,} bytes, and the "
            f"limit is {MAX_STATE_BYTES:,}. Pass an id or a path in place of a large value."
        )
    return ApprovalNeeded([call for _, call in pending_calls(entries)], state)


def write_state(
    program: dspy.Module, inputs: dict[str, Any], entries: list[SavedEntry], seconds: float
) -> str:
    salt = secrets.token_hex(16)
    paused = PausedRun(
        format=2,
        program=_program_digest(program),
        salt=salt,
        provided=_provided_digests(program, salt, FORMAT),
        inputs=inputs,
        seconds=round(seconds, 3),
        journal=entries,
    )
    data = _escaped(paused.model_dump(exclude_defaults=True))
    return json.dumps(data | {"checksum": _checksum(data)}, ensure_ascii=False, allow_nan=False)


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
        paused = PausedRun.model_validate(_unescaped(data))
    except (ValueError, TypeError):
        raise InputError(_DAMAGED.format("parts of it are missing")) from None
    if paused.program != _program_digest(program):
        raise InputError(
            "This state is from another program, or from this one before its prompts, options or "
            "tools changed. Resume it with the pattern that paused, as it was then."
        )
    now = _provided_digests(program, paused.salt, paused.format)
    for name in sorted(now.keys() | paused.provided.keys()):
        if paused.provided.get(name) != now.get(name):
            raise InputError(
                f"The run paused with another value for {name!r}. Provide the one that it had. "
                "Give a token that may be renewed as a pydantic.SecretStr."
            )
    return paused


def _escaped(data: Any) -> Any:
    """Escape the values that strict JSON or a database rejects, such as NaN, as nested JSON."""
    if isinstance(data, list | tuple):
        return list(map(_escaped, data))
    if isinstance(data, dict) and not any(k == _ESCAPE or _UNSTORABLE.search(k) for k in data):
        return {key: _escaped(item) for key, item in data.items()}
    is_refused = (
        isinstance(data, dict)
        or (isinstance(data, float) and not math.isfinite(data))
        or (isinstance(data, str) and _UNSTORABLE.search(data))
    )
    return {_ESCAPE: json.dumps(data)} if is_refused else data


def _unescaped(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(_unescaped, data))
    if not isinstance(data, dict):
        return data
    if data.keys() == {_ESCAPE}:
        return json.loads(data[_ESCAPE])
    return {key: _unescaped(item) for key, item in data.items()}


def _checksum(data: Any) -> str:
    """Return a checksum that survives a database reordering the keys or writing 1.0 as 1."""

    def number(text: str) -> float | int:
        return int(value) if (value := float(text)).is_integer() else value

    return digest(json.loads(json.dumps(data), parse_float=number))


def _program_digest(program: dspy.Module) -> str:
    """Return a digest of the prompts and tools, which survives saving and a change of model."""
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


def _provided_digests(program: dspy.Module, salt: str, version: int) -> dict[str, str]:
    needed = {name for tool in tools_within(program) for name in tool._parameters.provided}
    values = {name: value for name, value in current().provided.items() if name in needed}
    if version == 1:
        return {k: digest(salt, v) for k, v in values.items() if isinstance(v, IDENTIFIERS)}
    return {name: digest(salt, identity_of(value)) for name, value in values.items()}
