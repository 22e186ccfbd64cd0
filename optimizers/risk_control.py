"""Risk control: the confidence threshold above which answers meet a target accuracy.

Decreasing thresholds are tested by a one-sided binomial bound, and the first that fails ends the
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
# To choose the first threshold, the expected error rate is inflated by the first factor, and is
# at least the second as a fraction of the allowed rate.
ERROR_INFLATION, MIN_ERROR_FRACTION = 1.25, 0.25
MIN_RELATIVE_POWER = 0.7


class Rated(NamedTuple):
    """An answer's confidence, and whether it was right."""

    confidence: float
    right: bool


class Promise(pydantic.BaseModel, frozen=True):
    """The accuracy guarantee that was found for `min_accuracy`.

    Attributes:
        threshold: The minimum confidence at which the guarantee holds, or None if there is none.
        answered: How many of the `rows` reach it.
        needed: The minimum number of rows that could certify it, if all were correct.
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
                f"An {answer} meets {promise} from a confidence of {self.threshold:.3f}, with "
                f"{CONFIDENCE_LEVEL:.0%} confidence. That was {self.answered} of {self.rows} "
                f"rows. Any other {otherwise}."
            )
        has_too_few = self.rows < self.needed
        cause = "there are only" if has_too_few else "there were errors among the most confident of"
        return (
            f"No threshold can guarantee {promise}, so every {answer} {otherwise}. It takes at "
            f"least {self.needed} confident rows without an error, and {cause} {self.rows}. "
            "Label more rows, raise the budget, or lower min_accuracy."
        )


def certify(answers: Sequence[Rated], accuracy: float) -> Promise:
    """Find the threshold from independent answers. A confidence of 0 is never accepted."""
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
    """Return how many answers each threshold accepts, from the first that is likely to pass.

    At the strictest threshold, a single error would end the search. The start does not depend on
    which answers are correct, so the bound still holds.
    """
    from scipy import stats

    def power_at(count: int) -> float:
        expected = max(
            (1 - np.mean(confidences[:count])) * ERROR_INFLATION,
            (1 - accuracy) * MIN_ERROR_FRACTION,
        )
        allowed = stats.binom.ppf(1 - CONFIDENCE_LEVEL, count, 1 - accuracy) - 1
        return float(stats.binom.cdf(allowed, count, min(expected, 1)))

    if len(confidences) < needed:
        return []
    steps = np.geomspace(needed, len(confidences), _THRESHOLDS).round().astype(int)
    counts = sorted({sum(each >= confidences[step - 1] for each in confidences) for step in steps})
    powers = list(map(power_at, counts))
    first = next(at for at, power in enumerate(powers) if power >= MIN_RELATIVE_POWER * max(powers))
    return counts[first:]
