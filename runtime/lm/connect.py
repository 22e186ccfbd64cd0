"""A `dspy.LM` for any OpenAI-compatible server."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import dspy

from stratagem.runtime.bridge.converters import build_request
from stratagem.runtime.bridge.mixins import PlainTextLM
from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.lm.chat.engine import AsyncEngine, Endpoint, Engine
from stratagem.runtime.lm.metering import MeteredLM
from stratagem.runtime.lm.servers import limit_rate

_OPENAI = "https://api.openai.com/v1"


class Model(MeteredLM, PlainTextLM):
    """A model from `connect` or `local`. Budgets count it wherever it is called.

    Attributes:
        server_id: Tells this server's cache entries from another's.
        embedded: Whether it runs in this process.
        opened_with: If so, the arguments with which a cluster's workers open it too.
        concurrency: How many requests it takes at once.
        prices: As `connect` takes them.
    """

    server_id: str = ""
    embedded: bool = False
    opened_with: Mapping[str, Any] | None = None
    concurrency: int | None = None
    prices: tuple[float, ...] | None = None

    def dump_state(self) -> Any:
        """Return nothing: DSPy's `save` must write neither the address nor the key."""
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        copied: Model = self.copy()  # Copies share the engine, with its connections and its limit.
        return copied

    def __reduce__(self) -> Any:
        raise InputError(
            f"The model {self.model!r} can't be pickled, since it holds a key or a connection. "
            "Save the program with stratagem.save and create the model where it is loaded."
        )


def connect(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    timeout: float = 120.0,
    retries: int = 3,
    concurrency: int = 64,
    cache: bool = False,
    prices: tuple[float, ...] | None = None,
    requests_per_minute: float | None = None,
    max_wait: float | None = None,
    temperature: float | None = 0.0,
    max_tokens: int | None = None,
    **options: Any,
) -> dspy.LM:
    """Return a model that speaks the chat completions API. Nothing is sent until it is called.

    Args:
        model: The model's name, as the server knows it.
        base_url: Up to and including `/v1`. By default `OPENAI_BASE_URL`, or else OpenAI.
        api_key: By default `OPENAI_API_KEY`. A server that needs none gets none.
        headers: Added to every request.
        extra_body: Merged into every request's body, for options of the server's own.
        timeout: Seconds for one whole request, not counting its wait for a free slot.
        retries: Further attempts after a 5xx, a timeout or a lost connection.
        concurrency: The most requests in flight, over all threads and tasks.
        cache: Whether to keep replies in DSPy's cache.
        prices: Dollars for a million prompt tokens and for a million completion tokens. A third
            is for prompt tokens that the server had cached.
        requests_per_minute: The highest rate. Without it, the rate limiter learns from refusals.
        max_wait: The seconds for which a request waits out a rate limit while the server admits
            nothing. By default 120.
        **options: Further generation options, as for `dspy.LM`.
    """
    if not isinstance(model, str) or not model.strip():
        raise InputError(f"model must be the name of a model on the server, not {model!r}.")
    check_count("retries", retries, least=0)
    check_count("concurrency", concurrency)
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if prices is not None and not (
        isinstance(prices, tuple | list)
        and len(prices) in (2, 3)
        and all(isinstance(price, int | float) and price >= 0 for price in prices)
    ):
        raise InputError(
            f"prices must be dollars for a million (prompt, completion) tokens, not {prices!r}."
        )
    if names := sorted({"max_tokens", "max_completion_tokens", "n"} & set(extra_body or ())):
        raise InputError(f"No budget can limit {names[0]} in extra_body. Pass it as {names[0]}=.")
    endpoint = Endpoint(
        url=_checked_url(base_url or os.environ.get("OPENAI_BASE_URL") or _OPENAI),
        key=_header("The API key", os.getenv("OPENAI_API_KEY", "") if api_key is None else api_key),
        headers={
            name: _header(f"The header {name}", text) for name, text in (headers or {}).items()
        },
        extra_body=dict(extra_body or {}),
        timeout=timeout,
        concurrency=concurrency,
    )
    lm = on_endpoint(
        model,
        endpoint,
        identity=[endpoint.url, endpoint.headers, endpoint.extra_body],
        cache=cache,
        retries=retries,
        temperature=temperature,
        max_tokens=max_tokens,
        **options,
    )
    lm.prices = prices
    limit_rate(lm, requests_per_minute, max_wait)
    return lm


def on_endpoint(
    model: str, endpoint: Any, *, identity: object, retries: int, **options: Any
) -> Model:
    """Return a model on an endpoint. `identity` is all that its replies depend on."""
    if "num_retries" in options:
        raise InputError("There is no option num_retries. For a server, pass retries=.")
    engines = {"engine": Engine(endpoint), "async_engine": AsyncEngine(endpoint)}
    try:
        lm = Model(model, "chat", num_retries=retries, **engines, **options)
        build_request(lm, "Are the options sound?")
        lm.server_id = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    except (ValueError, TypeError, dspy.LMError) as error:
        raise InputError(f"These model options can't be used: {error}") from None
    lm.concurrency = endpoint.concurrency
    return lm


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("The base URL must look like http://localhost:8000/v1.")
    return url.rstrip("/")


def _header(what: str, text: object) -> str:
    if not (isinstance(text, str) and text.isascii() and text.strip().isprintable()):
        raise InputError(f"{what} must be text in printable ASCII. Copy it again.")
    return text.strip()
