"""Means and differences with their 95% intervals."""

import math
import statistics
from collections.abc import Callable, Sequence

import pydantic


class Score(pydantic.BaseModel, frozen=True):
    """A mean over `n` examples. The interval is None where they can't tell its width."""

    mean: float
    n: int
    interval: tuple[float, float] | None

    def __str__(self) -> str:
        return self._in_words("{:.1%}".format if self._is_share else "{:.3g}".format)

    @property
    def _is_share(self) -> bool:
        return all(abs(value) <= 1 for value in (self.mean, *(self.interval or ())))

    def _in_words(self, write: Callable[[float], str], unit: str = "") -> str:
        spread = "interval unknown"
        if self.interval:
            spread = "95% interval {} to {}".format(*map(write, self.interval))
        return f"{write(self.mean)}{unit} ({spread}, n={self.n})"


class Gain(Score, frozen=True):
    """The mean difference between two programs on the same examples."""

    @property
    def within_noise(self) -> bool:
        low, high = self.interval or (0, 0)
        return low <= 0 <= high

    def __str__(self) -> str:
        verdict = ", within noise" if self.within_noise else ""
        if self._is_share:
            return self._in_words(lambda share: f"{100 * share:+.1f}", " points") + verdict
        return self._in_words("{:+.3g}".format) + verdict


def summarize(scores: Sequence[float]) -> Score:
    """Wilson's interval for right-or-wrong scores, and Student's for any others."""
    from scipy import stats

    mean, n = statistics.fmean(scores), len(scores)
    if _is_binary(scores):
        wilson = stats.binomtest(round(sum(scores)), n).proportion_ci(method="wilson")
        return Score(mean=mean, n=n, interval=(wilson.low, wilson.high))
    interval = _student(scores)
    if interval and min(scores) >= 0 and max(scores) <= 1:
        low, high = interval
        interval = max(low, 0), min(high, 1)
    return Score(mean=mean, n=n, interval=interval)


def compare(before: Sequence[float], after: Sequence[float]) -> Gain:
    """The paired gain: by Bonett and Price for right-or-wrong scores, or else by Student."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    mean, n = statistics.fmean(changes), len(changes)
    if not _is_binary([*before, *after]):
        return Gain(mean=mean, n=n, interval=_student(changes))
    won, lost = ((changes.count(change) + 1) / (n + 2) for change in (1, -1))
    error = math.sqrt((won + lost - (won - lost) ** 2) / (n + 2))
    reach = statistics.NormalDist().inv_cdf(0.975) * error
    return Gain(mean=mean, n=n, interval=(max(won - lost - reach, -1), min(won - lost + reach, 1)))


def _is_binary(scores: Sequence[float]) -> bool:
    return set(scores) <= {0, 1}


def _student(values: Sequence[float]) -> tuple[float, float] | None:
    from scipy import stats

    if len(values) < 2 or max(values) - min(values) < 1e-12:
        return None
    low, high = stats.t.interval(0.95, len(values) - 1, statistics.fmean(values), stats.sem(values))
    return float(low), float(high)
