"""A run's conversation: fitting its history to the context window, and making the next turn's."""

from itertools import accumulate
from typing import Any

import dspy

from stratagem.runtime.common.history import (
    SYSTEM_ROLES,
    TOOL_RESULTS,
    entries_of,
    history_inputs,
    role_of,
)
from stratagem.runtime.common.media import data_or_text
from stratagem.runtime.common.record import RunRecord, ToolStep, calls_behind
from stratagem.runtime.common.text import text_of

_MOST_CHARACTERS_KEPT = 20_000


class Conversation:
    """Args:
        inputs: The run's own. Dropping turns replaces the history in them.

    Attributes:
        turns_dropped: How many of the oldest turns have been dropped.
    """

    def __init__(self, task: Any, inputs: dict[str, Any]) -> None:
        self.turns_dropped = 0
        self._fields, self._inputs = task.fields, inputs
        self._name = next(iter(history_inputs(task)), None)

    @property
    def size(self) -> int:
        """In characters."""
        return len(text_of(self._entries)) if self._entries else 0

    def drop_older_half(self) -> bool:
        """False if no turn is left to drop."""
        return self.drop_until(self.turns_dropped + (len(self._starts()) + 1) // 2)

    def drop_until(self, total: int) -> bool:
        """Drop turns until so many are gone in all. System messages stay."""
        entries, starts = self._entries, self._starts()
        if self._name is None or (turns := min(total - self.turns_dropped, len(starts))) <= 0:
            return False
        end = starts[turns] if turns < len(starts) else self._end_of_earlier_turns()
        kept = [e for e in entries[:end] if role_of(e, self._fields) in SYSTEM_ROLES]
        self._inputs[self._name] = dspy.History(messages=[*kept, *entries[end:]])
        self.turns_dropped += turns
        return True

    def next_history(self, run: RunRecord) -> dspy.History | None:
        """With this turn's inputs and outputs, and what its tools found, all as JSON data."""
        if self._name is None or run.outputs is None:
            return None
        turn = {name: value for name, value in self._inputs.items() if name != self._name}
        turn |= run.outputs
        if calls := {(s.role, text_of(s.args), s.result): s for s in calls_behind(run)}.values():
            turn[TOOL_RESULTS] = [
                {"purpose": s.purpose, "tool": s.role, "args": s.args, "result": s.result}
                for s in _latest(list(calls))
            ]
        return dspy.History(messages=data_or_text([*self._entries, turn]))

    @property
    def _entries(self) -> list[Any]:
        return entries_of(self._inputs[self._name]) if self._name else []

    def _starts(self) -> list[int]:
        """Where each earlier turn begins."""
        earlier = self._entries[: self._end_of_earlier_turns()]
        roles = [role_of(entry, self._fields) for entry in earlier]
        return [at for at, role in enumerate(roles) if role in (None, "user")]

    def _end_of_earlier_turns(self) -> int:
        """A user's message at the very end is still to be answered."""
        entries = self._entries
        return len(entries) - bool(entries and role_of(entries[-1], self._fields) == "user")


def _latest(calls: list[ToolStep]) -> list[ToolStep]:
    """Code may make hundreds of calls, which no later prompt could hold."""
    sizes = accumulate(len(each.observation) + len(text_of(each.args)) for each in reversed(calls))
    return calls[-max(sum(size <= _MOST_CHARACTERS_KEPT for size in sizes), 1) :]
