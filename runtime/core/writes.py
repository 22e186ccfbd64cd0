"""The log of a run's side effects, including those of nested runs."""

import json
import threading
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

from stratagem.runtime.core.record import ToolStep
from stratagem.runtime.core.text import text_of


class ToolResult(NamedTuple):
    """A tool call's recorded step, and its return value."""

    step: ToolStep
    value: Any


class WriteLog:
    """Prevents a model that loops or replans from repeating a side effect.

    Args:
        undone: The log of side effects that have been undone since.
    """

    def __init__(self, undone: "WriteLog | None" = None) -> None:
        # The tools of abandoned calls. They may still take effect, so a restore keeps them.
        self.unsettled: list[str] = undone.unsettled if undone else []
        self._results: dict[str, ToolResult] = {}
        self._undeclared: dict[Hashable, list[Future[ToolResult]]] = {}
        self._uses = Counter[Hashable]()
        self._lock = threading.Lock()

    def find(self, key: str) -> ToolResult | None:
        return self._results.get(key)

    def add(self, key: str, result: ToolResult) -> None:
        self._results[key] = result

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
    """Return a key for a call that ignores argument order, and treats 5 and 5.0 as equal."""
    args = {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in args.items()}
    return json.dumps([tool, sorted((k, isinstance(v, str), text_of(v)) for k, v in args.items())])
