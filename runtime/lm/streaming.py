"""Listeners to a reply's chunks: one that keeps them, and one that reads the items of a list."""

import json
from collections.abc import Callable
from typing import Any

from stratagem.runtime.core.context import StreamListener
from stratagem.runtime.core.limits import MAX_VALUE_DEPTH, is_deeper
from stratagem.runtime.lm.adapter.partial import JsonScanner
from stratagem.runtime.lm.adapter.thinking import ThinkingFilter


class CountedChunks:
    """Passes one request's chunks on to a listener, and keeps their texts."""

    def __init__(self, listener: StreamListener) -> None:
        self.texts: list[str] = []
        self._listener = listener
        listener.restart()

    async def send(self, chunk: Any) -> None:
        delta = chunk["choices"][0]["delta"]
        self.texts.append(delta["content"] or delta.get("reasoning_content") or "")
        await self._listener.send(chunk)


class ItemReader:
    """Takes DSPy's stream chunks, and passes on each whole object of one list with its index."""

    def __init__(self, field: str, on_item: Callable[[int, Any], None]) -> None:
        self._list_path, self._on_item = [field, None], on_item
        self.restart()

    def restart(self) -> None:
        self._thinking = ThinkingFilter()
        self._start_reply()

    async def send(self, chunk: Any) -> None:
        text, was_thinking = self._thinking.feed(chunk["choices"][0]["delta"]["content"] or "")
        if was_thinking:
            self._start_reply()
        for char in text:
            if not self._ended:
                self._read(char)

    def _start_reply(self) -> None:
        self._scanner, self._item = JsonScanner(), list[str]()
        self._index, self._ended = 0, False

    def _read(self, char: str) -> None:
        self._scanner.read(char)
        path = self._scanner.path
        if len(path) > 2 and path[:2] == self._list_path:
            self._item.append(char)
        elif self._item:
            source, self._item = "".join(self._item) + char, []
            try:
                item = json.loads(source)
            except (ValueError, RecursionError):
                item = None
            self._ended = not isinstance(item, dict) or is_deeper(item, MAX_VALUE_DEPTH)
            if not self._ended:
                self._on_item(self._index, item)
                self._index += 1
        elif self._index and len(path) < 2:
            self._ended = True
