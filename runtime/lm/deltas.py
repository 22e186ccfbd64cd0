"""Listeners to a streamed reply: for the text of its fields, and for the items of a list."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stratagem.runtime.core.context import StreamListener
from stratagem.runtime.core.limits import MAX_VALUE_DEPTH, is_deeper
from stratagem.runtime.core.text import text_of
from stratagem.runtime.lm.adapter.partial import JsonScanner, PartialReply
from stratagem.runtime.lm.adapter.reply import ReplyForm, form_of
from stratagem.runtime.lm.adapter.thinking import ThinkingFilter


@dataclass(frozen=True)
class Delta:
    """A piece of an output field.

    Attributes:
        restart: Whether to drop the field's text so far, before adding this piece.
    """

    field: str
    text: str
    restart: bool = False


class Deltas:
    """Sends the pieces of these fields. Of replies written at once, the first to start is sent."""

    def __init__(self, fields: Collection[str], send: Callable[[Delta], None]) -> None:
        self._fields, self._send = set(fields), send
        self._sent: dict[str, list[str]] = {}
        self._writer: _Reader | None = None

    @contextmanager
    def listening(self, signature: Any) -> Iterator["_Reader | None"]:
        form = form_of(signature)
        may_answer = self._fields & {*signature.output_fields, *form.answer_names}
        reader = _Reader(self, form) if may_answer else None
        try:
            yield reader
        finally:
            if self._writer is reader:
                self._writer = None

    def finish(self, outputs: Mapping[str, Any]) -> None:
        """Send what is needed for each field's pieces to add up to its final value."""
        for name, value in outputs.items():
            if name in self._fields:
                self._replace(name, "" if value is None else text_of(value))

    def accepts(self, reader: "_Reader") -> bool:
        """True unless another reply is being sent."""
        return self._writer in (None, reader)

    def write(self, reader: "_Reader", added: Mapping[str, str], begun: set[str]) -> None:
        """Send the text added to each field. `begun` has the fields that this draft has sent."""
        for name, text in added.items():
            if text and name in self._fields:
                self._writer = reader
                restart = name not in begun and any(self._sent.pop(name, ()))
                self._sent.setdefault(name, []).append(text)
                self._send(Delta(name, text, restart))
                begun.add(name)

    def retract(self, reader: "_Reader", begun: set[str]) -> None:
        """Take back what a draft has sent, since it turned out to be thinking."""
        if self._writer is reader:
            for name in sorted(begun):
                self._replace(name, "")

    def _replace(self, name: str, text: str) -> None:
        sent, self._sent[name] = "".join(self._sent.get(name, ())), [text]
        if not text.startswith(sent):
            self._send(Delta(name, text, restart=True))
        elif text != sent:
            self._send(Delta(name, text[len(sent) :]))


class _Reader:
    """Takes the chunks of one role's reply, and of its repairs and retries."""

    def __init__(self, deltas: Deltas, form: ReplyForm) -> None:
        self._deltas, self._form = deltas, form
        self.restart()

    def restart(self) -> None:
        self._thinking, self._reply = ThinkingFilter(), PartialReply(self._form)
        self._begun = set[str]()
        self._unsent: dict[str, list[str]] = {}
        self._tool: str | None = None  # That of the native call which is being written.

    async def send(self, chunk: Any) -> None:
        delta, native = chunk["choices"][0]["delta"], self._form.native
        piece = "" if self._tool else delta["content"]
        for call in delta.get("tool_calls", ()):
            if name := call["function"].get("name"):  # What it has said so far was a thought.
                self._tool, self._thinking = name, ThinkingFilter()
                self._discard()
            piece = (
                call["function"]["arguments"] if native and self._tool == native.answer_tool else ""
            )
        text, was_thinking = self._thinking.feed(piece or "")
        if was_thinking:
            self._discard()
        # While another reply is being sent, this one's text waits for its turn.
        for name, added in self._reply.feed(text).items():
            self._unsent.setdefault(name, []).append(added)
        if self._deltas.accepts(self):
            unsent, self._unsent = self._unsent, {}
            self._deltas.write(self, {k: "".join(v) for k, v in unsent.items()}, self._begun)

    def _discard(self) -> None:
        self._deltas.retract(self, self._begun)
        self._reply, self._begun, self._unsent = PartialReply(self._form), set(), {}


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
