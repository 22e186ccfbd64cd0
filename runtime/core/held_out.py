"""Leave-one-out: keeping an example's own demos out of its prompts while it is evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.runtime.core.task import SOURCE
from stratagem.runtime.core.text import as_text, digest


@dataclass(frozen=True)
class HeldOut:
    """An example under evaluation, with its near-duplicates.

    Attributes:
        rows: The fields of each, as text.
        inputs: The names of the task's inputs.
        sources: The `source_of` each.
    """

    rows: Sequence[Mapping[str, str]]
    inputs: Sequence[str]
    sources: frozenset[str]

    @classmethod
    def of(cls, group: Sequence[dspy.Example]) -> "HeldOut":
        rows = [{name: as_text(value) for name, value in row.items()} for row in group]
        return cls(rows, list(dict(group[0].inputs())), frozenset(map(source_of, group)))

    def excludes(self, demo: Any) -> bool:
        """True if the demo came from a run on a row, has a row's inputs, or is a part of a row."""
        if demo.get(SOURCE) in self.sources:
            return True
        names = self.inputs if all(name in demo for name in self.inputs) else list(dict(demo))
        texts = {name: as_text(demo[name]) for name in names}.items()
        return any(texts <= row.items() for row in self.rows)


def source_of(row: dspy.Example) -> str:
    """Return a digest of the row's inputs, which marks the demos that are bootstrapped from it."""
    return digest(sorted((name, as_text(value)) for name, value in row.inputs().items()))[:16]
