import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from stratagem.optimizers.statistics import Score, compare, summarize


def test_binary_scores_get_blakers_interval():
    assert summarize([1] * 5 + [0] * 5).interval == pytest.approx((0.222, 0.778), abs=1e-3)
    assert summarize([1] * 10).interval == pytest.approx((0.717, 1), abs=1e-3)


@pytest.mark.parametrize("n", [1, 5, 20, 100])
def test_the_interval_covers_every_success_rate(n):
    low, high = np.array([summarize([1] * k + [0] * (n - k)).interval for k in range(n + 1)]).T
    rates = np.linspace(0, 1, 1001)[:, None]
    coverage = (stats.binom.pmf(range(n + 1), n, rates) * (low <= rates) * (rates <= high)).sum(1)
    assert coverage.min() >= 0.95


@pytest.mark.parametrize("values", [(1, 0.9, 0), (0, 0.1, 1), (5, 4, 1), (-1, -2, -6)])
def test_intervals_allow_for_a_rare_score(values):
    rng, weights = np.random.default_rng(0), (0.7, 0.25, 0.05)
    mean, draws = np.dot(values, weights), rng.choice(values, (300, 20), p=weights).tolist()
    scores = [summarize(draw).interval for draw in draws]
    gains = [compare([values[0]] * 20, draw).interval for draw in draws]
    assert np.mean([low <= mean <= high for low, high in scores]) >= 0.93
    assert np.mean([low <= mean - values[0] <= high for low, high in gains]) >= 0.93


@given(st.lists(st.floats(-1e100, 1e100) | st.floats(0, 1), min_size=1))
def test_the_interval_is_finite_and_holds_the_mean(scores):
    for score in (summarize(scores), compare(scores, scores[::-1])):
        assert -math.inf < score.interval[0] <= score.mean <= score.interval[1] < math.inf


@pytest.mark.parametrize(("before", "after"), [(0.5, 0.9), (0, 0.4), (3, 4), (-2, -1)])
def test_the_same_gain_on_every_row_is_clear(before, after):
    assert not compare([before] * 40, [after] * 40).within_noise
    assert compare([before] * 2, [after] * 2).within_noise


def test_a_gain_within_noise_is_reported_as_such():
    assert str(compare([0, 0, 1, 1] * 5, [1, 0, 1, 1] + [0, 0, 1, 1] * 4)).endswith("within noise")
    assert not compare([0] * 20, [1] * 12 + [0] * 8).within_noise


@pytest.mark.parametrize("n", [5, 20, 60])
def test_equal_programs_seldom_differ(n):
    rng = random.Random(0)

    def scores():
        return [float(rng.random() < 0.6) for _ in range(n)]

    assert sum(not compare(scores(), scores()).within_noise for _ in range(400)) < 0.05 * 400


def test_a_score_always_shows_what_is_missing():
    score = summarize([1] * 30 + [None] * 10)
    assert (score.mean, score.n, score.missing) == (1, 30, 10)
    assert "10 of 40 missing, 25%" in str(score)
    assert "missing=10, missing_share=0.25" in repr(score)
    assert score.model_dump().items() >= {"missing": 10, "missing_share": 0.25}.items()
    assert Score.model_validate_json(score.model_dump_json()) == score
    assert summarize([1, 0]).model_dump().keys() == {"mean", "n", "interval"}


def test_the_interval_allows_for_any_missing_score():
    low, high = summarize([1] * 20 + [None] * 10).interval
    assert (low, high) == (summarize([1] * 20 + [0] * 10).interval[0], pytest.approx(1))
    assert summarize([-3, -7, -2, None]).interval is None


def test_missing_pairs_cannot_make_a_gain():
    gain = compare([0] * 10 + [1] * 20, [1] * 10 + [None] * 20)
    assert (gain.mean, gain.n, gain.missing, gain.within_noise) == (1, 10, 20, True)
    assert not compare([0] * 30, [1] * 29 + [None]).within_noise


def test_no_measured_example_raises_an_error():
    with pytest.raises(ValueError, match="2"):
        summarize([None, None])
    with pytest.raises(ValueError, match="2"):
        compare([1, None], [None, 1])
