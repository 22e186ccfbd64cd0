import random

import pytest

from stratagem.optimizers.scoring.statistics import Score, compare, summarize


def test_right_or_wrong_scores_get_wilsons_interval():
    assert summarize([1] * 30 + [0] * 10).interval == pytest.approx((0.598, 0.858), abs=1e-3)
    assert summarize([1] * 10).interval == pytest.approx((0.722, 1), abs=1e-3)


def test_other_scores_get_students_or_none():
    assert summarize([2, 4, 6]).interval == pytest.approx((-0.968, 8.968), abs=1e-3)
    assert "interval unknown" in str(summarize([0.5, 0.5]))


def test_a_gain_within_noise_is_called_that():
    assert str(compare([0, 0, 1, 1] * 5, [1, 0, 1, 1] + [0, 0, 1, 1] * 4)).endswith("within noise")
    assert not compare([0] * 20, [1] * 12 + [0] * 8).within_noise


@pytest.mark.parametrize("n", [5, 20, 60])
def test_equal_programs_seldom_differ(n):
    rng = random.Random(0)

    def scores():
        return [float(rng.random() < 0.6) for _ in range(n)]

    assert sum(not compare(scores(), scores()).within_noise for _ in range(2000)) < 0.06 * 2000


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


def test_nothing_measured_is_no_score():
    with pytest.raises(ValueError, match="2"):
        summarize([None, None])
    with pytest.raises(ValueError, match="2"):
        compare([1, None], [None, 1])
