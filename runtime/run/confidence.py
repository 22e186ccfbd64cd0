"""A run's confidence in its answer, and reading label probabilities from a reply."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import dspy

from stratagem.runtime.core.checks import check_number
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.error_messages import (
    MAX_TOP_LOGPROBS,
    fallback_top_logprobs,
    is_about_logprobs,
)
from stratagem.runtime.core.record import RunRecord
from stratagem.runtime.core.text import jsonable
from stratagem.runtime.lm.adapter.probabilities import label_probabilities

UNSURE_BELOW = 0.8
_REFUSALS = (dspy.LMInvalidRequestError, dspy.LMUnsupportedFeatureError, dspy.LMAuthError)
# For DSPy's own models, by name and server. Ours learn what their server refuses by themselves.
_alternatives_allowed: dict[tuple[Any, ...], int] = {}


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


@dataclass(frozen=True)
class Choice:
    """`probabilities` has one for each label, in their order, if the server gives them."""

    reply: dspy.Prediction
    probabilities: list[float] | None


async def choose(
    ask: Callable[[dict[str, Any]], Awaitable[dspy.Prediction]],
    lm: Any,
    field: str,
    labels: Sequence[Any],
) -> Choice:
    """Get a label and its probabilities. `ask` sends the request with generation options."""
    server = getattr(lm, "model", None), getattr(lm, "kwargs", {}).get("api_base")
    replies: list[Any] = []
    count = _alternatives_allowed.get(server, MAX_TOP_LOGPROBS)
    while True:
        try:
            with using(current().but(replies=replies)):
                reply = await ask({"logprobs": True, "top_logprobs": count} if count else {})
            break
        except _REFUSALS as refusal:
            if not (count and is_about_logprobs(str(refusal))):
                raise
            count = _alternatives_allowed[server] = fallback_top_logprobs(str(refusal), count)
    # After a repair, the model has seen its own first answer, so only a first reply tells.
    tokens = getattr(replies[0], "logprobs", None) if len(replies) == 1 else None
    plain, written = jsonable(labels), jsonable(reply[field])
    if not tokens or written not in plain:
        return Choice(reply, None)
    return Choice(reply, label_probabilities(tokens, field, plain, plain.index(written)))
