"""Weighing the regression's scores and the model's opinion into a probability for each label."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stratagem.modules.classifying.labels import Labels
from stratagem.modules.classifying.lm_prediction import LMPrediction
from stratagem.modules.classifying.state import Policy, Weights

KINDS = tuple(Weights.model_fields)  # Of evidence.
MIN_PROBABILITY = 1e-4  # For a label that is not among the alternatives that a server lists.


@dataclass(frozen=True)
class Judgement:
    """Labels are given by their positions. `confidence` is in the whole answer."""

    chosen: tuple[int, ...]
    confidence: float
    probabilities: Any


def judge(
    policy: Policy,
    labels: Labels,
    scores: Any,
    frequencies: Any,
    opinion: LMPrediction | None = None,
) -> Judgement:
    if opinion is None:
        weights = policy.alone
    else:
        weights = policy.with_probabilities if opinion.probabilities else policy.with_vote
    table = evidence(labels, scores, frequencies, opinion, policy.favourites)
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
    opinion: LMPrediction | None,
    favourites: Mapping[str, float],
) -> Any:
    """A row for each label, and a column for each of `KINDS`."""
    columns = {kind: np.zeros(len(labels)) for kind in KINDS}
    columns |= {"regression": scores, "frequency": frequencies, "bias": np.ones(len(labels))}
    if opinion:
        columns["vote"][opinion.chosen] = 1
        columns["listed"][opinion.shortlist] = 1
    if opinion and opinion.probabilities:
        # Batch calibration (Zhou et al., arXiv 2309.17249): a favourite's probability counts less.
        usual = [favourites.get(labels.names[at], 0.0) for at in opinion.shortlist]
        calibrated = np.log(np.maximum(opinion.probabilities, MIN_PROBABILITY)) - usual
        columns["probability"][opinion.shortlist] = calibrated - calibrated.mean()
    return np.stack(list(columns.values()), axis=1)


def probabilities_from(logits: Any, *, several: bool) -> Any:
    """Along the last axis. Where an answer holds several labels, each is judged on its own."""
    if several:
        return np.exp(-np.logaddexp(0, -logits))
    raised = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return raised / raised.sum(axis=-1, keepdims=True)


def chance_of(answer: tuple[int, ...], probabilities: Any, *, several: bool) -> float:
    """That exactly these labels are right."""
    if not several:
        return float(probabilities[answer[0]])
    chances = 1 - probabilities
    chances[list(answer)] = probabilities[list(answer)]
    return float(chances.prod())
