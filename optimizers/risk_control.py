"""Choosing the confidence above which answers keep to a promised accuracy on new data.

Ever lower thresholds are tested by a one-sided binomial bound, and the first that fails ends the
search (fixed-sequence testing, as in Learn then Test, arXiv 2110.01052).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pydantic
from dspy.utils.lazy_import import require

np = require("numpy")

CONFIDENCE_LEVEL = 0.9
_THRESHOLDS = 30
# In choosing where to start, errors are expected this much more often than the confidences say,
# and at least at this share of the rate that is allowed.
_CAUTION, _LEAST_ERRORS = 1.25, 0.25
_NEARLY_BEST = 0.7


class Rated(NamedTuple):
    """An answer's confidence, and whether it was right."""

    confidence: float
    right: bool


class Promise(pydantic.BaseModel, frozen=True):
    """What came of `min_accuracy`.

    Attributes:
        threshold: Answers of this confidence or more keep the promise. None if none could be found.
        answered: How many of the `rows` reach it.
        needed: The fewest rows that could show it, if all of them were right.
        then: For a cascade, the same for its second module, on the rows that the first passes on.
    """

    accuracy: float
    threshold: float | None
    answered: int
    rows: int
    needed: int
    then: "Promise | None" = None

    def __str__(self) -> str:
        if not self.then:
            return self._verdict("answer", "is marked unsure")
        first = self._verdict("answer of the first module", "goes to the second module")
        return f"{first}\n{self.then._verdict('answer of the second module', 'is marked unsure')}"

    def _verdict(self, answer: str, otherwise: str) -> str:
        promise = f"{100 * self.accuracy:g}% accuracy"
        if self.threshold is not None:
            return (
                f"An {answer} keeps to {promise} from a confidence of {self.threshold:.3f}, with "
                f"{CONFIDENCE_LEVEL:.0%} confidence. That was {self.answered} of {self.rows} "
                f"rows. Any other {otherwise}."
            )
        cause = (
            "there are only" if self.rows < self.needed else "there were errors among the surest of"
        )
        return (
            f"No threshold can promise {promise}, so every {answer} {otherwise}. It takes at "
            f"least {self.needed} sure rows without an error, and {cause} {self.rows}. "
            "Label more rows, raise the budget, or ask for less."
        )


def certify(answers: Sequence[Rated], accuracy: float) -> Promise:
    """Find the threshold. The answers must be independent. A confidence of 0 is never sure."""
    from scipy import stats

    needed = math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log(accuracy))
    ranked = sorted((a for a in answers if a.confidence), key=lambda answer: -answer.confidence)
    threshold, answered = None, 0
    for count in _counts_to_test([answer.confidence for answer in ranked], accuracy, needed):
        errors = sum(not answer.right for answer in ranked[:count])
        if stats.binom.cdf(errors, count, 1 - accuracy) > 1 - CONFIDENCE_LEVEL:
            break
        threshold, answered = ranked[count - 1].confidence, count
    return Promise(
        accuracy=accuracy, threshold=threshold, answered=answered, rows=len(answers), needed=needed
    )


def _counts_to_test(confidences: list[float], accuracy: float, needed: int) -> list[int]:
    """How many answers each threshold accepts, from the first that is likely to pass.

    At the very strictest, a single error would end the search. The start is chosen without a look
    at which answers are right, so the bound still holds.
    """
    from scipy import stats

    def chance_to_pass(count: int) -> float:
        expected = max(
            (1 - np.mean(confidences[:count])) * _CAUTION, (1 - accuracy) * _LEAST_ERRORS
        )
        allowed = stats.binom.ppf(1 - CONFIDENCE_LEVEL, count, 1 - accuracy) - 1
        return float(stats.binom.cdf(allowed, count, min(expected, 1)))

    if len(confidences) < needed:
        return []
    steps = np.geomspace(needed, len(confidences), _THRESHOLDS).round().astype(int)
    counts = sorted({sum(each >= confidences[step - 1] for each in confidences) for step in steps})
    chances = list(map(chance_to_pass, counts))
    first = next(at for at, chance in enumerate(chances) if chance >= _NEARLY_BEST * max(chances))
    return counts[first:]
