"""How often `min_accuracy` keeps its promise, over resamplings of recorded replies.

The recorded rows stand for all inputs. Each resampling draws a training set from them, learns the
weights and the threshold on it as a compile does, and is then scored on all of them.
"""

import random
from statistics import fmean

from shared.common import parser, record
from shared.opinions import learner_for, recorded_rows

from stratagem.optimizers.risk_control import Rated, certify

FORM, FOLDS = (2, 8), 10


def rated(learner, fitted_on, rows):
    policy = learner.with_model(learner.without_model(fitted_on), fitted_on)
    answers = [learner.answer(policy, row) for row in rows]
    return [
        Rated(a.confidence, a.chosen == row.target) for a, row in zip(answers, rows, strict=True)
    ]


def resampled(population, size, seed):
    """The cross-validated answers on a training set, and the final policy's on all the rows."""
    learner, drawn = learner_for(population[0]), random.Random(seed).choices(population, k=size)
    held_out = []
    for fold in range(FOLDS):
        others = [row for at, row in enumerate(drawn) if at % FOLDS != fold]
        held_out += rated(learner, others, drawn[fold::FOLDS])
    return held_out, rated(learner, drawn, population)


def kept(samples, accuracy):
    broken, shares = 0, []
    for held_out, everything in samples:
        if (threshold := certify(held_out, accuracy).threshold) is not None:
            sure = [answer.right for answer in everything if answer.confidence >= threshold]
            broken += bool(sure) and fmean(sure) < accuracy
            shares.append(len(sure) / len(everything))
    answered = round(fmean(shares or [0]), 3)
    return {"promised": len(shares), "broken": broken, "share answered": answered}


if __name__ == "__main__":
    flags = parser(__doc__, data=False)
    flags.add_argument("--resamplings", type=int, default=200)
    flags.add_argument("--rows", type=int, default=200)
    args, population = flags.parse_args(), recorded_rows()[FORM]
    samples = [resampled(population, args.rows, seed) for seed in range(args.resamplings)]
    record("certifying", vars(args) | {str(a): kept(samples, a) for a in (0.85, 0.9, 0.95)})
