"""What a request cost, in tokens and dollars."""

from typing import Any

import dspy
from dspy.lm15 import Request

from stratagem.runtime.bridge.calls import Exchange, ModelCall
from stratagem.runtime.core.messages import messages_of
from stratagem.runtime.core.record import Usage

CACHE_WRITE_PRICE = 1.25  # Of a prompt token's, at OpenAI and Anthropic.
_BYTES_PER_TOKEN = 3.5


def usage_of(exchange: Exchange, lm: dspy.BaseLM) -> Usage:
    """Return the tokens and the cost. The call itself was counted when it was admitted."""
    reported = exchange.reported_usage
    prompt, completion = reported.get("prompt_tokens"), reported.get("completion_tokens")
    estimated = False
    if prompt is None or completion is None:
        prompt, completion = guess_tokens(exchange.prompt_texts), guess_tokens(exchange.outputs)
        estimated = True
    details = reported.get("prompt_tokens_details") or {}
    cached, written = details.get("cached_tokens") or 0, details.get("cache_creation_tokens") or 0
    if (cost := _price(lm, prompt, completion, min(cached, prompt), written)) is not None:
        exchange.set_cost(cost)
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=completion,
        cached_tokens=cached,
        cost=exchange.cost if cost is None else cost,
        estimated=estimated,
    )


def usage_of_broken_stream(call: ModelCall, chunks: list[str]) -> Usage:
    """Estimate the usage of a reply that was cancelled or that broke off after these chunks."""
    is_request = isinstance(call.prompt, Request)
    texts = [text for _, text in messages_of(call.prompt)] if is_request else [call.prompt]
    prompt, completion = guess_tokens(texts), guess_tokens(["".join(chunks)])
    cost = _price(call.lm, prompt, completion)
    return Usage(prompt_tokens=prompt, completion_tokens=completion, cost=cost, estimated=True)


def _price(
    lm: dspy.BaseLM, prompt: int, completion: int, cached: int = 0, written: int = 0
) -> float | None:
    prices: tuple[float, ...] | None = getattr(lm, "prices", None)
    if not prices:
        return None
    saved = cached * (prices[0] - prices[2]) if len(prices) > 2 else 0
    billed = prompt + written * (CACHE_WRITE_PRICE - 1)
    return (billed * prices[0] + completion * prices[1] - saved) / 1e6


def guess_tokens(texts: list[Any]) -> int:
    return sum(1 + int(len(str(text).encode()) / _BYTES_PER_TOKEN) for text in texts)
