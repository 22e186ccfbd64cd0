"""Asking a hosted server to keep a prompt's start, which it then bills for less."""

import hashlib
import json
from typing import Any

import cachetools

_REMEMBERED, _SECONDS_KEPT = 10_000, 300


class PrefixHints:
    """Other servers than these two may refuse a field that they don't know, and get none."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._seen: Any = cachetools.TTLCache(_REMEMBERED, _SECONDS_KEPT)

    def add_to(self, body: dict[str, Any]) -> dict[str, Any]:
        if self._host == "api.openai.com":  # Requests with one key go to one machine's cache.
            return {"prompt_cache_key": _digests(body["messages"][:1])[0]} | body
        if self._host == "openrouter.ai" and body["model"].startswith("anthropic/"):
            return body | {"messages": self._marked(body["messages"])}
        return body

    def _marked(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Claude bills more for what it keeps, so only a start that has come before is marked."""
        starts = _digests(messages[:-1])
        known = [
            at
            for at, start in enumerate(starts)
            if start in self._seen and isinstance(messages[at].get("content"), str)
        ]
        self._seen.update(dict.fromkeys(starts))
        if not known:
            return messages
        last, mark = known[-1], {"cache_control": {"type": "ephemeral"}}
        content = [{"type": "text", "text": messages[last]["content"]} | mark]
        return [*messages[:last], messages[last] | {"content": content}, *messages[last + 1 :]]


def _digests(messages: list[dict[str, Any]]) -> list[str]:
    """Of the first message, of the first two, and so on."""
    running, found = hashlib.sha256(), []
    for message in messages:
        running.update(json.dumps(message).encode())
        found.append(running.hexdigest()[:32])
    return found
