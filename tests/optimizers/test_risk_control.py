import random

from stratagem.optimizers.risk_control import Rated, certify


def test_the_bound_is_the_binomial_one():
    assert certify([Rated(0.9, True)] * 22, 0.9).threshold == 0.9
    assert certify([Rated(0.9, n >= 5) for n in range(100)], 0.9).answered == 100
    assert certify([Rated(0.9, n >= 6) for n in range(100)], 0.9).threshold is None


def test_too_few_rows_say_how_many_are_needed():
    promise = certify([Rated(0.9, True)] * 30, 0.95)
    assert promise.threshold is None
    assert "at least 45 " in str(promise)


def test_the_guarantee_holds_with_90_percent_confidence():
    """An answer is right as often as its confidence, so above t the accuracy is (1 + t) / 2."""
    rng, thresholds = random.Random(0), []
    for _ in range(100):
        confidences = [rng.uniform(0.4, 1) for _ in range(500)]
        thresholds.append(certify([Rated(c, rng.random() < c) for c in confidences], 0.9).threshold)
    found = list(filter(None, thresholds))
    assert len(found) > 60
    assert sum(threshold < 0.8 for threshold in found) <= 10
