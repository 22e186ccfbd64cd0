"""A score that says why."""

from typing import Any, Literal, NamedTuple

import dspy

GOOD_ENOUGH = 0.8  # For a run to become a demo.


class FieldScore(NamedTuple):
    """How one field of one answer did. `expected` and `given` are texts, or None if absent."""

    name: str
    score: float
    expected: str | None
    given: str | None

    @property
    def mistake(self) -> Literal["missing", "invented", "wrong"] | None:
        if self.score >= 1:
            return None
        return "missing" if self.given is None else "wrong" if self.expected else "invented"


class Grade(dspy.Prediction):
    """A prediction with a `score` and `feedback`, which can be used as the number.

    It is true if it is good enough for a demo, which is what DSPy's bootstrapping asks.
    """

    def __bool__(self) -> bool:
        return float(self) >= GOOD_ENOUGH

    def __eq__(self, other: Any) -> bool:
        is_example = isinstance(other, dspy.Example)
        return bool(super().__eq__(other) if is_example else float(self) == other)

    def __hash__(self) -> int:
        return hash(float(self))
