"""A run's conversation: fitting its history to the context window, and making the next turn's."""

from itertools import accumulate, pairwise
from statistics import median_low
from typing import Any

import dspy

from stratagem.runtime.core.history import (
    SYSTEM_ROLES,
    TOOL_RESULTS,
    Entry,
    content_of,
    entries_of,
    history_inputs,
    role_of,
)
from stratagem.runtime.core.media import data_or_text, from_data, with_media_named
from stratagem.runtime.core.record import RunRecord, ToolStep, calls_behind
from stratagem.runtime.core.text import shorten, text_of

_MAX_TOOL_CHARACTERS = 20_000
_MIN_TRUNCATED_LENGTH = 200
_OVERSIZE_FACTOR = 4  # A turn is oversized at this multiple of the median length.


class Conversation:
    """Shortens the history that the prompts show, and keeps the full one for the caller.

    Args:
        inputs: The run's own. Shortening replaces the history in them.

    Attributes:
        full_inputs: The inputs as they were given.
        turns_dropped: How many of the oldest turns the prompts leave out.
        version: Increases whenever the history is shortened.
    """

    def __init__(self, task: Any, inputs: dict[str, Any]) -> None:
        self.full_inputs = dict(inputs)
        self.turns_dropped = self.version = 0
        self._fields, self._inputs = task.fields, inputs
        self._name = next(iter(history_inputs(task)), None)

    @property
    def size(self) -> int:
        """In characters."""
        return len(text_of(self._entries)) if self._entries else 0

    def shrink(self) -> bool:
        """Truncate oversized turns, or else drop the older half. False if no turn is left."""
        older_half = (len(self._starts()) + 1) // 2
        return self._truncate_oversized() or self.drop_until(self.turns_dropped + older_half)

    def drop_until(self, total: int) -> bool:
        """Drop turns until so many are gone in all. System messages stay."""
        entries, starts = self._entries, self._starts()
        if self._name is None or (turns := min(total - self.turns_dropped, len(starts))) <= 0:
            return False
        end = starts[turns] if turns < len(starts) else self._end_of_earlier_turns()
        kept = [e for e in entries[:end] if role_of(e, self._fields) in SYSTEM_ROLES]
        self._show([*kept, *entries[end:]])
        self.turns_dropped += turns
        return True

    def next_history(self, run: RunRecord) -> dspy.History | None:
        """Return the history with this turn's inputs, outputs and tool results, as JSON data."""
        if self._name is None or run.outputs is None:
            return None
        turn = {name: value for name, value in self._inputs.items() if name != self._name}
        turn |= run.outputs
        if calls := {(s.role, text_of(s.args), s.result): s for s in calls_behind(run)}.values():
            turn[TOOL_RESULTS] = [
                {"purpose": s.purpose, "tool": s.role, "args": s.args, "result": s.result}
                for s in _latest(list(calls))
            ]
        earlier = entries_of(self.full_inputs[self._name])
        return dspy.History(messages=data_or_text([*earlier, turn]))

    def _truncate_oversized(self) -> bool:
        """False, and no change, unless that saves a quarter of the earlier turns' length."""
        entries, bounds = self._entries, [*self._starts(), self._end_of_earlier_turns()]
        sizes = [len(text_of(entries[start:end])) for start, end in pairwise(bounds)]
        if not sizes:
            return False
        usual = median_low(sizes) if len(sizes) > 1 else 0
        limit = max(_OVERSIZE_FACTOR * usual, max(sizes) // _OVERSIZE_FACTOR, _MIN_TRUNCATED_LENGTH)
        shorter = list(entries)
        for (start, end), size in zip(pairwise(bounds), sizes, strict=True):
            if size > limit:
                shorter[start:end] = [self._truncated(e, limit / size) for e in entries[start:end]]
        if self.size - len(text_of(shorter)) < sum(sizes) / 4:
            return False
        self._show(shorter)
        return True

    def _truncated(self, entry: Entry, fraction: float) -> Entry:
        """Return the entry with each long value cut to this fraction of its length."""

        def cut(value: Any) -> Any:
            size = len(text_of(value))
            limit = max(int(size * fraction), _MIN_TRUNCATED_LENGTH)
            if size <= limit:
                return value
            return shorten(text_of(with_media_named(from_data(value), [])), limit)

        role = role_of(entry, self._fields)
        if role in SYSTEM_ROLES:
            return entry
        if role:
            parts = with_media_named(content_of(entry), [])
            is_short = len(text_of(entry)) <= _MIN_TRUNCATED_LENGTH
            text = "\n".join(map(text_of, parts))
            return entry if is_short else {"role": role, "content": cut(text)}
        shorter = {name: cut(value) for name, value in entry.items() if name != TOOL_RESULTS}
        if calls := entry.get(TOOL_RESULTS):
            shorter[TOOL_RESULTS] = [
                {
                    **call,
                    "args": {name: cut(value) for name, value in call["args"].items()},
                    "result": cut(call["result"]),
                }
                for call in calls
            ]
        return shorter

    def _show(self, entries: list[Any]) -> None:
        if self._name:
            self._inputs[self._name] = dspy.History(messages=entries)
            self.version += 1

    @property
    def _entries(self) -> list[Any]:
        return entries_of(self._inputs[self._name]) if self._name else []

    def _starts(self) -> list[int]:
        """Return the index at which each earlier turn begins."""
        earlier = self._entries[: self._end_of_earlier_turns()]
        roles = [role_of(entry, self._fields) for entry in earlier]
        return [at for at, role in enumerate(roles) if role in (None, "user")]

    def _end_of_earlier_turns(self) -> int:
        """Return the index after the answered turns. A final user message is unanswered."""
        entries = self._entries
        return len(entries) - bool(entries and role_of(entries[-1], self._fields) == "user")


def _latest(calls: list[ToolStep]) -> list[ToolStep]:
    """Code may make hundreds of calls, which no later prompt could hold."""
    sizes = accumulate(len(each.observation) + len(text_of(each.args)) for each in reversed(calls))
    return calls[-max(sum(size <= _MAX_TOOL_CHARACTERS for size in sizes), 1) :]
