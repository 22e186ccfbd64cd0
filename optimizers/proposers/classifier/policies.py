"""Learning from recorded evidence how to weigh it, and where the model is worth a call."""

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
    chance_of,
    evidence,
    judge,
    probabilities_from,
)
from stratagem.modules.classifying.labels import Labels
from stratagem.modules.classifying.state import ALWAYS, Policy, Weights
from stratagem.optimizers.proposers.classifier.rows import Row
from stratagem.optimizers.statistics import summarize

# How far each weight is expected to lie from its default, as the deviation of a normal prior.
_SPREADS = Weights(regression=1.5, frequency=1, bias=3, vote=3, listed=2, probability=1)
_LEAST = {"regression": 0.02, "vote": 0.0, "probability": 0.0}
_MOST_CELLS = 1_000_000  # Rows times labels. Six weights need no more.
# The gain in log likelihood that a useless model reaches less than one time in twenty.
MIN_EVIDENCE = 3.0
_FEWEST_WITH_PROBABILITIES = 10
_EVEN_ROWS = 3  # A label counts as no favourite until more rows than these say so.
_NEARLY_ALL = 0.8  # Of the rows. The few that would be spared a call aren't worth the risk.


@dataclass(frozen=True)
class Learner:
    """Fits policies for one classifier.

    Attributes:
        frequencies: As in `Examples`.
        margin: The accuracy that may be given up to save calls.
        max_queried: The largest share of the inputs that the model may be asked about.
    """

    labels: Labels
    frequencies: Any
    margin: float
    max_queried: float = 1.0

    def alone(self, policy: Policy, row: Row) -> Judgement:
        return judge(policy, self.labels, row.scores, self.frequencies)

    def weighed(self, policy: Policy, row: Row) -> Judgement:
        """With the model's opinion, if the row has it."""
        return judge(policy, self.labels, row.scores, self.frequencies, row.lm_prediction)

    def queries(self, policy: Policy, row: Row) -> bool:
        return self.alone(policy, row).confidence < policy.ask_below

    def answer(self, policy: Policy, row: Row) -> Judgement:
        """What a classifier with this policy gives."""
        return self.weighed(policy, row) if self.queries(policy, row) else self.alone(policy, row)

    def without_model(self, rows: Sequence[Row]) -> Policy:
        weights, _ = self._fit([replace(row, lm_prediction=None) for row in rows], {})
        return Policy(ask_below=0, alone=weights, with_vote=weights, with_probabilities=weights)

    def with_model(self, alone: Policy, rows: Sequence[Row]) -> Policy:
        """`alone` is `without_model` of the same rows. It stands unless the model helps."""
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
        """The weights for the model's opinions, and how much likelier they make the labels."""
        if not asked:
            return alone, 0.0
        opinions = [(row, row.lm_prediction) for row in asked if row.lm_prediction]
        votes = [
            replace(row, lm_prediction=replace(its, probabilities=None)) for row, its in opinions
        ]
        silent = [
            replace(row, lm_prediction=replace(its, chosen=[], probabilities=None))
            for row, its in opinions
        ]
        with_vote, likelihood = self._fit(votes, {})
        policy = alone.model_copy(update={"with_vote": with_vote, "with_probabilities": with_vote})
        if sum(bool(its.probabilities) for _, its in opinions) >= _FEWEST_WITH_PROBABILITIES:
            favourites = self._favourites(asked)
            weights, likelihood = self._fit(asked, favourites)
            changes = {"with_probabilities": weights, "favourites": favourites}
            policy = policy.model_copy(update=changes)
        return policy, likelihood - self._fit(silent, {})[1]

    def _threshold(self, policy: Policy, rows: Sequence[Row]) -> float:
        """The lowest that gives up no more than the margin.

        The gain from a call is what the weighed probabilities expect it to be, smoothed over the
        regression's confidence. Counting the few answers that it changed would be noisier.
        """
        from sklearn.isotonic import IsotonicRegression

        alone = [self.alone(policy, row) for row in rows]
        seen, gains = [], []
        for row, before in zip(rows, alone, strict=True):
            if row.was_queried:
                after = self.weighed(policy, row)
                kept = chance_of(
                    before.chosen, after.probabilities, several=self.labels.are_several
                )
                seen.append(before.confidence)
                gains.append(after.confidence - kept)
        curve = IsotonicRegression(increasing=False, out_of_bounds="clip").fit(seen, gains)
        confidences = np.sort([each.confidence for each in alone])
        given_up = np.cumsum(curve.predict(confidences)[::-1])[::-1] / len(rows)
        count = int(np.sum(given_up > max(self.margin, 1e-6)))
        if self.max_queried >= 1 and (
            count >= _NEARLY_ALL * len(rows) or self._is_better_where_spared(policy, rows, count)
        ):
            return ALWAYS
        count = min(count, int(self.max_queried * len(rows)))
        if self.max_queried >= 1 and count:  # Rows as unsure as the last are all asked about.
            return float(confidences[count - 1]) + 1e-6
        return float(confidences[count]) if count else 0.0

    def _is_better_where_spared(self, policy: Policy, rows: Sequence[Row], asked: int) -> bool:
        """Whether the model is clearly right more often than the regression on its surer rows.

        After few replies, some that agree with the regression by chance can hide this.
        """
        spared = sorted(rows, key=lambda row: self.alone(policy, row).confidence)[asked:]
        alone = summarize([float(self.alone(policy, r).chosen == r.target) for r in spared])
        replied = [row for row in rows if row.was_queried]
        weighed = summarize([float(self.weighed(policy, r).chosen == r.target) for r in replied])
        return weighed.interval is not None and weighed.interval[0] > alone.mean + self.margin

    def _favourites(self, asked: Sequence[Row]) -> dict[str, float]:
        relative = defaultdict[int, list[float]](lambda: [1.0] * _EVEN_ROWS)
        for opinion in filter(None, (row.lm_prediction for row in asked)):
            for label, chance in zip(opinion.shortlist, opinion.probabilities or (), strict=False):
                relative[label].append(max(chance, MIN_PROBABILITY) * len(opinion.shortlist))
        return {
            self.labels.names[label]: round(math.log(np.mean(shares)), 3)
            for label, shares in sorted(relative.items())
        }

    def _fit(self, rows: Sequence[Row], favourites: dict[str, float]) -> tuple[Weights, float]:
        """The likeliest weights under the prior, and the log likelihood of the rows' labels."""
        from scipy.optimize import minimize

        from stratagem.modules.classifying.fitting import one_thread

        labels, several = self.labels, self.labels.are_several
        rows = rows[: max(_MOST_CELLS // len(labels), 1)]
        table = np.array(
            [
                evidence(labels, r.scores, self.frequencies, r.lm_prediction, favourites)
                for r in rows
            ]
        )
        truth = np.zeros(table.shape[:2], dtype=bool)
        for at, row in enumerate(rows):
            truth[at, list(row.target)] = True
        default, spread = (np.array([*dict(each).values()]) for each in (Weights(), _SPREADS))

        def log_likelihood(chances: Any) -> float:
            of_the_truth = np.where(truth, chances, 1 - chances) if several else chances[truth]
            return float(np.log(np.maximum(of_the_truth, 1e-300)).sum())

        def loss(weights: Any) -> tuple[float, Any]:
            chances = probabilities_from(table @ weights, several=several)
            distance = (weights - default) / spread
            slope = np.tensordot(chances - truth, table, axes=2) + distance / spread
            return distance @ distance / 2 - log_likelihood(chances), slope

        bounds = [(_LEAST.get(kind), None) for kind in KINDS]
        with one_thread():
            best = minimize(loss, default, jac=True, method="L-BFGS-B", bounds=bounds).x.round(3)
        fitted = Weights(**dict(zip(KINDS, best.tolist(), strict=True)))
        return fitted, log_likelihood(probabilities_from(table @ best, several=several))
