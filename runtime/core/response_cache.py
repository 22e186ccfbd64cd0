"""The interface of the response cache, and the serialization of a cached response."""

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
    """A cached response. `value` is the call's result, or its error."""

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
        ledger: The search's ledger, which is charged if the request is sent.
    """

    ledger: Ledger

    def find(self) -> StoredReply | None: ...

    def claim(self) -> bool:
        """Claim the request. Return False if an identical one is already in flight."""

    def release(self) -> None:
        """Release the claim."""

    def pay(self, usage: Usage) -> None:
        """Record spending, so that it still counts after a restart."""

    def save(self, reply: StoredReply) -> None: ...


class StoredReplies(Protocol):
    def entry_for(self, call: ModelCall) -> StoreEntry: ...

    def restart(self) -> None:
        """Prepare for the run to restart, after its worker was lost."""
