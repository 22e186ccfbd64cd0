"""What a request cost, in tokens and dollars."""

from typing import Any

import dspy

from stratagem.runtime.bridge.calls import Exchange
from stratagem.runtime.common.record import Usage

_BYTES_IN_A_TOKEN = 3.5


def usage_of(exchange: Exchange, lm: dspy.BaseLM) -> Usage:
    """The call itself is left out, since it was counted when it was admitted."""
    reported = exchange.reported_usage
    prompt, completion = reported.get("prompt_tokens"), reported.get("completion_tokens")
    estimated = False
    if prompt is None or completion is None:
        prompt, completion = _guess_tokens(exchange.prompt_texts), _guess_tokens(exchange.outputs)
        estimated = True
    if prices := getattr(lm, "prices", None):
        prompt_price, completion_price = prices
        exchange.set_cost((prompt * prompt_price + completion * completion_price) / 1e6)
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        cached_tokens=(reported.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        cost=exchange.cost,
        estimated=estimated,
    )


def _guess_tokens(texts: list[Any]) -> int:
    return sum(1 + int(len(str(text).encode()) / _BYTES_IN_A_TOKEN) for text in texts)
