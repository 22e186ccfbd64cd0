"""Listeners to a reply's chunks: one that keeps them, and one that reads the items of a list."""

import json
import re
from collections.abc import Callable
from typing import Any

from stratagem.runtime.adapter.thinking import without_thinking
from stratagem.runtime.common.limits import DEEPEST_VALUE, is_deeper
from stratagem.runtime.context.context import StreamListener

_BEFORE_AN_ITEM = re.compile(r"[\s,]*(?=\{)")
_DECODER = json.JSONDecoder()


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
        self._opening = re.compile(rf'(?<!\\)"{re.escape(field)}"\s*:\s*\[')
        self._on_item = on_item
        self.restart()

    def restart(self) -> None:
        self._text, self._index = "", 0
        self._position: int | None = None

    async def send(self, chunk: Any) -> None:
        piece = chunk["choices"][0]["delta"]["content"] or ""
        self._text += piece
        if "}" not in piece:
            return
        if self._position is None:
            start = len(self._text) - len(without_thinking(self._text))
            if (opening := self._opening.search(self._text, start)) is None:
                return
            self._position = opening.end()
        while start_of_item := _BEFORE_AN_ITEM.match(self._text, self._position):
            try:
                item, self._position = _DECODER.raw_decode(self._text, start_of_item.end())
            except (ValueError, RecursionError):
                return
            if is_deeper(item, DEEPEST_VALUE):
                return
            self._on_item(self._index, item)
            self._index += 1
