"""What a store is told of the candidates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    """A candidate, as the database shows it to whoever watches the search."""

    summary: str
    examples: int
    estimate: float
