"""How sure a run is of its answer."""

from collections.abc import Mapping
from typing import Any, TypedDict

from stratagem.runtime.core.checks import check_number
from stratagem.runtime.core.record import RunRecord

UNSURE_BELOW = 0.8


class Confidence(TypedDict):
    """The fields of a `RunRecord` that say so."""

    confidence: float | None
    probabilities: Mapping[Any, float] | None
    unsure: bool


NO_CONFIDENCE = Confidence(confidence=None, probabilities=None, unsure=False)


def rated(
    confidence: float, probabilities: Mapping[Any, float] | None, unsure: bool | None
) -> Confidence:
    check_number("confidence", confidence, least=0, most=1)
    unsure = confidence < UNSURE_BELOW if unsure is None else unsure
    return Confidence(confidence=confidence, probabilities=probabilities, unsure=unsure)


def confidence_of(run: RunRecord) -> Confidence:
    return Confidence(confidence=run.confidence, probabilities=run.probabilities, unsure=run.unsure)
