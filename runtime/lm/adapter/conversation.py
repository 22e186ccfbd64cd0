"""A conversation's earlier turns, as the messages that stand before a role's present input."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import dspy
from dspy.lm15 import Message

from stratagem.runtime.core.history import (
    SYSTEM_ROLES,
    TOOL_RESULTS,
    Entry,
    call_of,
    content_of,
    entries_of,
    findings_of,
    history_inputs,
    role_of,
)
from stratagem.runtime.core.media import from_data, with_media_named
from stratagem.runtime.core.text import bulleted, fields_text, observed, text_of
from stratagem.runtime.lm.adapter.messages import (
    input_pieces,
    reply_messages,
    turn_messages,
    user_message,
)
from stratagem.runtime.lm.adapter.reply import form_of
from stratagem.signatures.turns import Turn

_FOUND_EARLIER = "For that reply, tools had found:"


class Transcript:
    """Messages in the making. What the user's side says in a row becomes one message."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._unsent: list[Any] = []

    def tell(self, pieces: Iterable[Any]) -> None:
        if listed := list(pieces):
            self._unsent += ["\n\n", *listed] if self._unsent else listed

    def reply(self, *messages: Message) -> None:
        if self._unsent:
            self.end()
        self.messages += messages

    def end(self) -> None:
        self.messages.append(user_message(self._unsent))
        self._unsent = []


def add_earlier_turns(
    transcript: Transcript, signature: Any, input_names: list[str], entries: list[Entry]
) -> None:
    for entry in entries:
        role = role_of(entry, signature.fields)
        if role is None:
            _add_fields(transcript, signature, input_names, from_data(dict(entry)))
        elif role == "assistant":
            transcript.reply(*_said(signature, _text(entry)))
        elif role == "tool":
            transcript.tell([observed([_text(entry)])])
        elif role == "user":
            transcript.tell(content_of(entry))


def system_texts(signature: Any, entries: list[Entry]) -> list[str]:
    return [_text(entry) for entry in entries if role_of(entry, signature.fields) in SYSTEM_ROLES]


def for_other_adapters(signature: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DSPy's adapters show only a role's own fields of a history. Any other becomes texts."""
    for name in history_inputs(signature):
        entries = entries_of(inputs.get(name))
        if any(
            TOOL_RESULTS in each or not each.keys() & signature.output_fields for each in entries
        ):
            lines = [line for entry in entries for line in _lines(entry, signature)]
            signature, inputs = _as_texts(signature, name), {**inputs, name: lines}
    return signature, inputs


def _add_fields(transcript: Transcript, signature: Any, names: list[str], entry: Entry) -> None:
    form = form_of(signature)
    transcript.tell(input_pieces(names, entry))
    said = {k: v for k, v in entry.items() if k not in (*signature.input_fields, TOOL_RESULTS)}
    answer = {name: said[name] for name in form.answer_names if name in said}
    if answer and form.thought_field:  # The role sees the turn as it would have gone through it.
        for turn in _turns(entry, form.thought_field, form.answer_field):
            transcript.reply(*turn_messages(signature, turn))
    if answer or said.keys() & signature.output_fields.keys():
        transcript.reply(
            *reply_messages(signature, {form.answer_field: answer} if answer else said)
        )
    elif said:
        transcript.reply(Message.assistant(fields_text(said) or "(empty)"))
    # After the reply, so that this turn's request is still the start of the next one's.
    if not (answer and form.thought_field) and (findings := findings_of(entry)):
        transcript.tell([f"{_FOUND_EARLIER}\n{bulleted(findings)}"])


def _turns(entry: Entry, thought_field: str, action_field: str) -> Iterator[Turn]:
    """Calls that were made together have a purpose on the first only."""
    groups: list[list[Mapping[str, Any]]] = []
    for made in entry.get(TOOL_RESULTS, ()):
        if made.get("purpose") or not groups:
            groups.append([])
        groups[-1].append(made)
    for group in groups:
        calls = [call_of(made).model_dump() for made in group]
        reply = {thought_field: group[0].get("purpose", ""), action_field: calls}
        yield Turn(reply=reply, response=observed([str(made["result"]) for made in group]))


def _said(signature: Any, text: str) -> list[Message]:
    """In the form of the role's own replies, where there is one text that it would be."""
    form = form_of(signature)
    if form.text_output is None:
        return [Message.assistant(text or "(empty)")]
    reply = {form.text_output: text}
    return reply_messages(signature, {form.answer_field: reply} if form.answer_field else reply)


def _text(message: Entry) -> str:
    return "\n".join(map(text_of, with_media_named(content_of(message), [])))


def _lines(entry: Entry, signature: Any) -> list[str]:
    if role := role_of(entry, signature.fields):
        return [f"{role}: {_text(entry)}"]
    fields = with_media_named(from_data(dict(entry)), [])
    said = [f"{name}: {text_of(value)}" for name, value in fields.items() if name != TOOL_RESULTS]
    return said + findings_of(entry)


@functools.lru_cache(maxsize=256)
def _as_texts(signature: type[dspy.Signature], name: str) -> Any:
    return signature.with_updated_fields(name, type_=list[str], desc="the conversation so far")
