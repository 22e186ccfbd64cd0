"""Streaming a reply in the format of DSPy's XML or chat adapter."""

import json
import re
from typing import Any

from stratagem.runtime.core.context import StreamListener

_XML_TAG = re.compile(r"<(\w+)>\s*(?=\S)")
_CHAT_MARKER = re.compile(r"\[\[ ## (\w+) ## \]\]\s*(?=\S)")
_MAX_TAG_LENGTH = 200


class TaggedFields:
    """Passes a reply's text fields on to a listener as the JSON object that it expects."""

    def __init__(self, listener: StreamListener, names: list[str], *, is_xml: bool) -> None:
        self._listener, self._names, self._is_xml = listener, names, is_xml
        self.restart()

    def restart(self) -> None:
        self._listener.restart()
        self._pending, self._closing, self._separator = "", "", "{"

    async def send(self, chunk: Any) -> None:
        self._pending += chunk["choices"][0]["delta"]["content"] or ""
        if text := "".join(iter(self._advance, None)):
            await self._listener.send({"choices": [{"delta": {"content": text}}]})

    def _advance(self) -> str | None:
        """Consume a tag or some of a field, and return its JSON. None if more text is needed."""
        if not self._closing:
            if not (tag := (_XML_TAG if self._is_xml else _CHAT_MARKER).search(self._pending)):
                self._pending = self._pending[-_MAX_TAG_LENGTH:]
                return None
            self._pending = self._pending[tag.end() :]
            if tag[1] not in self._names:
                return ""
            self._closing = f"</{tag[1]}>" if self._is_xml else "[[ ## "
            opening, self._separator = f'{self._separator}"{tag[1]}":"', ","
            return opening
        end = self._pending.find(self._closing)
        # The last characters may be the start of the closing tag, or the whitespace before it.
        text = self._pending[: end if end >= 0 else 1 - len(self._closing)].rstrip()
        self._pending = self._pending[len(text) :]
        if end < 0:
            return json.dumps(text)[1:-1] or None
        self._closing = ""
        return json.dumps(text)[1:]
