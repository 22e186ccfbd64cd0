"""Asking a role for one of some labels, and for how likely it holds each."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.logprobs import MOST_ALTERNATIVES, after_refusal, is_about_logprobs
from stratagem.runtime.core.text import jsonable
from stratagem.runtime.lm.adapter.probabilities import label_probabilities

_REFUSALS = (dspy.LMInvalidRequestError, dspy.LMUnsupportedFeatureError, dspy.LMAuthError)
# For DSPy's own models, by name and server. Ours learn what their server refuses by themselves.
_alternatives_allowed: dict[tuple[Any, ...], int] = {}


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
    """`ask` sends the request with these generation options."""
    server = getattr(lm, "model", None), getattr(lm, "kwargs", {}).get("api_base")
    replies: list[Any] = []
    count = _alternatives_allowed.get(server, MOST_ALTERNATIVES)
    while True:
        try:
            with using(current().but(replies=replies)):
                reply = await ask({"logprobs": True, "top_logprobs": count} if count else {})
            break
        except _REFUSALS as refusal:
            if not (count and is_about_logprobs(str(refusal))):
                raise
            count = _alternatives_allowed[server] = after_refusal(str(refusal), count)
    # After a repair, the model has seen its own first answer, so only a first reply tells.
    tokens = getattr(replies[0], "logprobs", None) if len(replies) == 1 else None
    plain, written = jsonable(labels), jsonable(reply[field])
    if not tokens or written not in plain:
        return Choice(reply, None)
    return Choice(reply, label_probabilities(tokens, field, plain, plain.index(written)))
