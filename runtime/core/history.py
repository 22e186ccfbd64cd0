"""The entries of a `dspy.History`: a task's fields, or chat messages with `role` and `content`."""

from collections.abc import Container, Mapping
from typing import Any, get_args

import dspy
from pydantic.fields import FieldInfo

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.media import from_data
from stratagem.runtime.core.text import text_of
from stratagem.signatures.turns import ToolCall

Entry = Mapping[str, Any]

TOOL_RESULTS = "_tool_results"  # No field's name starts so.
SYSTEM_ROLES = ("system", "developer")
_ROLES = ("user", "assistant", "tool", *SYSTEM_ROLES)


def is_history(field: FieldInfo) -> bool:
    kind = field.annotation
    return kind is dspy.History or set(get_args(kind)) == {dspy.History, type(None)}


def history_inputs(signature: Any) -> list[str]:
    return [name for name, field in signature.input_fields.items() if is_history(field)]


def entries_of(history: Any) -> list[Entry]:
    """Return the entries of a `dspy.History`, of its JSON data, or of None."""
    if history is None:
        return []
    return list(history["messages"] if isinstance(history, Mapping) else history.messages)


def role_of(entry: Entry, fields: Container[str]) -> str | None:
    """Return a chat message's role, or None for an entry of fields."""
    is_message = (
        "role" in entry and "role" not in fields and entry.keys() & {"content", "tool_calls"}
    )
    return str(entry["role"]) if is_message else None


def content_of(message: Entry) -> list[Any]:
    """Return a chat message's texts and media."""
    content = from_data(message.get("content"))
    parts = content if isinstance(content, list) else [content]
    calls = [
        f"Called: {text_of(call.get('function', call))}" for call in message.get("tool_calls") or ()
    ]
    return [_part(part) for part in parts if part] + calls


def findings_of(entry: Entry) -> list[str]:
    return [call_of(made).finding(made["result"]) for made in entry.get(TOOL_RESULTS, ())]


def call_of(made: Mapping[str, Any]) -> ToolCall:
    return ToolCall(tool=made["tool"], args=made["args"])


def check_history(name: str, history: Any, fields: Container[str]) -> None:
    """Refuse an entry of which a model would be shown nothing."""
    for number, entry in enumerate(entries_of(history), 1):
        which, role = f"Entry {number} of {name!r}", role_of(entry, fields)
        if role is not None and role not in _ROLES:
            raise InputError(f"{which} has the role {role[:40]!r}. Use one of {', '.join(_ROLES)}.")
        if role is None and not any(key in fields for key in entry):
            raise InputError(f"{which} holds neither the task's fields nor a role and content.")
        try:
            findings_of(entry)
            if role:
                content_of(entry)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"{which} is damaged. Pass it on as run.history gave it.") from None


def _part(part: Any) -> Any:
    if isinstance(part, dspy.Type):
        return part
    if isinstance(part, Mapping) and part.get("type") == "image_url":
        return dspy.Image(url=part["image_url"]["url"])
    return text_of(part.get("text", part) if isinstance(part, Mapping) else part)
