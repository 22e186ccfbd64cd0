"""The side effects of one run, with all that is nested in it."""

import json
from typing import Any, NamedTuple

from stratagem.runtime.common.record import ToolStep
from stratagem.runtime.common.text import text_of


class ToolResult(NamedTuple):
    """A call as it is recorded, and what the tool returned."""

    step: ToolStep
    value: Any


class WriteLog:
    """Keeps a model that loops or replans from doing the same thing to the world twice.

    Args:
        undone: The log of side effects that have been undone since.
    """

    def __init__(self, undone: "WriteLog | None" = None) -> None:
        # The tools of calls that were given up. They may yet take effect, so nothing undoes them.
        self.unsettled: list[str] = undone.unsettled if undone else []
        self._made: dict[str, ToolResult] = {}

    def find(self, key: str) -> ToolResult | None:
        return self._made.get(key)

    def add(self, key: str, made: ToolResult) -> None:
        self._made[key] = made


def call_key(tool: str, args: dict[str, Any]) -> str:
    """The same for calls that differ only in the order of their arguments, or as 5 and 5.0 do."""
    whole = {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in args.items()}
    return json.dumps([tool, sorted((k, isinstance(v, str), text_of(v)) for k, v in whole.items())])
