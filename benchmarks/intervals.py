"""Coverage and width of the 95% intervals, on simulated scores and gains."""

from statistics import fmean

import numpy as np
from shared.common import parser, record

from stratagem.optimizers.statistics import compare, summarize

DRAWS = 1000
SIZES = (20, 100)


def discrete(values, weights):
    """A sampler, and its true mean."""
    return lambda rng, size: rng.choice(values, size, p=weights), float(np.dot(values, weights))


def beta(a, b):
    return lambda rng, size: rng.beta(a, b, size), a / (a + b)


def binary(rate):
    return discrete([1, 0], [rate, 1 - rate])


RATES = (0.005, 0.01, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99)
RARE = (0.01, 0.02, 0.05, 0.1, 0.15)
SCORES = {
    "binary": [binary(rate) for rate in RATES],
    "skewed": [
        discrete(values, [0.75 - rare, 0.25, rare])
        for values in ([1, 0.9, 0], [0, 0.1, 1])
        for rare in RARE
    ]
    + [beta(0.2, 2), beta(5, 0.3)],
    "graded": [
        *(beta(a, b) for a, b in ((1, 1), (0.3, 0.3), (2, 5), (8, 2), (20, 20))),
        discrete([0, 0.25, 0.5, 0.75, 1], [0.2] * 5),
        discrete([0, 0.5, 0.67, 1], [0.3, 0.1, 0.1, 0.5]),
    ],
    "1 to 5": [
        discrete([1, 2, 3, 4, 5], weights)
        for weights in ([0.2] * 5, [0.05, 0, 0, 0.25, 0.7], [0.7, 0.25, 0, 0, 0.05])
    ],
    "negative loss": [
        (lambda rng, size: -rng.exponential(2, size), -2),
        (lambda rng, size: -(rng.normal(0, 1, size) ** 2), -1),
        (lambda rng, size: -rng.lognormal(0, 1, size), -np.exp(0.5)),
    ],
}


def score_intervals(distribution, n, rng):
    sample, mean = distribution
    return [summarize(scores).interval for scores in sample(rng, (DRAWS, n)).tolist()], mean


def gain_intervals(before, after, changed, n, rng):
    """The second program's score is drawn anew on a fraction `changed` of the examples."""
    old, new = before[0](rng, (DRAWS, n)), after[0](rng, (DRAWS, n))
    new = np.where(rng.random((DRAWS, n)) < changed, new, old)
    intervals = [compare(*pair).interval for pair in zip(old.tolist(), new.tolist(), strict=True)]
    return intervals, changed * (after[1] - before[1])


def summary(simulations):
    coverages = [fmean(low <= mean <= high for low, high in each) for each, mean in simulations]
    return {
        "cases": len(simulations),
        "lowest coverage": min(coverages),
        "mean coverage": round(fmean(coverages), 3),
        "mean width": round(fmean(high - low for each, _ in simulations for low, high in each), 3),
    }


def main():
    parser(__doc__, data=False).parse_args()
    rng, results = np.random.default_rng(0), {"draws": DRAWS}
    for family, distributions in SCORES.items():
        pairs = [
            (before, distributions[(at + step) % len(distributions)], changed)
            for at, before in enumerate(distributions)
            for step, changed in ((1, 0.2), (len(distributions) // 2, 1))
        ]
        for n in SIZES:
            results[f"{family}, n={n}"] = {
                "scores": summary([score_intervals(each, n, rng) for each in distributions]),
                "gains": summary([gain_intervals(*pair, n, rng) for pair in pairs]),
            }
    record("intervals", results)


if __name__ == "__main__":
    main()
