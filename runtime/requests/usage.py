"""What a request cost, in tokens and dollars."""

from typing import Any

import dspy
from dspy.lm15 import Request

from stratagem.runtime.bridge.calls import Exchange, ModelCall
from stratagem.runtime.common.messages import messages_of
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
    if (cost := _price(lm, prompt, completion)) is not None:
        exchange.set_cost(cost)
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        cached_tokens=(reported.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        cost=exchange.cost,
        estimated=estimated,
    )


def usage_of_broken_stream(call: ModelCall, chunks: list[str]) -> Usage:
    """A guess, for a reply that was cancelled or that broke off after these chunks."""
    is_request = isinstance(call.prompt, Request)
    texts = [text for _, text in messages_of(call.prompt)] if is_request else [call.prompt]
    prompt, completion = _guess_tokens(texts), _guess_tokens(["".join(chunks)])
    cost = _price(call.lm, prompt, completion)
    return Usage(prompt_tokens=prompt, completion_tokens=completion, cost=cost, estimated=True)


def _price(lm: dspy.BaseLM, prompt: int, completion: int) -> float | None:
    prices: tuple[float, float] | None = getattr(lm, "prices", None)
    return (prompt * prices[0] + completion * prices[1]) / 1e6 if prices else None


def _guess_tokens(texts: list[Any]) -> int:
    return sum(1 + int(len(str(text).encode()) / _BYTES_IN_A_TOKEN) for text in texts)
