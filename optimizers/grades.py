"""Scores with feedback, for a whole answer and for each of its fields."""

from typing import Any, Literal, NamedTuple

import dspy

PASSING_SCORE = 0.8  # The minimum score for a run to become a demo.


class FieldScore(NamedTuple):
    """The score of one field of one answer. `expected` and `given` are None if absent."""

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
    """A prediction with a `score` and `feedback`, which also acts as a number.

    It is true if the score is high enough for a demo, which is what DSPy's bootstrapping tests.
    """

    def __bool__(self) -> bool:
        return float(self) >= PASSING_SCORE

    def __eq__(self, other: Any) -> bool:
        is_example = isinstance(other, dspy.Example)
        return bool(super().__eq__(other) if is_example else float(self) == other)

    def __hash__(self) -> int:
        return hash(float(self))
