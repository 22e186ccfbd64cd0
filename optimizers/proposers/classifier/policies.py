"""Fitting a classifier's ensemble weights, and the threshold below which it queries the LM."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stratagem.modules.classifying.ensemble import (
    KINDS,
    MIN_PROBABILITY,
    Judgement,
    evidence,
    judge,
    probabilities_from,
    probability_of,
)
from stratagem.modules.classifying.labels import Labels
from stratagem.modules.classifying.state import ALWAYS, Policy, Weights
from stratagem.optimizers.proposers.classifier.rows import Row
from stratagem.optimizers.statistics import summarize

# The standard deviation of each weight's normal prior, which is centred on its default.
PRIOR_STD = Weights(regression=1.5, frequency=1, bias=3, vote=3, listed=2, probability=1)
MIN_WEIGHTS = {"regression": 0.02, "vote": 0.0, "probability": 0.0}
MAX_CELLS = 1_000_000  # Rows times labels. Six weights need no more.
# The gain in log likelihood that a useless model reaches less than one time in twenty.
MIN_EVIDENCE = 3.0
MIN_ROWS_WITH_PROBABILITIES = 10
PSEUDO_COUNTS = 3  # Smooths each label's prior towards uniform.
ALWAYS_QUERY_FRACTION = 0.8  # If this fraction of the rows needs the LM, it is always queried.


@dataclass(frozen=True)
class Learner:
    """Fits policies for one classifier.

    Attributes:
        frequencies: As in `Examples`.
        margin: The accuracy that may be given up to save calls.
        max_queried: The maximum fraction of the inputs for which the LM is queried.
    """

    labels: Labels
    frequencies: Any
    margin: float
    max_queried: float = 1.0

    def alone(self, policy: Policy, row: Row) -> Judgement:
        """Return the prediction of the logistic regression alone."""
        return judge(policy, self.labels, row.scores, self.frequencies)

    def weighed(self, policy: Policy, row: Row) -> Judgement:
        """Return the ensemble's prediction, which uses the LM's if the row has one."""
        return judge(policy, self.labels, row.scores, self.frequencies, row.lm_prediction)

    def queries(self, policy: Policy, row: Row) -> bool:
        return self.alone(policy, row).confidence < policy.ask_below

    def answer(self, policy: Policy, row: Row) -> Judgement:
        """Return the prediction of a classifier with this policy."""
        return self.weighed(policy, row) if self.queries(policy, row) else self.alone(policy, row)

    def without_model(self, rows: Sequence[Row]) -> Policy:
        weights, _ = self._fit([replace(row, lm_prediction=None) for row in rows], {})
        return Policy(ask_below=0, alone=weights, with_vote=weights, with_probabilities=weights)

    def with_model(self, alone: Policy, rows: Sequence[Row]) -> Policy:
        """Return a policy that queries the LM if that helps, or else the given one without it."""
        asked = [row for row in rows if row.lm_prediction]
        policy, gain = self.weights_for(alone, asked)
        helped = sum(
            (self.weighed(policy, row).chosen == row.target)
            - (self.alone(policy, row).chosen == row.target)
            for row in asked
        )
        if gain < MIN_EVIDENCE or helped <= 0:
            return alone
        return policy.model_copy(update={"ask_below": self._threshold(policy, rows)})

    def weights_for(self, alone: Policy, asked: Sequence[Row]) -> tuple[Policy, float]:
        """Return a policy with weights for the LM's predictions, and its log-likelihood gain."""
        if not asked:
            return alone, 0.0
        predictions = [(row, row.lm_prediction) for row in asked if row.lm_prediction]
        votes = [
            replace(row, lm_prediction=replace(p, probabilities=None)) for row, p in predictions
        ]
        silent = [
            replace(row, lm_prediction=replace(p, chosen=[], probabilities=None))
            for row, p in predictions
        ]
        with_vote, likelihood = self._fit(votes, {})
        policy = alone.model_copy(update={"with_vote": with_vote, "with_probabilities": with_vote})
        if sum(bool(p.probabilities) for _, p in predictions) >= MIN_ROWS_WITH_PROBABILITIES:
            label_priors = self._label_priors(asked)
            weights, likelihood = self._fit(asked, label_priors)
            changes = {"with_probabilities": weights, "label_priors": label_priors}
            policy = policy.model_copy(update=changes)
        return policy, likelihood - self._fit(silent, {})[1]

    def _threshold(self, policy: Policy, rows: Sequence[Row]) -> float:
        """Return the lowest query threshold that loses no more accuracy than the margin.

        A query's gain is its expected value under the ensemble, smoothed over the logistic
        regression's confidence. Counting the few answers that it changed would be noisier.
        """
        from sklearn.isotonic import IsotonicRegression

        alone = [self.alone(policy, row) for row in rows]
        seen, gains = [], []
        for row, before in zip(rows, alone, strict=True):
            if row.was_queried:
                after = self.weighed(policy, row)
                kept = probability_of(
                    before.chosen, after.probabilities, multilabel=self.labels.is_multilabel
                )
                seen.append(before.confidence)
                gains.append(after.confidence - kept)
        curve = IsotonicRegression(increasing=False, out_of_bounds="clip").fit(seen, gains)
        confidences = np.sort([each.confidence for each in alone])
        accuracy_loss = np.cumsum(curve.predict(confidences)[::-1])[::-1] / len(rows)
        count = int(np.sum(accuracy_loss > max(self.margin, 1e-6)))
        if self.max_queried >= 1 and (
            count >= ALWAYS_QUERY_FRACTION * len(rows)
            or self._is_better_on_unqueried(policy, rows, count)
        ):
            return ALWAYS
        count = min(count, int(self.max_queried * len(rows)))
        if self.max_queried >= 1 and count:  # Include all the rows tied with the last.
            return float(confidences[count - 1]) + 1e-6
        return float(confidences[count]) if count else 0.0

    def _is_better_on_unqueried(self, policy: Policy, rows: Sequence[Row], asked: int) -> bool:
        """True if the LM significantly beats the logistic regression on the unqueried rows.

        With few replies, chance agreement with the logistic regression can hide this.
        """
        unqueried = sorted(rows, key=lambda row: self.alone(policy, row).confidence)[asked:]
        alone = summarize([float(self.alone(policy, r).chosen == r.target) for r in unqueried])
        replied = [row for row in rows if row.was_queried]
        weighed = summarize([float(self.weighed(policy, r).chosen == r.target) for r in replied])
        return weighed.interval is not None and weighed.interval[0] > alone.mean + self.margin

    def _label_priors(self, asked: Sequence[Row]) -> dict[str, float]:
        relative = defaultdict[int, list[float]](lambda: [1.0] * PSEUDO_COUNTS)
        for prediction in filter(None, (row.lm_prediction for row in asked)):
            for label, p in zip(prediction.shortlist, prediction.probabilities or (), strict=False):
                relative[label].append(max(p, MIN_PROBABILITY) * len(prediction.shortlist))
        return {
            self.labels.names[label]: round(math.log(np.mean(shares)), 3)
            for label, shares in sorted(relative.items())
        }

    def _fit(self, rows: Sequence[Row], label_priors: dict[str, float]) -> tuple[Weights, float]:
        """Return the MAP estimate of the weights, and the log likelihood of the rows' labels."""
        from scipy.optimize import minimize

        from stratagem.modules.classifying.training import one_thread

        labels, multilabel = self.labels, self.labels.is_multilabel
        rows = rows[: max(MAX_CELLS // len(labels), 1)]
        table = np.array(
            [
                evidence(labels, r.scores, self.frequencies, r.lm_prediction, label_priors)
                for r in rows
            ]
        )
        truth = np.zeros(table.shape[:2], dtype=bool)
        for at, row in enumerate(rows):
            truth[at, list(row.target)] = True
        default, std = (np.array([*dict(each).values()]) for each in (Weights(), PRIOR_STD))

        def log_likelihood(p: Any) -> float:
            likelihoods = np.where(truth, p, 1 - p) if multilabel else p[truth]
            return float(np.log(np.maximum(likelihoods, 1e-300)).sum())

        def loss(weights: Any) -> tuple[float, Any]:
            probabilities = probabilities_from(table @ weights, multilabel=multilabel)
            distance = (weights - default) / std
            gradient = np.tensordot(probabilities - truth, table, axes=2) + distance / std
            return distance @ distance / 2 - log_likelihood(probabilities), gradient

        bounds = [(MIN_WEIGHTS.get(kind), None) for kind in KINDS]
        with one_thread():
            best = minimize(loss, default, jac=True, method="L-BFGS-B", bounds=bounds).x.round(3)
        fitted = Weights(**dict(zip(KINDS, best.tolist(), strict=True)))
        return fitted, log_likelihood(probabilities_from(table @ best, multilabel=multilabel))
