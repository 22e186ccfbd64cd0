"""Leave-one-out: keeping an example's own demos out of its prompts while it is evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stratagem.runtime.core.text import as_text, digest


@dataclass(frozen=True)
class HeldOut:
    """An example under evaluation, with its near-duplicates.

    Attributes:
        rows: The fields of each, as text.
        inputs: The names of the task's inputs.
        traces: The `demo_key` of each demo that was bootstrapped from one of them.
    """

    rows: Sequence[Mapping[str, str]]
    inputs: Sequence[str]
    traces: frozenset[str]

    def excludes(self, demo: Any) -> bool:
        """True if the demo has a row's inputs, is a part of a row, or came from a run on one."""
        names = self.inputs if all(name in demo for name in self.inputs) else list(dict(demo))
        texts = {name: as_text(demo[name]) for name in names}.items()
        if any(texts <= row.items() for row in self.rows):
            return True
        return bool(self.traces) and demo_key(demo) in self.traces


def demo_key(demo: Any) -> str:
    return digest(sorted((name, as_text(value)) for name, value in dict(demo).items()))
