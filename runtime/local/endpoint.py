"""llama.cpp's server as an endpoint: on loopback, on a free port, behind a random key."""

import asyncio
import json
import os
import secrets
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import xllamacpp
from dspy.lm15 import Request, Response

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.loops import on_io_loop
from stratagem.runtime.lm.chat import wire
from stratagem.runtime.lm.chat.engine import Endpoint
from stratagem.runtime.local.logprobs import complete_with_logprobs
from stratagem.runtime.local.markers import escape, markers_of

MAX_THREADS = 8
MIN_CACHE_MIB, MAX_CACHE_MIB = 512, 4096
_LOOKAHEAD = 3  # Tokens to match, and tokens to draft.


class Embedded(Endpoint):
    """The server stops when the last model on it is collected."""

    def __init__(self, path: Path, context: int, threads: int | None) -> None:
        key = secrets.token_urlsafe(32)
        params = xllamacpp.CommonParams()
        params.model.path = str(path)
        params.model_alias = {path.stem}
        params.hostnames = ["127.0.0.1"]
        params.port = 0
        params.api_keys = [key]
        params.ui = False
        params.endpoint_slots = False
        params.verbosity = -1
        params.n_ctx = context
        # One slot: a second would read the shared prefix again, and a CPU gains little from it.
        params.n_parallel = 1
        params.cache_ram_mib = _prefix_cache_mib(path)
        # Replies repeat their prompt's keys and phrases, and a CPU checks a few tokens in little
        # more than the time it takes to write one.
        speculative = params.speculative
        speculative.types = [xllamacpp.common_speculative_type.COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE]
        speculative.ngram_simple.size_n = speculative.ngram_simple.size_m = _LOOKAHEAD
        params.default_template_kwargs = {"enable_thinking": "false"}
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads or _cores()
        try:
            running = [xllamacpp.Server(params)]
        except RuntimeError as error:
            raise InputError(
                f"llama.cpp can't load {path} ({error}). Check that the file is whole and that "
                "there is memory for it, or delete it to have it fetched again."
            ) from None
        # A server that is stopped before its loop has begun never ends. A reply proves that it has.
        running[0].handle_completions({"prompt": [0], "n_predict": 1})
        self._markers = markers_of(path)
        self._requests: set[Any] = set()
        # Also at exit: a server that is still at work when the process ends would crash it.
        weakref.finalize(self, _stop, running, self._requests)
        # The server drops a connection after a stream, at times just as it is being used again.
        headers = {"Connection": "close"}
        url = f"{running[0].listening_address}/v1"
        super().__init__(url, key, timeout=None, concurrency=1, headers=headers)

    async def exchange(self, request: Request, emit: Callable[[Any], object] | None = None) -> Any:
        self._requests.add(task := asyncio.current_task())
        try:
            return await super().exchange(request, emit)
        finally:
            self._requests.discard(task)

    def body(self, request: Request, *, stream: bool = False) -> dict[str, Any]:
        body = super().body(request, stream=stream)
        for message in body["messages"]:
            content = message.get("content")
            if isinstance(content, str):
                message["content"] = escape(content, self._markers)
            for part in content if isinstance(content, list) else []:
                if "text" in part:
                    part["text"] = escape(part["text"], self._markers)
        return body

    async def _send(self, body: wire.Json, emit: Callable[[Any], object] | None) -> Response | None:
        if emit or not body.get("logprobs"):
            return await super()._send(body, emit)
        return wire.response(await complete_with_logprobs(self._post, body), body["model"])

    async def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        async with self._reply_to(self.url.removesuffix("/v1") + path, body) as reply:
            return dict(json.loads(await reply.read()))


def _stop(running: list[Any], requests: set[Any]) -> None:
    """Disconnect first: the server waits for its open connections, and holds the GIL meanwhile."""

    async def disconnect() -> None:
        for task in requests:
            task.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        await asyncio.sleep(0.05)  # A socket closes a few turns of the loop later.

    if requests:
        wait([on_io_loop(disconnect())], timeout=5)
    running.clear()


def _prefix_cache_mib(path: Path) -> int:
    """Return twice the weights' size, since a search alternates among many prompts."""
    return min(max(2 * path.stat().st_size >> 20, MIN_CACHE_MIB), MAX_CACHE_MIB)


def _cores() -> int:
    """Generation is bound by memory, so many threads only get in each other's way."""
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    return min(os.cpu_count() or 1, MAX_THREADS)
