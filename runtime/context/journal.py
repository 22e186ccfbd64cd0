"""What a run has done that must not be done again when it is resumed after a pause.

A resumed run starts its loop from the beginning. Each request, tool call and hook that the journal
knows gives its earlier outcome at once, until the loop is back at the calls that were waiting.
"""

import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pydantic

from stratagem.runtime.common.errors import InputError, PendingCall
from stratagem.runtime.common.text import digest

Outcome = dict[str, Any]


class SavedEntry(pydantic.BaseModel, extra="forbid"):
    """An entry as a paused run's state holds it.

    Attributes:
        key: A digest of what was asked.
        outcome: None if the work had not ended.
        inner: What unfinished work had done so far, as a sub-agent may have.
        call: Set while a tool call waits for a person.
        decision: True if the person approved it, and otherwise the reason why not.
        for_whom: A salted digest of the provided values that the call was to get.
    """

    key: str
    outcome: Outcome | None = None
    inner: list["SavedEntry"] = []
    call: PendingCall | None = None
    decision: bool | str | None = None
    for_whom: str = ""


class Entry:
    """One request, tool call or hook. Most runs never pause, so it becomes data only if one does.

    Attributes:
        earlier: Its outcome before the pause, if it had one.
        inner: The journal of what it does in turn.
    """

    def __init__(
        self, identity: Callable[[], Any], saved: SavedEntry | None, inner: "Journal"
    ) -> None:
        self.earlier = saved.outcome if saved else None
        self.decision = saved.decision if saved else None
        self.for_whom = saved.for_whom if saved else ""
        self.inner = inner
        self._identity = identity
        self._outcome: Callable[[], Outcome] | None = None
        self._call: PendingCall | None = None

    def end(self, outcome: Callable[[], Outcome]) -> None:
        self._outcome = outcome

    def wait(self, tool: str, args: dict[str, Any], for_whom: str) -> None:
        """Its id is new at each pause, so that an old decision fits no later call."""
        self._call = PendingCall(f"call_{secrets.token_hex(6)}", tool, args)
        self.for_whom = for_whom

    def saved(self) -> SavedEntry:
        outcome = self._outcome() if self._outcome else self.earlier
        return SavedEntry(
            key=digest(self._identity()),
            outcome=outcome,
            inner=self.inner.saved() if outcome is None else [],
            call=self._call,
            decision=self.decision,
            for_whom=self.for_whom,
        )


class Journal:
    """The entries of a run, or of one piece of work in it, in the order in which they began.

    Args:
        earlier: Its entries at the pause.
        replaying: Set until the resumed run is back where it paused.
        position: Where the work stands in its run.
    """

    def __init__(
        self,
        earlier: Sequence[SavedEntry] = (),
        replaying: threading.Event | None = None,
        position: str = "",
    ) -> None:
        self._entries: list[Entry] = []
        self._replaying, self._position = replaying, position
        self._earlier: dict[str, deque[SavedEntry]] = defaultdict(deque)
        for entry in earlier:
            self._earlier[entry.key].append(entry)

    def begin(self, identity: Callable[[], Any], position: str = "") -> Entry:
        """Note that work begins. Entries with one identity are matched in their order."""
        alike = self._earlier[digest(identity())] if self._earlier else None
        saved = alike.popleft() if alike else None
        if self._replaying and self._replaying.is_set():
            if saved is None:
                raise InputError(
                    "The run can't be resumed, since it now goes another way than before its "
                    "pause. Something that its prompts are made of has changed. Start a new run."
                )
            if saved.outcome is None and not saved.inner:
                self._replaying.clear()
        inner = Journal(saved.inner if saved else (), self._replaying, position)
        self._entries.append(entry := Entry(identity, saved, inner))
        return entry

    def within(self, position: str | None) -> str | None:
        """A position, without the part that depends on which tool call started first."""
        return position and position.removeprefix(self._position)

    def saved(self) -> list[SavedEntry]:
        not_reached = [entry for alike in self._earlier.values() for entry in alike]
        return [entry.saved() for entry in self._entries] + not_reached


def waiting_in(entries: Sequence[SavedEntry]) -> Iterator[tuple[SavedEntry, PendingCall]]:
    for entry in entries:
        if entry.call:
            yield entry, entry.call
        yield from waiting_in(entry.inner)
