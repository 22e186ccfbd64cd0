"""Means and differences with their 95% intervals."""

import math
import operator
import statistics
from collections.abc import Callable, Sequence

import pydantic

Interval = tuple[float, float]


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
        interval = _span(_mean_interval(_fill(scores, 0)), _mean_interval(_fill(scores, 1)))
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
        interval = _span(worst, _gain_interval(_fill(before, 0), _fill(after, 1)))
    return Gain(mean=statistics.fmean(changes), n=len(changes), interval=interval, missing=missing)


def _fill(scores: Sequence[float | None], value: float) -> list[float]:
    return [value if score is None else score for score in scores]


def _span(worst: Interval | None, best: Interval | None) -> Interval | None:
    return (worst[0], best[1]) if worst and best else None


def _in_unit_range(scores: Sequence[float]) -> bool:
    return min(scores) >= 0 and max(scores) <= 1


def _mean_interval(scores: Sequence[float]) -> Interval | None:
    from scipy import stats

    if _is_binary(scores):
        wilson = stats.binomtest(round(sum(scores)), len(scores)).proportion_ci(method="wilson")
        return wilson.low, wilson.high
    interval = _student(scores)
    if interval and _in_unit_range(scores):
        return max(interval[0], 0), min(interval[1], 1)
    return interval


def _gain_interval(before: Sequence[float], after: Sequence[float]) -> Interval | None:
    changes, n = [new - old for old, new in zip(before, after, strict=True)], len(before)
    if not _is_binary([*before, *after]):
        return _student(changes)
    won, lost = ((changes.count(change) + 1) / (n + 2) for change in (1, -1))
    error = math.sqrt((won + lost - (won - lost) ** 2) / (n + 2))
    margin = statistics.NormalDist().inv_cdf(0.975) * error
    return max(won - lost - margin, -1), min(won - lost + margin, 1)


def _is_binary(scores: Sequence[float]) -> bool:
    return set(scores) <= {0, 1}


def _student(values: Sequence[float]) -> tuple[float, float] | None:
    from scipy import stats

    if len(values) < 2 or max(values) - min(values) < 1e-12:
        return None
    low, high = stats.t.interval(0.95, len(values) - 1, statistics.fmean(values), stats.sem(values))
    return float(low), float(high)
