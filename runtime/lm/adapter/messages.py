"""Single messages of a prompt: inputs as the user's, and outputs as the model's."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import dspy
from dspy.lm15 import Message, TextPart

from stratagem.runtime.core.media import is_media, media_name, with_media_named
from stratagem.runtime.core.text import as_text, bulleted, jsonable
from stratagem.runtime.core.values import as_read
from stratagem.runtime.lm.adapter.fitting import fitted
from stratagem.runtime.lm.adapter.reply import form_of
from stratagem.signatures.turns import Turn

Values = Mapping[str, Any]


def user_message(pieces: Iterable[Any]) -> Message:
    """Return a message of texts, DSPy's media types and content parts."""
    flat = [part for piece in pieces for part in (piece.format() if is_media(piece) else [piece])]
    parts: list[Any] = []
    for is_text, run in itertools.groupby(filter(None, flat), lambda p: isinstance(p, str)):
        alike = list(run)
        parts += [TextPart("".join(alike))] if is_text else alike
    return Message.user(tuple(parts) or "(empty)")


def input_pieces(names: list[str], values: Values) -> list[Any]:
    """Return the inputs of these names. A single input is shown without its name."""
    pieces: list[Any] = []
    for name in names:
        if (value := values.get(name)) is None:
            continue
        if len(names) == 1:
            pieces += _pieces(value)
            continue
        # Further lines are indented, so that no value can pass for another field.
        if pieces:
            pieces.append("\n")
        pieces.append(f"{name}:\n  " if _is_texts(value) else f"{name}: ")
        pieces += [
            "\n  ".join(piece.splitlines()) if isinstance(piece, str) else piece
            for piece in _pieces(value)
        ]
    return pieces


def demo_messages(signature: type[dspy.Signature], demo: Values) -> list[Message]:
    """Return a demo's reply, without anything that the schema forbids."""
    outputs = {name: as_read(demo[name]) for name in signature.output_fields if name in demo}
    return reply_messages(signature, fitted(outputs, form_of(signature).schema))


def reply_messages(signature: type[dspy.Signature], values: Values) -> list[Message]:
    outputs = {name: as_read(values[name]) for name in signature.output_fields if name in values}
    return _written(signature, outputs)


def _written(signature: type[dspy.Signature], data: Values) -> list[Message]:
    """Return a reply whose values are JSON data already."""
    reply = {
        name: _as_declared(data[name], field.annotation)
        for name, field in signature.output_fields.items()
        if name in data
    }
    form = form_of(signature)
    if form.native:
        return form.native.answer_messages(reply.get(form.answer_field) or {})
    own_form = form.fenced or form.text
    text = own_form.write(reply) if own_form else json.dumps(reply, ensure_ascii=False)
    return [Message.assistant(text or "(empty)")]


def turn_messages(signature: type[dspy.Signature], turn: Turn) -> list[Message]:
    """Return a reply in a loop, and the observation that followed it."""
    form, reply = form_of(signature), jsonable(turn.reply)
    if form.native and isinstance(reply.get(form.answer_field), list):
        media = [user_message(turn.media)] if turn.media else []  # Few servers take it in a result.
        return [*form.native.messages(reply, turn.response, turn.message), *media]
    return [*_written(signature, reply), user_message([turn.response, *turn.media])]


def _is_texts(value: Any) -> bool:
    """True for a list of texts. It is judged as JSON, so that saving a demo changes nothing."""
    if not isinstance(value, list | tuple | set | frozenset) or not value:
        return False
    return all(not is_media(item) and isinstance(jsonable(item), str) for item in value)


def _pieces(value: Any) -> list[Any]:
    """Return the value as texts and media. Text is never searched for markers."""
    if _is_texts(value):
        return [bulleted(jsonable(value))]
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, dspy.Type) for item in items):
        return [item if is_media(item) else str(item.format()) for item in items]
    inside: list[Any] = []
    pieces = [as_text(with_media_named(value, inside))]
    for number, item in enumerate(inside, 1):
        pieces += [f" {media_name(item, number)}: ", item]
    return pieces


def _as_declared(value: Any, annotation: Any) -> Any:
    """Parse a number that a labelled set holds as text, so that the demo fits the schema."""
    if annotation in (int, float, bool) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            if isinstance(parsed := json.loads(value.lower()), int | float):
                return parsed
    if annotation is float and isinstance(value, float) and value.is_integer() and value < 1e15:
        return int(value)
    return value
