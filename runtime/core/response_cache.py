"""A reply as data, and what a request needs of a search's store."""

from dataclasses import asdict, dataclass
from typing import Any, Protocol

import dspy
from dspy.lm15 import Response

from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.bridge.converters import response_from_dict, response_to_dict
from stratagem.runtime.core.errors import FlaggedError, model_error
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.text import text_of


@dataclass(frozen=True)
class StoredReply:
    """`value` is what the model's call returned, or the failure that it ended in."""

    value: Any
    usage: Usage
    cached: bool = False
    cut_off: bool = False

    def as_json(self) -> dict[str, Any]:
        data = {"usage": asdict(self.usage), "cached": self.cached, "cut_off": self.cut_off}
        if isinstance(self.value, Response):
            return data | {"response": response_to_dict(self.value)}
        if isinstance(self.value, dspy.ContextWindowExceededError):
            return data | {"overflow": str(self.value)}
        if isinstance(self.value, FlaggedError):
            return data | {"flagged": True}
        if isinstance(self.value, Exception):
            return data | {"failed": True}  # Its message may name the server.
        return data | {"outputs": [x if isinstance(x, str) else text_of(x) for x in self.value]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "StoredReply":
        value = data.get("outputs")
        if "response" in data:
            value = response_from_dict(data["response"])
        elif "overflow" in data:
            value = model_error(dspy.ContextWindowExceededError, data["overflow"])
        elif "flagged" in data:
            value = FlaggedError("The server refuses this text.")
        elif "failed" in data:
            value = model_error(dspy.LMServerError, "A request failed before the run paused.")
        return cls(value, Usage(**data["usage"]), data["cached"], data["cut_off"])


class StoreEntry(Protocol):
    """One request's entry in the response cache.

    Attributes:
        ledger: The search's, which pays for the request if it is sent.
    """

    ledger: Ledger

    def find(self) -> StoredReply | None: ...

    def claim(self) -> bool:
        """Take on fetching the reply. False while another request is fetching the same one."""

    def release(self) -> None:
        """End the claim."""

    def pay(self, usage: Usage) -> None:
        """Record spending, so that it still counts after a restart."""

    def save(self, reply: StoredReply) -> None: ...


class StoredReplies(Protocol):
    def entry_for(self, call: ModelCall) -> StoreEntry: ...

    def restart(self) -> None:
        """The run is about to begin anew, since its worker was lost."""
