"""What a request needs of a search's store."""

from dataclasses import dataclass
from typing import Any, Protocol

from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.common.record import Usage


@dataclass(frozen=True)
class StoredReply:
    """`value` is what the model's call returned, or the context overflow that it ended in."""

    value: Any
    usage: Usage
    cached: bool = False
    cut_off: bool = False


class StoreEntry(Protocol):
    """One request's entry in the store."""

    def find(self) -> StoredReply | None: ...

    def admit(self) -> None:
        """Count the request against the search's budget, or raise `BudgetExceededError`."""

    def save(self, reply: StoredReply) -> None: ...


class StoredReplies(Protocol):
    def entry_for(self, call: ModelCall) -> StoreEntry: ...
