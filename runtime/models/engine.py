"""DSPy engines on the `openai` SDK.

All requests run on one background event loop, so synchronous and asynchronous callers share one
connection pool, one limit on requests in flight, and one implementation.
"""

import asyncio
import functools
import ipaddress
import json
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import openai
from dspy.lm15 import Request, Response, response_to_events

from stratagem.runtime.errors import ModelError
from stratagem.runtime.loops import on_io_loop
from stratagem.runtime.models import failures, wire
from stratagem.runtime.models.dialect import Dialect

_PATH = "/chat/completions"


@dataclass(eq=False, repr=False)
class Endpoint:
    """One server. Its coroutines run on the I/O loop only."""

    url: str
    key: str
    timeout: float | None
    concurrency: int
    headers: dict[str, str] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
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
            body = self._dialect.fit(body | self.extra_body)
            try:
                async with asyncio.timeout(self.timeout):
                    return await (self._stream(body, emit) if emit else self._complete(body))
            except ModelError:
                raise
            except Exception as error:
                secrets = [self.key, *self.headers.values()]
                failure = failures.translate(error, self.url, request.model, secrets)
        # Raised out here so that the SDK's error, which holds the key, isn't chained to it.
        raise self._dialect.learn(body, failure)

    async def _complete(self, body: dict[str, Any]) -> Response:
        # `post` skips the SDK's walk over typed parameters, which costs more than the rest.
        reply = await self._client.post(_PATH, body=body, cast_to=object, options=self._options)
        return wire.response(reply, body["model"])

    async def _stream(self, body: dict[str, Any], emit: Callable[[Any], object]) -> None:
        chunks = await self._client.post(
            _PATH,
            body=body,
            cast_to=object,
            options=self._options,
            stream=True,
            stream_cls=openai.AsyncStream[object],
        )
        async with chunks:
            if "event-stream" in chunks.response.headers.get("content-type", ""):
                async for event in wire.stream_events(chunks, body["model"]):
                    emit(event)
            else:  # The server can't stream, and sent the reply whole.
                whole = json.loads(await chunks.response.aread())
                for event in response_to_events(wire.response(whole, body["model"], streamed=True)):
                    emit(event)

    def _open(self) -> None:
        self._slots = asyncio.Semaphore(self.concurrency)
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=self.key or "none",
            default_headers=self.headers,
            timeout=None,
            max_retries=0,
            http_client=_http_client(asyncio.get_running_loop(), _is_loopback(self.url)),
        )
        keyless = not self.key and "authorization" not in map(str.lower, self.headers)
        left_out = ["Authorization"] * keyless
        if not (urlsplit(self.url).hostname or "").endswith(".openai.com"):
            # The SDK fills these in from the environment, and they are no other server's business.
            left_out += {"OpenAI-Organization", "OpenAI-Project"} - self.headers.keys()
        self._options: openai.RequestOptions = {"headers": dict.fromkeys(left_out, openai.omit)}
        self._loop = asyncio.get_running_loop()


@functools.cache
def _http_client(loop: asyncio.AbstractEventLoop, loopback: bool) -> Any:
    """One pool for all endpoints. Requests to this machine never go through a proxy."""
    return openai.DefaultAsyncHttpxClient(trust_env=not loopback)


def _is_loopback(url: str) -> bool:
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
        events: asyncio.Queue[Any] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def emit(event: Any) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        exchange = asyncio.wrap_future(on_io_loop(self.endpoint.exchange(request, emit)))
        exchange.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while (event := await events.get()) is not None:
                yield event
            await exchange
        finally:
            exchange.cancel()
