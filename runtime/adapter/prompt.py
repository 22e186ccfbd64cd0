"""The prompt: a short system message, demos as chat turns, and the bare input last."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dspy
from dspy.lm15 import Message, TextPart

from stratagem.runtime.adapter.reply import form_of
from stratagem.runtime.bridge.converters import Prompt
from stratagem.runtime.common.task import description, label_set, own_instructions
from stratagem.runtime.common.text import as_text, bulleted, jsonable
from stratagem.signatures.turns import Turn

Values = Mapping[str, Any]


def build_prompt(
    signature: type[dspy.Signature], demos: Sequence[Values], inputs: Values
) -> Prompt:
    messages: list[Message] = []
    for demo in demos:
        shown = [name in demo for name in signature.fields]
        split = len(signature.input_fields)
        if any(shown[:split]) and any(shown[split:]):
            messages += [*_question(signature, demo), _answer(signature, demo)]
    messages += _question(signature, inputs)
    return Prompt(system=system_message(signature), messages=tuple(messages))


def system_message(signature: type[dspy.Signature]) -> str:
    inputs, outputs = (
        " and ".join(fields) for fields in (signature.input_fields, signature.output_fields)
    )
    lines = [own_instructions(signature) or f"Given the {inputs}, give the {outputs}."]
    lines += [
        f"{name}: {text}"
        for name, field in signature.fields.items()
        if (text := description(field))
    ]
    return "\n".join([*lines, form_of(signature).instruction])


def task_in_words(task: type[dspy.Signature]) -> str:
    """What the task asks for, told to a role that doesn't do it itself."""
    inputs, outputs = (" and ".join(fields) for fields in (task.input_fields, task.output_fields))
    lines = [f"The task: {own_instructions(task) or f'Given the {inputs}, give the {outputs}.'}"]
    for name, field in task.output_fields.items():
        labels = ", ".join(map(as_text, label_set(field)))
        if rules := list(filter(None, [description(field), labels and f"one of {labels}"])):
            lines.append(f"Its {name}: {'; '.join(rules)}")
    return "\n".join(lines)


def _question(signature: type[dspy.Signature], values: Values) -> Iterator[Message]:
    """The user's turn, after the turns of a `dspy.History` and before those of a `list[Turn]`."""
    fields = signature.input_fields
    histories = [name for name, field in fields.items() if field.annotation is dspy.History]
    loops = [name for name, field in fields.items() if field.annotation == list[Turn]]
    names = [name for name in fields if name not in histories + loops]
    for history in filter(None, map(values.get, histories)):
        for turn in history["messages"] if isinstance(history, Mapping) else history.messages:
            yield _user(names, turn)
            if turn.keys() & signature.output_fields.keys():
                yield _answer(signature, turn)
    yield _user(names, values)
    for turn in jsonable([turn for name in loops for turn in values.get(name) or ()]):
        yield _answer(signature, turn["reply"])
        yield Message.user(turn["response"] or "(empty)")


def _user(names: list[str], values: Values) -> Message:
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
    parts: list[Any] = []
    for is_text, run in itertools.groupby(filter(None, pieces), lambda p: isinstance(p, str)):
        alike = list(run)
        parts += [TextPart("".join(alike))] if is_text else alike
    return Message.user(tuple(parts) or "(empty)")


def _is_texts(value: Any) -> bool:
    """Judged as JSON, so that a demo reads the same after it has been saved and loaded."""
    if not isinstance(value, list | tuple | set | frozenset) or not value:
        return False
    return all(not is_media(item) and isinstance(jsonable(item), str) for item in value)


def is_media(item: Any) -> bool:
    return isinstance(item, dspy.Type) and not isinstance(item.format(), str)


def holds_media(value: Any) -> bool:
    return any(map(is_media, value if isinstance(value, list) else [value]))


def _pieces(value: Any) -> list[Any]:
    """Text, or the content parts of DSPy's media types. Text is never searched for markers."""
    if _is_texts(value):
        return [bulleted(jsonable(value))]
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dspy.Type) for item in items):
        return [as_text(value)]
    pieces: list[Any] = []
    for content in (item.format() for item in items):
        pieces += content if isinstance(content, list) else [str(content)]
    return pieces


def _answer(signature: type[dspy.Signature], values: Values) -> Message:
    reply = {
        name: _as_declared(jsonable(values[name]), field.annotation)
        for name, field in signature.output_fields.items()
        if name in values
    }
    fenced = form_of(signature).fenced
    return Message.assistant(
        fenced.write(reply) if fenced else json.dumps(reply, ensure_ascii=False)
    )


def _as_declared(value: Any, annotation: Any) -> Any:
    """Labelled sets often hold numbers as text, but a demo must show what the schema allows."""
    if annotation in (int, float, bool) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            if isinstance(parsed := json.loads(value.lower()), int | float):
                return parsed
    if annotation is float and isinstance(value, float) and value.is_integer() and value < 1e15:
        return int(value)
    return value
