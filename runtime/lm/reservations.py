"""Bounding what a request can cost before it is sent, so that a budget can reserve it.

A prompt has at most one token for each byte. A reply is bounded by `max_tokens`, which a request
is given if it has none, or if less than that is left in the budget.
"""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass, field, replace

import dspy
from dspy.lm15 import Request

from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.bridge.providers import listed_prices
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.ledger import Ledger, Rate, Reservation
from stratagem.runtime.core.loops import blocked_loops, in_event_loop
from stratagem.runtime.core.record import Usage
from stratagem.runtime.lm.usage import CACHE_WRITE_PRICE

MIN_REPLY = 16
DEFAULT_REPLY = 4096  # Nearly every server accepts this as `max_tokens`.
MAX_REPLY = 131_072
_UNPRICED_REPLY = 256  # For the first request to a server that may report its cost.
_GROWTH, _SHRINKAGE = 8, 4
_TEMPLATE_TOKENS, _MEDIA_TOKENS = 8, 4000  # For each part of a message.
_MAX_PRICE_RATIO = 10  # Of a completion token to a prompt token.
_FINAL_PROMPT, _FINAL_REPLY = 1.25, 256  # A final answer, relative to the present prompt.
_REMEMBERED_PROMPTS = 8

Parts = Counter[tuple[int, int]]  # The hash and the most tokens of each part of a prompt.


@dataclass
class Billing:
    """What a model's replies have shown of how it is billed.

    Attributes:
        prompts: Recent prompts, each with the server's count of its tokens.
        hidden_tokens: The most that the server has added to a prompt, as by its chat template.
        prices: Upper bounds on the price of a prompt token and of a completion token.
        is_unpriced: Whether it has replied without a cost, and never with one.
        reply_tokens: The `max_tokens` for a request that has none.
    """

    prompts: deque[tuple[Parts, int]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED_PROMPTS)
    )
    hidden_tokens: int = 0
    prices: tuple[float, float] | None = None
    is_unpriced: bool = False
    reply_tokens: int = DEFAULT_REPLY

    def prompt_tokens(self, parts: Parts) -> int:
        """An upper bound. Parts that a recent prompt had too are bounded by the server's count."""
        known = [(Parts(), self.hidden_tokens), *self.prompts.copy()]
        return min(tokens + _size(parts - seen) for seen, tokens in known)

    def learn(self, parts: Parts, usage: Usage) -> None:
        self.hidden_tokens = max(self.hidden_tokens, usage.prompt_tokens - _size(parts))
        self.prompts.append((parts, _size(parts) if usage.estimated else usage.prompt_tokens))
        self.is_unpriced = usage.cost is None and not self.prices
        if usage.cost is not None:
            read, written = (
                max(usage.prompt_tokens - usage.cached_tokens, 1),
                usage.completion_tokens,
            )
            prompt, completion = self.prices or (0, 0)
            self.prices = (
                max(prompt, usage.cost / (read + written)),
                max(completion, usage.cost / (read / _MAX_PRICE_RATIO + written)),
            )


class Reserver:
    """Reserves one request in its ledger, and keeps its `max_tokens` within what was reserved."""

    def __init__(self, call: ModelCall, billing: Billing, ledger: Ledger) -> None:
        self._call, self._billing, self._ledger = call, billing, ledger
        self._parts = _parts_of(call.prompt)
        self._limits_cost = ledger.left("cost") is not None
        self._own_limit = call.max_tokens
        self._ceiling = self._own_limit or MAX_REPLY
        self._wanted = self._own_limit or billing.reply_tokens
        self._needed = min(MIN_REPLY, self._wanted)

    @classmethod
    def if_needed(cls, call: ModelCall, billing: Billing, ledger: Ledger) -> "Reserver | None":
        """None unless a budget limits tokens or cost."""
        is_limited = ledger.left("tokens") is not None or ledger.left("cost") is not None
        return cls(call, billing, ledger) if is_limited else None

    def set_limit(self) -> bool:
        """Give the request the `max_tokens` that it will ask the budget for. True if that's new."""
        before, self._call.max_tokens = self._call.max_tokens, self._wanted
        return before != self._wanted

    def reserve(self, *, is_async: bool) -> bool:
        """Set aside the request's worst case. False if it must wait for others to finish."""
        billing, n = self._billing, self._call.completions
        prompt = billing.prompt_tokens(self._parts)
        final = _FINAL_PROMPT * (_size(self._parts) + billing.hidden_tokens)
        prices = {"tokens": (1.0, 1.0)}
        if self._limits_cost and (known := self._prices()):
            prices["cost"] = known
        is_guess = self._limits_cost and "cost" not in prices
        rates = {"cost": Rate(0, 0)} if is_guess else {}
        for unit, (read, written) in prices.items():
            rates[unit] = Rate(
                n * prompt * read, n * written, final * read + _FINAL_REPLY * written
            )
        wanted = min(self._wanted, max(_UNPRICED_REPLY, self._needed)) if is_guess else self._wanted
        loop = asyncio.get_running_loop() if in_event_loop() else None
        request = Reservation(rates, wanted, self._needed, is_guess or not billing.prompts, loop)
        granted = self._ledger.reserve(
            request, [*blocked_loops.get(), *([] if is_async else [loop])]
        )
        if granted is not None:
            self._call.max_tokens = granted
        return granted is not None

    def learn(self, usage: Usage) -> Usage:
        """Learn from a paid reply. Return its usage, with a cost that it lacks estimated."""
        billing = self._billing
        billing.learn(self._parts, usage)
        if not self._own_limit:
            fits = max(min(billing.reply_tokens, self._ceiling), 2 * usage.completion_tokens)
            billing.reply_tokens = min(fits, self._ceiling)
        return self.with_cost(usage)

    def with_cost(self, usage: Usage) -> Usage:
        """Return the usage. If it has no cost and cost is limited, estimate an upper bound."""
        is_missing = usage.cost is None and self._limits_cost
        if is_missing and (prices := listed_prices(self._call.lm) or self._billing.prices):
            cost = usage.prompt_tokens * prices[0] + usage.completion_tokens * prices[1]
            return replace(usage, cost=cost, estimated=True)
        return usage

    def check_priced(self) -> None:
        """Raise `InputError` if a limit on cost can't be kept, since no price is known."""
        if self._limits_cost:
            self._prices()

    def should_extend(self, usage: Usage) -> bool:
        """For a reply that was cut off: true if our limit did that, so that it is asked again."""
        sent = self._call.max_tokens or MAX_REPLY
        if sent >= self._ceiling or not (usage.estimated or usage.completion_tokens >= sent):
            return False
        self._wanted = min(max(self._wanted, sent * _GROWTH), self._ceiling)
        self._needed = sent + 1
        return True

    def should_shorten(self, error: dspy.LMError) -> bool:
        """True if the server refused the `max_tokens` that we set, and a lower one may serve."""
        sent = self._call.max_tokens or MAX_REPLY
        is_about_it = error.status in (400, 413, 422) and (
            str(sent) in str(error) or "max_tokens" in str(error)
        )
        lower = sent // _SHRINKAGE
        if self._own_limit or not is_about_it or lower < max(self._needed, _UNPRICED_REPLY):
            return False
        self._wanted = self._ceiling = lower
        return True

    def _prices(self) -> tuple[float, float] | None:
        """Dollars for a prompt token and a completion token. None until a first reply tells."""
        lm = self._call.lm
        if declared := getattr(lm, "prices", None):
            return max([CACHE_WRITE_PRICE * declared[0], *declared[2:]]) / 1e6, declared[1] / 1e6
        if prices := listed_prices(lm) or self._billing.prices:
            return prices
        engine = getattr(lm, "engine", None)
        may_report = isinstance(engine, str) or hasattr(engine, "endpoint")
        if self._billing.is_unpriced or not may_report:
            raise InputError(
                f"Budget(cost=...) can't be kept, since the prices of {lm.model} are unknown. "
                "Pass prices= to connect (--prices), or limit calls or tokens."
            )
        return None


def _parts_of(prompt: object) -> Parts:
    pieces: list[object] = [prompt]
    media = 0
    if isinstance(prompt, Request):
        pieces = [prompt.system, prompt.config.response_format, *prompt.tools]
        for part in (part for message in prompt.messages for part in message.parts):
            if part.type in ("text", "thinking", "tool_call", "tool_result"):
                pieces.append(part.text if part.type == "text" else part)
            else:
                media += 1
    texts = [str(piece).encode(errors="replace") for piece in pieces if piece is not None]
    parts = Parts((hash(text), len(text) + _TEMPLATE_TOKENS) for text in texts)
    return parts + Parts({(id(prompt), _MEDIA_TOKENS): media})


def _size(parts: Parts) -> int:
    return sum(tokens * count for (_, tokens), count in parts.items())
