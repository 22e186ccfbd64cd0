"""The journal of a run's completed work, which is replayed when the run resumes.

A resumed run restarts its loop. Each request, tool call and hook in the journal returns its
recorded outcome, until the loop reaches the calls that were pending.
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
    """An entry as it is serialized in a paused run's state.

    Attributes:
        key: A digest of the request.
        outcome: None if the work had not ended.
        inner: The entries of unfinished nested work, such as a sub-agent's.
        call: Set while a tool call is pending approval.
        decision: True if it was approved, and otherwise the reason for refusing.
        for_whom: A salted digest of the provided values that the call was to get.
        id: The id of the call that was decided.
    """

    key: str
    outcome: Outcome | None = None
    inner: list["SavedEntry"] = []
    call: PendingCall | None = None
    decision: bool | str | None = None
    for_whom: str = ""
    id: str = ""


class Entry:
    """One request, tool call or hook. It is serialized lazily, since most runs never pause.

    Attributes:
        earlier: Its outcome before the pause, if it had one.
        inner: The journal of its nested work.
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
        """Mark the call as pending, with a new id so that no earlier decision applies to it."""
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
        self._remaining = sum(map(self._is_settled, walk_entries(entries)))

    def note(self, saved: SavedEntry | None) -> None:
        """Advance past a saved entry. Raise InputError if the run has diverged from the journal."""
        if self._remaining <= 0:
            return
        if saved is None:
            raise InputError(
                "The run can't be resumed, since it has diverged from the run that paused. "
                "Something that its prompts depend on has changed. Start a new run."
            )
        is_caught_up = saved.outcome is None and not saved.inner
        self._remaining = 0 if is_caught_up else self._remaining - self._is_settled(saved)

    @staticmethod
    def _is_settled(entry: SavedEntry) -> bool:
        return entry.outcome is not None or entry.decision is not None


class Journal:
    """The entries of a run, or of one piece of work in it, in the order in which they began.

    Args:
        earlier: Its entries at the pause.
        replaying: Set for a resumed run.
        position: The work's position among the run's branches.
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
        """Add an entry for new work. Saved entries with the same identity are matched in order."""
        matching = self._earlier[digest(identity())] if self._earlier else None
        saved = matching.popleft() if matching else None
        if self._replaying:
            self._replaying.note(saved)
        inner = Journal(saved.inner if saved else (), self._replaying, position)
        self._entries.append(entry := Entry(identity, saved, inner))
        return entry

    def within(self, position: str | None) -> str | None:
        """Return a position relative to this journal, so that task order doesn't affect it."""
        return position and position.removeprefix(self._position)

    def saved(self) -> list[SavedEntry]:
        not_reached = [entry for matching in self._earlier.values() for entry in matching]
        return [entry.saved() for entry in self._entries] + not_reached

    def forget_failure(self, *, is_bad_reply: bool) -> None:
        """Forget the requests that ended the run, so that a resumed run sends them again.

        Entries up to the last tool call are kept, since the replay must reach that call. A pending
        call was never shown for approval, so it will pause the run again.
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


def walk_entries(entries: Sequence[SavedEntry]) -> Iterator[SavedEntry]:
    for entry in entries:
        yield entry
        yield from walk_entries(entry.inner)


def pending_calls(entries: Sequence[SavedEntry]) -> Iterator[tuple[SavedEntry, PendingCall]]:
    return ((entry, entry.call) for entry in walk_entries(entries) if entry.call)
