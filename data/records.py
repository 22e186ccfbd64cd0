"""JSON as rows: plain objects, arrays, chats, and the tasks that Label Studio exports."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stratagem.data import formats
from stratagem.data.columns import MissingValueError, Row, Wanted, title_key
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.history import SYSTEM_ROLES

logger = logging.getLogger(__name__)

Cells = dict[str, Any]


def json_rows(path: Path, text: str, wanted: Wanted) -> Iterator[Row]:
    reader = _Reader(wanted)
    for where, item in formats.json_items(path, text, wanted.splits):
        try:
            if isinstance(item, list) and wanted.is_all_in(item) and not wanted.numbered:
                reader.header = item
            elif item != {}:
                yield Row(where, reader.cells(f"{where},", item))
        except InputError as error:
            yield Row(where, error)
    if reader.saw_system_message:
        logger.warning("%s has system messages, which are left out. See --instructions.", path)


class _Reader:
    def __init__(self, wanted: Wanted) -> None:
        self.saw_system_message = False
        self.header: list[Any] | None = None
        self._wanted = wanted
        self._positions: dict[tuple[str, ...], dict[str, int]] = {}

    def cells(self, where: str, item: Any) -> Cells:
        if isinstance(item, InputError):
            raise item
        if isinstance(item, list):
            return self._of_array(where, item)
        if not isinstance(item, dict):
            raise InputError(f"{where} is not a JSON object. Write one for each example.")
        try:
            return self._of_object(where, item)
        except MissingValueError:
            if _holds_objects(item.get("messages")):
                return self._of_chat(where, item["messages"])
            if isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list):
                return self._of_labelled_task(where, item)
            raise

    def _of_object(self, where: str, item: Cells) -> Cells:
        if (keys := tuple(item)) not in self._positions:
            self._positions[keys] = self._wanted.positions(where, keys)
        return {name: formats.as_cell(item[keys[at]]) for name, at in self._positions[keys].items()}

    def _of_array(self, where: str, item: list[Any]) -> Cells:
        """The values stand in the order of the signature's fields, or of a header."""
        if self.header:
            return self._of_object(where, dict(zip(map(str, self.header), item, strict=False)))
        names = list(self._wanted.titles)
        if not self._wanted.numbered and len(item) != len(names):
            raise InputError(
                f"{where} has {len(item)} values for the fields {', '.join(names)}. "
                f"Say which is which, as with --column {names[0]}=1."
            )
        columns = self._wanted.numbered or {name: at for at, name in enumerate(names)}
        return {name: formats.as_cell(item[at]) for name, at in columns.items() if at < len(item)}

    def _of_chat(self, where: str, messages: list[Cells]) -> Cells:
        """The user's last message is the input, and the assistant's reply to it the output."""
        wanted = self._wanted
        turns = [
            {"role": each.get("role"), "content": _text_of(where, each.get("content"))}
            for each in messages
            if each.get("role") not in SYSTEM_ROLES
        ]
        self.saw_system_message |= len(turns) < len(messages)
        reply = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
        if not turns or turns[-1]["role"] != "user":
            raise InputError(f"{where} must end in a user's message and the reply to it.")
        cells = _spread(where, turns.pop()["content"], wanted.inputs)
        if wanted.history:
            cells[wanted.history] = turns
        elif turns:
            raise InputError(
                f"{where} has earlier turns. Give the signature an input for them: "
                "history: dspy.History."
            )
        return cells | (_spread(where, reply, wanted.outputs) if reply and wanted.outputs else {})

    def _of_labelled_task(self, where: str, task: Cells) -> Cells:
        """Where there is one input or one label, its name in the project doesn't matter."""
        wanted = self._wanted
        kept = [each for each in task["annotations"] if isinstance(each, dict)]
        answers = [_answers(each) for each in kept if not each.get("was_cancelled")]
        labels = next(filter(None, answers), {})
        if wanted.outputs and any(each != labels for each in filter(None, answers)):
            raise InputError(f"{where} has annotations that disagree. Keep one of them.")
        record: Cells = {}
        for names, values in ((wanted.inputs, task["data"]), (wanted.outputs, labels)):
            if len(names) == len(values) == 1:
                values = {wanted.titles[names[0]]: next(iter(values.values()))}
            record |= values
        return self._of_object(where, record)


def _answers(annotation: Cells) -> Cells:
    """What was chosen or typed, by the name of each control."""
    found: dict[str, list[Any]] = {}
    for result in annotation["result"] if _holds_objects(annotation.get("result")) else ():
        if isinstance(value := result.get("value"), dict):
            kind = "text" if result.get("type") == "textarea" else str(result.get("type"))
            answer = value if "start" in value else value.get(kind, value)  # A span stays whole.
            listed = answer if isinstance(answer, list) else [answer]
            found.setdefault(str(result.get("from_name")), []).extend(listed)
    return {name: _as_one_cell(listed) for name, listed in found.items() if listed}


def _as_one_cell(listed: list[Any]) -> Any:
    """One answer serves a field that is a list, and one that is not."""
    if len(listed) > 1 or isinstance(listed[0], dict | list):
        return sorted(listed, key=str)
    return formats.Typed(listed, str(listed[0]))


def _text_of(where: str, content: Any) -> Any:
    if not _holds_objects(content):
        return content
    if not all(isinstance(part.get("text"), str) for part in content):
        raise InputError(f"{where} has a message that is not text alone, which can't be read.")
    return "\n".join(part["text"] for part in content)


def _spread(where: str, text: Any, names: Any) -> Cells:
    """A message is the one field, or else a JSON object of the fields."""
    values = None
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        values = json.loads(text)
    keyed = {title_key(k): v for k, v in values.items()} if isinstance(values, dict) else {}
    if len(names) == 1 and keyed.keys() != {title_key(names[0])}:
        return {names[0]: text}
    if not keyed:
        raise InputError(f"{where} must have a JSON object of {', '.join(names)} as a message.")
    return {name: keyed.get(title_key(name)) for name in names}


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)
