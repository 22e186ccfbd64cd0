"""DSPy engines on the `openai` SDK.

All requests run on one background event loop, so synchronous and asynchronous callers share one
connection pool, one limit on requests in flight, and one implementation.
"""

import asyncio
import functools
import ipaddress
import os
import queue
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import dspy
import httpx2
import openai
from dspy.lm15 import Request, Response, response_to_events

from stratagem.runtime.core.errors import ModelError, model_error
from stratagem.runtime.core.loops import on_io_loop
from stratagem.runtime.lm.provider_errors import Meaning, says
from stratagem.runtime.lm.server import failures, wire
from stratagem.runtime.lm.server.dialect import Dialect
from stratagem.runtime.lm.server.prefix_cache import PrefixHints
from stratagem.runtime.lm.server.rate_headers import seconds_until_more
from stratagem.runtime.lm.servers import Server

_PATH = "/chat/completions"
_ABOUT_THE_MACHINE = "X-Stainless-"  # The SDK's headers that tell the system and its versions.


@dataclass(eq=False, repr=False)
class Endpoint:
    """One server. Its coroutines run on the I/O loop only."""

    url: str
    key: str
    timeout: float | None
    concurrency: int
    headers: dict[str, str] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)
    server: Server = field(default_factory=Server)

    def __post_init__(self) -> None:
        self._hints = PrefixHints(urlsplit(self.url).hostname or "")
        self._dialect = Dialect()
        self._loop: asyncio.AbstractEventLoop | None = None

    def body(self, request: Request) -> dict[str, Any]:
        return wire.request_body(request)

    async def exchange(self, request: Request, emit: Callable[[Any], object] | None = None) -> Any:
        """Return the response, or pass its stream events to `emit`."""
        if self._loop is not asyncio.get_running_loop():  # At first, and after a fork.
            self._open()
        async with self._slots:
            body = self.body(request)
            if emit:
                body |= {"stream": True, "stream_options": {"include_usage": True}}
            body = self._dialect.fit(self._hints.add_to(body | self.extra_body))
            try:
                async with asyncio.timeout(self.timeout):
                    return await (self._stream(body, emit) if emit else self._complete(body))
            except ModelError:
                raise
            except Exception as error:
                secrets = [self.key, *self.headers.values()]
                failure = failures.translate(error, self.url, request, secrets)
        # Raised out here so that the SDK's error, which holds the key, isn't chained to it.
        raise self._dialect.learn(request, body, failure)

    async def _complete(self, body: dict[str, Any]) -> Response:
        return wire.response(_parsed(await self._send(body, stream=False)), body["model"])

    async def _stream(self, body: dict[str, Any], emit: Callable[[Any], object]) -> None:
        reply = await self._send(body, stream=True)
        async with openai.AsyncStream(cast_to=object, response=reply, client=self._sdk) as chunks:
            if "event-stream" in reply.headers.get("content-type", ""):
                async for event in wire.stream_events(chunks, body["model"]):
                    emit(event)
            else:  # The server can't stream, and sent the reply whole.
                await reply.aread()
                whole = wire.response(_parsed(reply), body["model"], streamed=True)
                for event in response_to_events(whole):
                    emit(event)

    async def _send(self, body: dict[str, Any], *, stream: bool) -> httpx2.Response:
        """Straight to the SDK's pool: its own `post` would nearly double a request's CPU."""
        request = httpx2.Request("POST", self._address, headers=self._headers, json=body)
        reply = await self._pool.send(request, stream=stream)
        if reply.is_success:
            if seconds := seconds_until_more(reply.headers):
                self.server.pace.note_nothing_left(seconds)
            return reply
        async with aclosing(reply):
            await reply.aread()
        said = failures.error_in(_parsed(reply))
        if isinstance(said, dict) and says(str(said.get("code")), Meaning.BAD_REPLY):
            # Groq refuses a reply that doesn't fit the schema. We can ask for a repair.
            message = {"role": "assistant", "content": said.get("failed_generation") or ""}
            choice = {"message": message, "finish_reason": "stop"}
            return httpx2.Response(200, json={"choices": [choice]}, request=request)
        raise openai.APIStatusError(reply.reason_phrase, response=reply, body=said)

    def _open(self) -> None:
        self._slots = asyncio.Semaphore(self.concurrency)
        self._pool = _http_client(asyncio.get_running_loop(), is_loopback(self.url))
        self._sdk = sdk = openai.AsyncOpenAI(
            base_url=self.url, api_key=self.key or "none", http_client=self._pool
        )
        parts = urlsplit(self.url)
        self._address = httpx2.URL(parts._replace(path=parts.path.rstrip("/") + _PATH).geturl())
        self._headers = self._pool.headers.copy()
        for name, value in sdk.default_headers.items():
            if isinstance(value, str) and not name.startswith(_ABOUT_THE_MACHINE):
                self._headers[name] = value
        self._headers.pop("Authorization", None)  # The SDK may have one from the environment.
        self._headers.update(sdk.auth_headers if self.key else {})
        if not sdk.base_url.host.endswith(".openai.com"):
            # The SDK fills these in from the environment, and they are no other server's business.
            for name in ("OpenAI-Organization", "OpenAI-Project"):
                self._headers.pop(name, None)
        self._headers.update(self.headers)
        self._loop = asyncio.get_running_loop()


def _parsed(reply: httpx2.Response) -> Any:
    try:
        return reply.json()
    except ValueError:
        return reply.text.strip()


@functools.cache
def _http_client(loop: asyncio.AbstractEventLoop, loopback: bool) -> httpx2.AsyncClient:
    """One pool for all endpoints. Requests to this machine never go through a proxy."""
    try:
        return openai.DefaultAsyncHttpxClient(trust_env=not loopback, timeout=None)
    except OSError as error:
        name = "SSL_CERT_FILE" if os.environ.get("SSL_CERT_FILE") else "SSL_CERT_DIR"
        message = f"Can't read the certificates that {name} names ({error}). Correct or unset it."
        raise model_error(dspy.LMConfigurationError, message) from None


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Capable:
    supports_response_schema = True
    supports_function_calling = True
    supported_params = frozenset(
        {"temperature", "max_tokens", "top_p", "stop", "seed", "stream", "response_format"}
        | {"tools", "tool_choice", "parallel_tool_calls"}
    )

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint


class Engine(_Capable):
    def complete(self, request: Request) -> Response:
        exchange = on_io_loop(self.endpoint.exchange(request))
        try:
            response: Response = exchange.result()
            return response
        finally:
            exchange.cancel()

    def stream(self, request: Request) -> Iterator[Any]:
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        exchange = on_io_loop(self.endpoint.exchange(request, events.put))
        exchange.add_done_callback(lambda _: events.put(None))
        try:
            yield from iter(events.get, None)
            exchange.result()
        finally:
            exchange.cancel()


class AsyncEngine(_Capable):
    async def complete(self, request: Request) -> Response:
        response: Response = await asyncio.wrap_future(on_io_loop(self.endpoint.exchange(request)))
        return response

    async def stream(self, request: Request) -> AsyncIterator[Any]:
        loop = asyncio.get_running_loop()
        events: deque[Any] = deque()
        arrived = asyncio.Event()
        is_woken = False

        def emit(event: Any) -> None:
            nonlocal is_woken
            events.append(event)
            if not is_woken:  # Waking the other thread costs more than reading an event.
                is_woken = True
                loop.call_soon_threadsafe(arrived.set)

        exchange = asyncio.wrap_future(on_io_loop(self.endpoint.exchange(request, emit)))
        exchange.add_done_callback(lambda _: arrived.set())
        try:
            while events or not exchange.done():
                await arrived.wait()
                arrived.clear()
                is_woken = False
                while events:
                    yield events.popleft()
            await exchange
        finally:
            exchange.cancel()
