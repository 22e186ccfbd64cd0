"""The side effects of one run, with all that is nested in it."""

import json
import threading
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

from stratagem.runtime.core.record import ToolStep
from stratagem.runtime.core.text import text_of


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
        self._undeclared: dict[Hashable, list[Future[ToolResult]]] = {}
        self._uses = Counter[Hashable]()
        self._lock = threading.Lock()

    def find(self, key: str) -> ToolResult | None:
        return self._made.get(key)

    def add(self, key: str, made: ToolResult) -> None:
        self._made[key] = made

    def find_or_claim(
        self, key: Hashable, sample: str | None, *, may_claim: bool
    ) -> tuple[Future[ToolResult] | None, bool]:
        """Return the outcome of a call to an undeclared tool, and whether the caller must set it.

        A sample's nth such call gets the outcome of the run's nth, so samples and retries repeat
        nothing. Outside a sample, each call is the model's own and is made.
        """
        with self._lock:
            outcomes, nth = self._undeclared.setdefault(key, []), self._uses[sample, key]
            self._uses[sample, key] += 1
            if sample is not None and nth < len(outcomes):
                return outcomes[nth], False
            if not may_claim:
                return None, False
            outcomes.append(outcome := Future[ToolResult]())
            outcome.set_running_or_notify_cancel()  # So that no waiting sample can cancel it.
            return outcome, True


def call_key(tool: str, args: dict[str, Any]) -> str:
    """The same for calls that differ only in the order of their arguments, or as 5 and 5.0 do."""
    whole = {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in args.items()}
    return json.dumps([tool, sorted((k, isinstance(v, str), text_of(v)) for k, v in whole.items())])
