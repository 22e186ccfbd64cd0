"""The LM's prediction, and its ensemble with the logistic regression's scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dspy
import numpy as np

from stratagem.authoring import Role, Run, bulleted
from stratagem.modules.classifying.examples import Examples
from stratagem.modules.classifying.labels import Labels
from stratagem.modules.classifying.state import Policy, Weights

KINDS = tuple(Weights.model_fields)  # The kinds of evidence.
MIN_PROBABILITY = 1e-4  # For a label that is not among the alternatives that a server lists.


@dataclass(frozen=True)
class LMPrediction:
    """The LM's prediction for one input, with labels as indices.

    Attributes:
        probabilities: For each label of the shortlist, if the server gave them.
    """

    shortlist: list[int]
    chosen: list[int]
    probabilities: list[float] | None


def shortlist_of(scores: Any, size: int) -> list[int]:
    """Return the top labels in index order, so that the prompt doesn't reveal their ranking."""
    return sorted(np.argsort(-scores, kind="stable")[:size].tolist())


async def query_model(
    run: Run, role: Role, examples: Examples, shortlist: list[int], demos: list[Any]
) -> LMPrediction:
    """Ask the LM for a label. On a context overflow, retry with the nearer half of the demos."""
    labels, signature = examples.labels, _signature(role, examples, shortlist)
    name, values = labels.output.name, [labels.values[at] for at in shortlist]
    while True:
        try:
            if labels.is_multilabel:
                reply, probabilities = await run.ask(role, signature=signature, demos=demos), None
            else:
                choice = await run.choose(role, name, values, signature=signature, demos=demos)
                reply, probabilities = choice.reply, choice.probabilities
            return LMPrediction(shortlist, list(labels.positions_in(reply)), probabilities)
        except dspy.ContextWindowExceededError:
            if not demos:
                raise
            demos = demos[(len(demos) + 1) // 2 :]


def _signature(role: Role, examples: Examples, shortlist: list[int]) -> Any:
    labels = examples.labels
    name = labels.output.name
    signature = role.narrowed(**{name: labels.narrowed_type(shortlist)})
    described = [at for at in shortlist if at in examples.descriptions]
    if not described:
        return signature
    own = signature.output_fields[name].json_schema_extra.get("desc") or ""
    own = "" if own == f"${{{name}}}" else f"{own} "  # DSPy's stand-in for no description.
    meanings = bulleted([f"{labels.names[at]}: {examples.descriptions[at]}" for at in described])
    return signature.with_updated_fields(name, desc=f"{own}The labels mean:\n{meanings}")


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
    chances = probabilities_from(logits, multilabel=labels.is_multilabel)
    if labels.is_multilabel:
        chosen = tuple(np.flatnonzero(chances > 0.5).tolist())
    else:
        chosen = (int(chances.argmax()),)
    return Judgement(
        chosen, probability_of(chosen, chances, multilabel=labels.is_multilabel), chances
    )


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


def probabilities_from(logits: Any, *, multilabel: bool) -> Any:
    """Return the softmax along the last axis, or the sigmoid for multi-label output."""
    if multilabel:
        return np.exp(-np.logaddexp(0, -logits))
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def probability_of(answer: tuple[int, ...], probabilities: Any, *, multilabel: bool) -> float:
    """Return the probability that exactly these labels are correct."""
    if not multilabel:
        return float(probabilities[answer[0]])
    chances = 1 - probabilities
    chances[list(answer)] = probabilities[list(answer)]
    return float(chances.prod())
