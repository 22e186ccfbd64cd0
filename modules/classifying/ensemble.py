"""The LM's prediction, and its ensemble with the logistic regression's scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stratagem.modules.classifying.labels import Labels
from stratagem.modules.classifying.lm_prediction import LMPrediction
from stratagem.modules.classifying.state import Policy, Weights

KINDS = tuple(Weights.model_fields)  # The kinds of evidence.
MIN_PROBABILITY = 1e-4  # For a label that is not among the alternatives that a server lists.


@dataclass(frozen=True)
class Judgement:
    """The ensemble's prediction, with labels as indices. `confidence` is for the whole answer."""

    chosen: tuple[int, ...]
    confidence: float
    probabilities: Any


def judge(
    policy: Policy,
    labels: Labels,
    scores: Any,
    frequencies: Any,
    prediction: LMPrediction | None = None,
) -> Judgement:
    """Combine the logistic regression's scores with the LM's prediction, if there is one."""
    if prediction is None:
        weights = policy.alone
    else:
        weights = policy.with_probabilities if prediction.probabilities else policy.with_vote
    table = evidence(labels, scores, frequencies, prediction, policy.label_priors)
    logits = table @ np.array([getattr(weights, kind) for kind in KINDS])
    chances = probabilities_from(logits, several=labels.are_several)
    if labels.are_several:
        chosen = tuple(np.flatnonzero(chances > 0.5).tolist())
    else:
        chosen = (int(chances.argmax()),)
    return Judgement(chosen, chance_of(chosen, chances, several=labels.are_several), chances)


def evidence(
    labels: Labels,
    scores: Any,
    frequencies: Any,
    prediction: LMPrediction | None,
    label_priors: Mapping[str, float],
) -> Any:
    """Return the feature matrix: a row for each label, and a column for each of `KINDS`."""
    columns = {kind: np.zeros(len(labels)) for kind in KINDS}
    columns |= {"regression": scores, "frequency": frequencies, "bias": np.ones(len(labels))}
    if prediction:
        columns["vote"][prediction.chosen] = 1
        columns["listed"][prediction.shortlist] = 1
    if prediction and prediction.probabilities:
        # Batch calibration (Zhou et al., arXiv 2309.17249): subtract the LM's log prior.
        log_priors = [label_priors.get(labels.names[at], 0.0) for at in prediction.shortlist]
        calibrated = np.log(np.maximum(prediction.probabilities, MIN_PROBABILITY)) - log_priors
        columns["probability"][prediction.shortlist] = calibrated - calibrated.mean()
    return np.stack(list(columns.values()), axis=1)


def probabilities_from(logits: Any, *, several: bool) -> Any:
    """Return the softmax along the last axis, or the sigmoid for multi-label output."""
    if several:
        return np.exp(-np.logaddexp(0, -logits))
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def chance_of(answer: tuple[int, ...], probabilities: Any, *, several: bool) -> float:
    """Return the probability that exactly these labels are correct."""
    if not several:
        return float(probabilities[answer[0]])
    chances = 1 - probabilities
    chances[list(answer)] = probabilities[list(answer)]
    return float(chances.prod())
