"""The parts of DSPy's lm15 that `dspy.lm15` doesn't export, and the backends of a stock model."""

import functools
import importlib
import re
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import dspy
from dspy.clients.backend_selection import resolve, select_backend
from dspy.clients.engines.lm15_engine import AsyncLM15Engine, LM15Engine
from dspy.clients.execution import _select_engine
from dspy.clients.lm15_boundary import OpenAIChatLM, _NoTransport, _SDKChatLM
from dspy.clients.model_metadata import model_info, rate
from dspy.clients.requests import build_request
from dspy.lm15 import LM15Error, OpenAIChatCompat, Request


def _lm15(module: str) -> Any:
    """Import a private module of lm15. A static import would make mypy take DSPy for typed."""
    return importlib.import_module(f"dspy._vendor.lm15.{module}")


Transport = _lm15("transports._async").StdlibAsyncTransport
TransportRequest = _lm15("transports._types").TransportRequest
TransportError = _lm15("transports._exceptions").TransportError
ReadTimeout = _lm15("transports._exceptions").ReadTimeout
server_sent_events = _lm15("sse").aparse_sse
has_breakpoints = _lm15("providers.openai").openai_model_has_cache_options

_READ_TIMEOUT = _lm15("transports._limits").DEFAULT_READ_TIMEOUT
_PRESET_BY_HOST = {
    urlsplit(url).hostname: name
    for name, url in _lm15("compat").OPENAI_CHAT_PRESET_BASE_URLS.items()
    if url.startswith("https:")
}
# The older name for the limit is the one that every server knows, OpenAI's reasoning models aside.
_UNKNOWN_SERVER = OpenAIChatCompat(max_tokens_field="max_tokens")
_PRICE_KEYS = (
    r"(input_cost_per_token|cache_creation_input_token_cost)(_above_\w+)?",
    r"output_cost_per_(reasoning_)?token(_above_\w+)?",
)


def policy_for(url: str) -> OpenAIChatCompat:
    """Return lm15's policy for the provider at this URL, or a neutral one."""
    name = _PRESET_BY_HOST.get(urlsplit(url).hostname)
    return OpenAIChatCompat.preset(name) if name else _UNKNOWN_SERVER


def chat_encoder(policy: OpenAIChatCompat) -> Callable[[Request, bool], dict[str, Any]]:
    """Return a function from a request, and whether to stream, to its chat completions body."""
    policy = replace(policy, thinking_replay="native")
    usual, with_files = (
        kind(api_key="unused", transport=_NoTransport(), compat=policy)
        for kind in (OpenAIChatLM, _SDKChatLM)
    )

    def encode(request: Request, stream: bool) -> dict[str, Any]:
        kinds = {part.type for message in request.messages for part in message.parts}
        encoder = with_files if kinds & {"audio", "document"} else usual
        return dict(encoder._payload(request, stream))

    return encode


class ChatServer(NamedTuple):
    """A chat completions server with a fixed key, as a stock model reaches it."""

    url: str
    key: str
    headers: tuple[tuple[str, str], ...]
    read_timeout: float


class Route(NamedTuple):
    """How DSPy would send a stock model's request.

    Attributes:
        api: The name of lm15's class for the wire format.
        model: The model's name on the server.
    """

    backend: Any
    api: str
    model: str
    chat_server: ChatServer | None = None
    policy: Any = None


def route_of(lm: Any, prompt: Any, options: dict[str, Any], asynchronous: bool) -> Route | None:
    """Return the request's route. None if it goes through LiteLLM, or if DSPy would refuse it."""
    try:
        request = prompt if isinstance(prompt, Request) else build_request(lm, prompt, options)
        call = SimpleNamespace(request=request, options=options)
        is_chat = resolve(lm).adapter == "OpenAIChatLM" and not request.config.probabilities
        backend, _ = _select_engine(lm, call, False) if is_chat else (None, None)
        if isinstance(backend, LM15Engine):
            provider, model = backend._target(request)[0], resolve(lm).model
            access, timeouts = provider.access, backend.config.timeouts
            is_plain = access.host is None and access.auth_scheme == ("bearer",)
            if is_plain and isinstance(provider.api_key, str):
                timeout = timeouts.read if timeouts else _READ_TIMEOUT
                server = ChatServer(provider.base_url, provider.api_key, access.headers, timeout)
                return Route(backend, "OpenAIChatLM", model, server, provider._compat_partial)
        backend, _ = _select_engine(lm, call, asynchronous)
    except (LM15Error, dspy.LMError, AttributeError, TypeError, ValueError):
        return None
    is_native = isinstance(backend, LM15Engine | AsyncLM15Engine)
    return Route(backend, resolve(lm).adapter, resolve(lm).model) if is_native else None


def replace_backend(lm: dspy.BaseLM, backend: Any) -> None:
    """Make a copy of a stock model send with `backend`. DSPy still caches and prices replies."""
    lm._engine_store = SimpleNamespace(get=lambda key: backend)


def is_unlisted(lm: dspy.BaseLM) -> bool:
    """True for a stock model on lm15 whose capabilities DSPy's table doesn't list."""
    if not isinstance(lm.engine, str) or not select_backend(lm).native:
        return False
    route = resolve(lm)
    return not route.declared and not model_info(route.provider, route.model)


def listed_prices(lm: dspy.BaseLM) -> tuple[float, float] | None:
    """Return the highest dollar rates for a prompt and a completion token in DSPy's table."""
    return _listed_prices(lm.model) if isinstance(getattr(lm, "engine", None), str) else None


@functools.cache
def _listed_prices(model: str) -> tuple[float, float] | None:
    provider, _, name = model.partition("/") if "/" in model else ("openai", "", model)
    listed = model_info(provider, name)
    prompt, completion = (
        [rate(listed, key) or 0 for key in listed if re.fullmatch(pattern, key)]
        for pattern in _PRICE_KEYS
    )
    return (max(prompt), max(completion)) if prompt and completion else None
