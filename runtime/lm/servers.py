"""What is known of the server behind a model: its rate limit, its billing, and what it refuses.

A stock `dspy.LM` for a chat completions server sends through the same client as `connect`.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import dspy
from dspy.lm15 import Request

from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.bridge.providers import ChatServer, Route, has_breakpoints
from stratagem.runtime.core.checks import check_number
from stratagem.runtime.core.error_messages import without_quotations
from stratagem.runtime.core.errors import FlaggedError, ModelError, ResendError, model_error
from stratagem.runtime.core.text import digest
from stratagem.runtime.lm.chat.engine import AsyncEngine, Endpoint, Engine
from stratagem.runtime.lm.prefix_cache import PrefixCache
from stratagem.runtime.lm.provider_errors import Meaning, diagnose, says
from stratagem.runtime.lm.rate_limiter import RateLimiter
from stratagem.runtime.lm.reservations import Billing


@dataclass(frozen=True)
class _Backend:
    """A backend for DSPy that passes each request through `rewrite` to an engine."""

    engine: Any
    rewrite: Callable[[Request], Request]

    def plan(self, request: Request) -> None:
        """Do nothing: DSPy's own backend has checked the request."""

    def complete(self, request: Request) -> Any:
        return self.engine.complete(self.rewrite(request))

    def stream(self, request: Request) -> Any:
        return self.engine.stream(self.rewrite(request))


@dataclass
class Server:
    limiter: RateLimiter = field(default_factory=RateLimiter)
    billing: Billing = field(default_factory=Billing)
    refuses_temperature: bool = False
    _prefix_cache: PrefixCache = field(default_factory=PrefixCache)
    _endpoints: dict[ChatServer, Endpoint] = field(default_factory=dict, repr=False)

    def fit(self, call: ModelCall) -> None:
        if isinstance(call.lm.engine, str):
            call.reroute = self._backend_for
        if self.refuses_temperature:
            call.drop_temperature()

    def _backend_for(self, route: Route, asynchronous: bool) -> _Backend | None:
        if chat := route.chat_server:
            if chat not in self._endpoints:
                self._endpoints[chat] = Endpoint(
                    chat.url,
                    chat.key,
                    timeout=None,
                    concurrency=sys.maxsize,
                    headers=dict(chat.headers),
                    limiter=self.limiter,
                    read_timeout=chat.read_timeout,
                    policy=route.policy,
                )
            engine = (AsyncEngine if asynchronous else Engine)(self._endpoints[chat])
            return _Backend(engine, functools.partial(replace, model=route.model))
        if route.api == "AnthropicLM" or (route.api == "OpenAILM" and has_breakpoints(route.model)):
            return _Backend(route.backend, self._prefix_cache.mark_request)
        return None

    def classify(self, error: dspy.LMError, call: ModelCall) -> dspy.LMError:
        """Return another engine's error as the class that its wording calls for."""
        if isinstance(error, ModelError):
            return error
        said = f"{error.provider_code or ''} {error}"
        if isinstance(call.prompt, Request):
            said = without_quotations(said, call.prompt)
        if error.status in (400, 422) and "temperature" in said and says(said, Meaning.AN_OPTION):
            self.refuses_temperature = True
            if call.drop_temperature():
                return ResendError(str(error))
        if says(said, Meaning.BAD_REPLY):
            return FlaggedError(f"{error} The server refused the model's reply.")
        kind, remedy = diagnose(error.status, said) or (type(error), "")
        if isinstance(error, kind):
            return error
        details = {"status": error.status, "retry_after": error.retry_after}
        return model_error(kind, f"{error} {remedy}".strip(), **details)


_known = weakref.WeakKeyDictionary[object, Server]()


def server_of(lm: dspy.BaseLM) -> Server:
    engine = getattr(lm, "engine", None)
    if isinstance(endpoint := getattr(engine, "endpoint", None), Endpoint):
        return _known.get(endpoint) or _known.setdefault(endpoint, Server(endpoint.limiter))
    if not isinstance(engine, str | None):
        with suppress(TypeError):  # It can't be referred to weakly.
            return _known.get(engine) or _known.setdefault(engine, Server())
    account = [lm.kwargs.get(name) for name in ("api_base", "base_url", "api_key")]
    return _server(lm.model, digest(list(map(str, account))) if any(account) else "")


def limit_rate(lm: dspy.BaseLM, requests_per_minute: float | None, max_wait: float | None) -> None:
    """Set a model's highest rate, and its longest wait for a rate limit. None is the default."""
    if requests_per_minute is not None:
        check_number("requests_per_minute", requests_per_minute, least=0.01)
    if max_wait is not None:
        check_number("max_wait", max_wait, least=0)
    server_of(lm).limiter.configure(requests_per_minute, max_wait)


@functools.lru_cache(maxsize=256)
def _server(model: str, account: str) -> Server:
    return Server()
