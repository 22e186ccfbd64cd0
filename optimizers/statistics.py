"""Mean scores and paired gains, with 95% confidence intervals.

Binary scores get the exact interval of Blaker (2000). Other scores and all gains get the bound
for the mean of a bounded variable of Gaffke (2005) and Learned-Miller and Thomas (2019). Unlike
Student's interval, it allows for rare scores that the sample happens to lack.
"""

import functools
import math
import operator
import statistics
from collections.abc import Callable, Sequence

import pydantic

Interval = tuple[float, float]

_ALPHA = 0.05
_RATING_SCALES = (5, 10, 100)


class Score(pydantic.BaseModel, frozen=True):
    """A mean over `n` measured examples, with its 95% confidence interval.

    `missing` counts the examples that could not be measured. The mean leaves them out, and the
    interval allows for any score that they could have had. It is None if that has no bound.
    """

    mean: float
    n: int
    interval: Interval | None
    missing: int = pydantic.Field(default=0, exclude_if=operator.not_)

    @pydantic.computed_field(exclude_if=operator.not_)  # type: ignore[prop-decorator]
    @property
    def missing_share(self) -> float:
        """The fraction of all examples that could not be measured."""
        return self.missing / (self.n + self.missing) if self.missing else 0.0

    def __str__(self) -> str:
        return self._format("{:.1%}".format if self._is_fraction else "{:.3g}".format)

    @property
    def _is_fraction(self) -> bool:
        return all(abs(value) <= 1 for value in (self.mean, *(self.interval or ())))

    def _format(self, number: Callable[[float], str], unit: str = "") -> str:
        details = "interval unknown"
        if self.interval:
            details = "95% interval {} to {}".format(*map(number, self.interval))
        details += f", n={self.n}"
        if self.missing:
            total = self.n + self.missing
            details += f"; {self.missing} of {total} missing, {100 * self.missing_share:.3g}%"
        return f"{number(self.mean)}{unit} ({details})"


class Gain(Score, frozen=True):
    """The mean difference between two programs on the same examples."""

    @property
    def within_noise(self) -> bool:
        """True if the interval includes zero, or is unknown."""
        low, high = self.interval or (0, 0)
        return low <= 0 <= high

    def __str__(self) -> str:
        verdict = ", within noise" if self.within_noise else ""
        if self._is_fraction:
            return self._format(lambda fraction: f"{100 * fraction:+.1f}", " points") + verdict
        return self._format("{:+.3g}".format) + verdict


def summarize(scores: Sequence[float | None]) -> Score:
    """Return the mean score and its interval. None stands for an example that was not measured.

    Raises ValueError if no example was measured.
    """
    measured = [score for score in scores if score is not None]
    if not measured:
        raise ValueError(f"None of the {len(scores)} examples was measured, so there is no score.")
    missing, interval = len(scores) - len(measured), None
    if not missing:
        interval = _mean_interval(measured)
    elif _in_unit_range(measured):
        interval = _mean_interval(_fill(scores, 0))[0], _mean_interval(_fill(scores, 1))[1]
    return Score(
        mean=statistics.fmean(measured), n=len(measured), interval=interval, missing=missing
    )


def compare(before: Sequence[float | None], after: Sequence[float | None]) -> Gain:
    """Return the paired gain and its interval. A pair is missing if either score is None.

    Raises ValueError if no example was measured on both sides.
    """
    pairs = zip(before, after, strict=True)
    changes = [new - old for old, new in pairs if old is not None and new is not None]
    if not changes:
        raise ValueError(
            f"None of the {len(before)} examples was measured for both programs, "
            "so there is no gain."
        )
    missing, interval = len(before) - len(changes), None
    if not missing:
        interval = _gain_interval(_fill(before, 0), _fill(after, 0))
    elif _in_unit_range([score for score in (*before, *after) if score is not None]):
        worst = _gain_interval(_fill(before, 1), _fill(after, 0))
        interval = worst[0], _gain_interval(_fill(before, 0), _fill(after, 1))[1]
    return Gain(mean=statistics.fmean(changes), n=len(changes), interval=interval, missing=missing)


def _fill(scores: Sequence[float | None], value: float) -> list[float]:
    return [value if score is None else score for score in scores]


def _in_unit_range(scores: Sequence[float]) -> bool:
    return min(scores) >= 0 and max(scores) <= 1


def _mean_interval(scores: Sequence[float]) -> Interval:
    if set(scores) <= {0, 1}:
        n, successes = len(scores), round(sum(scores))
        return _blaker_lower_bound(successes, n), 1 - _blaker_lower_bound(n - successes, n)
    return _gaffke_interval(scores, *_infer_range(scores))


def _gain_interval(before: Sequence[float], after: Sequence[float]) -> Interval:
    scores = [*before, *after]
    changes = [new - old for old, new in zip(before, after, strict=True)]
    low, high = _infer_range(scores)
    limit = high - low
    if low < 0 or high > _RATING_SCALES[-1]:  # On an open scale, zero says little about changes.
        limit = max(max(scores) - min(scores), 2 * max(map(abs, changes))) or limit
    return _gaffke_interval(changes, -limit, limit)


def _infer_range(scores: Sequence[float]) -> Interval:
    """Return the range that the metric is assumed to have, since metrics declare none.

    It is the narrowest usual scale that holds the scores: 0 to 1, or from 0 or 1 up to 5, 10 or
    100. On any other scale, such as a loss, it reaches twice as far from zero as the scores do.
    """
    low, high = min(scores), max(scores)
    if _in_unit_range(scores):
        return 0, 1
    if low >= 0 and high <= _RATING_SCALES[-1]:
        top = next(top for top in _RATING_SCALES if high <= top)
        return (1 if low >= 1 and top < _RATING_SCALES[-1] else 0), top
    return min(2 * low, 0), max(2 * high, 0)


@functools.lru_cache(maxsize=4096)
def _blaker_lower_bound(successes: int, n: int) -> float:
    """Return the lowest success rate that Blaker's test accepts, rounded down to a fine grid."""
    import numpy as np
    from scipy import special, stats

    if not successes:
        return 0.0
    # It lies between the two-sided and the one-sided bound of Clopper and Pearson.
    limits = special.betaincinv(successes, n - successes + 1, [_ALPHA / 2, _ALPHA])
    rates = np.linspace(limits[0], limits[1], 128)
    tail = stats.binom.sf(successes - 1, n, rates)
    opposite_tail = stats.binom.cdf(stats.binom.ppf(tail, n, rates) - 1, n, rates)
    is_rejected = np.logical_and.accumulate(tail + opposite_tail <= _ALPHA)
    return float(rates[max(int(is_rejected.sum()) - 1, 0)])


def _gaffke_interval(values: Sequence[float], low: float, high: float) -> Interval:
    lower = _gaffke_lower_bound(values, low)
    upper = -_gaffke_lower_bound([-value for value in values], -high)
    mean = statistics.fmean(values)
    return min(lower, mean), max(upper, mean) + 0.0  # Adding zero turns -0.0 into 0.0.


def _gaffke_lower_bound(values: Sequence[float], low: float) -> float:
    """Return a lower quantile of the Dirichlet-weighted mean of the values and `low`.

    The quantile comes from a Pearson III distribution with the same first three moments, so
    nothing is sampled.
    """
    import numpy as np
    from scipy import special

    if (spread := max(values) - low) <= 0:
        return low
    points = (np.array([*values, low], dtype=float) - low) / spread
    size, mean, deviation = len(points), points.mean(), points.std()
    skew = 2 * np.mean(((points - mean) / deviation) ** 3) * math.sqrt(size + 1) / (size + 2)
    quantile = special.ndtri(_ALPHA / 2)
    if abs(skew) > 0.01:  # Below that, the distribution is as good as normal.
        shape, level = 4 / skew**2, _ALPHA / 2 if skew > 0 else 1 - _ALPHA / 2
        quantile = (special.gammaincinv(shape, level) - shape) * skew / 2
    return low + spread * max(float(mean + quantile * deviation / math.sqrt(size + 1)), 0.0)
