"""Asking a hosted server to cache the prefix that prompts share, which it then bills for less."""

import hashlib
import threading
from dataclasses import replace
from typing import Any

import cachetools
from dspy.lm15 import CacheConfig, Request

from stratagem.runtime.bridge.providers import has_breakpoints

_MAX_PREFIXES, _SECONDS_KEPT = 10_000, 300
_CLAUDE_MARK = {"cache_control": {"type": "ephemeral"}}
_OPENAI_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}


class PrefixCache:
    """Writing to a server's cache costs extra, so only a prefix that has recurred is marked."""

    def __init__(self) -> None:
        self._seen: Any = cachetools.TTLCache(_MAX_PREFIXES, _SECONDS_KEPT)
        self._lock = threading.Lock()

    def shared_length(self, messages: list[Any]) -> int:
        """Return how many of the first messages a recent request began with, and note these."""
        prefixes = _digests(messages[:-1])
        with self._lock:
            length = sum(prefix in self._seen for prefix in prefixes)
            self._seen.update(dict.fromkeys(prefixes))
        return length

    def mark_request(self, request: Request) -> Request:
        """Return the request with a cache breakpoint, which lm15 writes in the provider's form."""
        length = self.shared_length([(request.system, request.tools), *request.messages])
        if not length or request.config.cache:
            return request
        end: Any = {"prefix_until_index": length - 2} if length > 1 else {"prefix": "stable"}
        return replace(request, config=replace(request.config, cache=CacheConfig(**end)))

    def breakpoints(self, body: dict[str, Any], host: str) -> dict[int, dict[str, Any]]:
        """Return the marks for a chat completions body, by the position of their message."""
        messages, model = body["messages"], body["model"]
        is_claude = host == "openrouter.ai" and model.startswith("anthropic/")
        if not (is_claude or has_breakpoints(model)):
            return {}
        # OpenAI writes the whole prompt to its cache anyway, so a first mark costs nothing.
        length = self.shared_length(messages) or (0 if is_claude else len(messages) - 1)
        texts = [at for at in range(length) if isinstance(messages[at].get("content"), str)]
        if is_claude:
            return dict.fromkeys(texts[-1:], _CLAUDE_MARK)
        # lm15 never marks a reply for OpenAI, so the last input is marked too.
        inputs = [at for at in texts if messages[at]["role"] not in ("assistant", "tool")]
        return dict.fromkeys(inputs[-1:] + texts[-1:], _OPENAI_MARK)


def with_marks(body: dict[str, Any], marks: dict[int, dict[str, Any]]) -> dict[str, Any]:
    messages = list(body["messages"])
    for at, mark in marks.items():
        text = {"type": "text", "text": messages[at]["content"]}
        messages[at] = messages[at] | {"content": [text | mark]}
    return body | {"messages": messages}


def cache_key(body: dict[str, Any]) -> str:
    """Return a key for the system message. OpenAI sends requests with one key to one cache."""
    return _digests(body["messages"][:1])[0]


def _digests(messages: list[Any]) -> list[str]:
    """Return the digests of the first message, of the first two, and so on."""
    running, found = hashlib.sha256(), []
    for message in messages:
        running.update(ascii(message).encode())
        found.append(running.hexdigest()[:32])
    return found
