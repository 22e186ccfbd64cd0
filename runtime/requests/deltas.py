"""A program's outputs as pieces of text, while its roles write them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stratagem.runtime.adapter.partial import texts_so_far
from stratagem.runtime.adapter.reply import ReplyForm, form_of
from stratagem.runtime.common.text import text_of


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
        self._sent: dict[str, str] = {}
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
                self._update(name, "" if value is None else text_of(value), is_new_draft=False)

    def write(self, reader: "_Reader", texts: Mapping[str, str], begun: set[str]) -> None:
        """`begun` has the fields that this reply has sent any of."""
        for name, text in texts.items():
            if name in self._fields and self._writer in (None, reader) and (text or name in begun):
                self._writer = reader
                self._update(name, text, is_new_draft=name not in begun)
                begun.add(name)

    def _update(self, name: str, text: str, *, is_new_draft: bool) -> None:
        sent, self._sent[name] = self._sent.get(name, ""), text
        if sent and (is_new_draft or not text.startswith(sent)):
            self._send(Delta(name, text, restart=True))
        elif text != sent:
            self._send(Delta(name, text[len(sent) :]))


class _Reader:
    """Takes the chunks of one role's reply, and of its repairs and retries."""

    def __init__(self, deltas: Deltas, form: ReplyForm) -> None:
        self._deltas, self._form = deltas, form
        self.restart()

    def restart(self) -> None:
        self._text, self._begun = "", set[str]()
        self._tool: str | None = None  # That of the native call which is being written.

    async def send(self, chunk: Any) -> None:
        delta, native = chunk["choices"][0]["delta"], self._form.native
        piece = "" if self._tool else delta["content"]
        for call in delta.get("tool_calls", ()):
            if name := call["function"].get("name"):  # What it has said so far was a thought.
                self._tool, self._text = name, ""
                self._deltas.write(self, dict.fromkeys(self._begun, ""), self._begun)
            piece = (
                call["function"]["arguments"] if native and self._tool == native.answer_tool else ""
            )
        if piece:
            self._text += piece
            self._deltas.write(self, texts_so_far(self._form, self._text), self._begun)
