import random

import pytest

from stratagem.optimizers.scoring.statistics import compare, summarize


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
