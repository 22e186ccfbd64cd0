"""What a run has done that must not be done again when it is resumed after a pause.

A resumed run starts its loop from the beginning. Each request, tool call and hook that the journal
knows gives its earlier outcome at once, until the loop is back at the calls that were waiting.
"""

import itertools
import math
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pydantic

from stratagem.runtime.core.errors import InputError, PendingCall
from stratagem.runtime.core.text import digest

Outcome = dict[str, Any]
_FAILURES = {"failed", "flagged", "overflow"}  # The keys of a failed request's outcome.
_clock = itertools.count()


class SavedEntry(pydantic.BaseModel, extra="forbid"):
    """An entry as a paused run's state holds it.

    Attributes:
        key: A digest of what was asked.
        outcome: None if the work had not ended.
        inner: What unfinished work had done so far, as a sub-agent may have.
        call: Set while a tool call waits for a person.
        decision: True if the person approved it, and otherwise the reason why not.
        for_whom: A salted digest of the provided values that the call was to get.
        id: That of the call that the decision was for.
    """

    key: str
    outcome: Outcome | None = None
    inner: list["SavedEntry"] = []
    call: PendingCall | None = None
    decision: bool | str | None = None
    for_whom: str = ""
    id: str = ""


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
        self.id = saved.id if saved else ""
        self.inner = inner
        self.is_tool_call = False
        self._begun = self._ended = next(_clock)
        self._identity = identity
        self._outcome: Callable[[], Outcome] | None = None
        self._call: PendingCall | None = None

    def end(self, outcome: Callable[[], Outcome]) -> None:
        self._outcome, self._ended = outcome, next(_clock)

    def wait(self, tool: str, args: dict[str, Any], for_whom: str) -> None:
        """Its id is new at each pause, so that an old decision fits no later call."""
        self._call = PendingCall(new_call_id(), tool, args)
        self.for_whom, self.decision = for_whom, None

    def _has_failed(self) -> bool:
        try:
            outcome = self._outcome() if self._outcome else self.earlier
        except InputError:  # A hook's result that a state can't hold.
            self._outcome = None
            return False
        return bool(outcome and outcome.keys() & _FAILURES)

    def saved(self) -> SavedEntry:
        outcome = self._outcome() if self._outcome else self.earlier
        return SavedEntry(
            key=digest(self._identity()),
            outcome=outcome,
            inner=self.inner.saved() if outcome is None else [],
            call=self._call,
            decision=self.decision,
            for_whom=self.for_whom,
            id=self.id,
        )


class Replay:
    """Tracks whether a resumed run is still repeating what it did before it stopped."""

    def __init__(self, entries: Sequence[SavedEntry]) -> None:
        self._left = sum(map(self._is_settled, each_in(entries)))

    def note(self, saved: SavedEntry | None) -> None:
        """Note that work begins, of which this is the earlier entry."""
        if self._left <= 0:
            return
        if saved is None:
            raise InputError(
                "The run can't be resumed, since it now goes another way than before its "
                "pause. Something that its prompts are made of has changed. Start a new run."
            )
        is_back = saved.outcome is None and not saved.inner
        self._left = 0 if is_back else self._left - self._is_settled(saved)

    @staticmethod
    def _is_settled(entry: SavedEntry) -> bool:
        return entry.outcome is not None or entry.decision is not None


class Journal:
    """The entries of a run, or of one piece of work in it, in the order in which they began.

    Args:
        earlier: Its entries at the pause.
        replaying: Set for a resumed run.
        position: Where the work stands in its run.
    """

    def __init__(
        self,
        earlier: Sequence[SavedEntry] = (),
        replaying: Replay | None = None,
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
        if self._replaying:
            self._replaying.note(saved)
        inner = Journal(saved.inner if saved else (), self._replaying, position)
        self._entries.append(entry := Entry(identity, saved, inner))
        return entry

    def within(self, position: str | None) -> str | None:
        """A position, without the part that depends on which tool call started first."""
        return position and position.removeprefix(self._position)

    def saved(self) -> list[SavedEntry]:
        not_reached = [entry for alike in self._earlier.values() for entry in alike]
        return [entry.saved() for entry in self._entries] + not_reached

    def forget_failure(self, *, is_bad_reply: bool) -> None:
        """Forget the requests that ended the run, so that a resumed run sends them again.

        All up to the last tool call is kept, since the run must come by the same way to that call.
        A call that waits was shown to nobody, so it is left to pause the run again.
        """
        entries = list(self._all())
        last_call = max((each._begun for each in entries if each.is_tool_call), default=-1)
        failed = [each for each in entries if each._has_failed() and each._ended > last_call]
        first = last_call if is_bad_reply else min((e._begun for e in failed), default=math.inf)
        for entry in entries:
            entry._call = None
            if entry in failed or entry._begun > max(first, last_call):
                entry._outcome = entry.earlier = None

    def _all(self) -> Iterator[Entry]:
        for entry in self._entries:
            yield entry
            yield from entry.inner._all()


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def each_in(entries: Sequence[SavedEntry]) -> Iterator[SavedEntry]:
    for entry in entries:
        yield entry
        yield from each_in(entry.inner)


def waiting_in(entries: Sequence[SavedEntry]) -> Iterator[tuple[SavedEntry, PendingCall]]:
    return ((entry, entry.call) for entry in each_in(entries) if entry.call)
