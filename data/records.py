"""Records as table rows: objects, arrays, chats, batch results and Label Studio exports."""

import contextlib
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from stratagem.data.columns import ColumnSpec, MissingValueError, Table, title_key
from stratagem.data.formats import JsonFloat, TypedCell
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.history import SYSTEM_ROLES

logger = logging.getLogger(__name__)

Cells = dict[str, Any]

ANNOTATION_ID = "annotation_id"  # The column that marks Label Studio's CSV and JSON-MIN.
_ABSENT = object()


def record_table(source: str, unit: str, items: Iterable[Any], spec: ColumnSpec) -> Table:
    """Build a table from numbered records."""
    reader, table = _RecordReader(spec), Table(source, unit, [], {name: [] for name in spec.titles})
    for number, item in items:
        if isinstance(item, list) and spec.matches(item) and not spec.numbered:
            reader.header = item
        elif item != {}:
            try:
                cells = reader.read(f"{source}, {unit} {number},", item)
            except InputError as error:
                cells, table.errors[len(table.numbers)] = {}, error
            for key in item.keys() - spec.titles.values() if isinstance(item, dict) else ():
                table.others.setdefault(key, {})[len(table.numbers)] = item[key]
            table.numbers.append(number)
            for name, column in table.columns.items():
                cell = cells.get(name)
                column.append(TypedCell(+cell, cell.digits) if type(cell) is JsonFloat else cell)
    if reader.system_message:
        logger.warning(
            "%s: the system messages are identical, and are not read. "
            "To use their text, pass it as --instructions.",
            source,
        )
    return table


class _RecordReader:
    def __init__(self, spec: ColumnSpec) -> None:
        self.system_message = ""
        self.header: list[Any] | None = None
        self._spec = spec
        self._paths = [title for title in spec.titles.values() if "." in title]
        self._indices: dict[tuple[str, ...], dict[str, int]] = {}

    def read(self, where: str, item: Any) -> Cells:
        if isinstance(item, InputError):
            raise InputError(f"{where} {item}")
        if isinstance(item, list):
            return self._read_array(where, item)
        if not isinstance(item, dict):
            raise InputError(f"{where} is not a JSON object. Write one for each example.")
        if "row" in item and isinstance(item.get("inputs"), dict):  # From `stratagem run`.
            outputs = item.get("outputs")
            item = item | item["inputs"] | (outputs if isinstance(outputs, dict) else {})
        elif item.get(ANNOTATION_ID) and "annotator" in item:
            cells = self._read_object(where, self._empty_lists(item) | item)
            return cells | {
                n: unwrap_annotation(cells[n]) for n in cells.keys() & self._spec.outputs
            }
        try:
            return self._read_object(where, item)
        except MissingValueError:
            if _is_object_list(item.get("messages")):
                return self._read_chat(where, item["messages"])
            if isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list):
                return self._read_label_studio_task(where, item)
            raise

    def _read_object(self, where: str, item: Cells) -> Cells:
        for path in self._paths:
            if (value := _look_up(item, path)) is not _ABSENT:
                item = item | {path: value}
        if (keys := tuple(item)) not in self._indices:
            self._indices[keys] = self._spec.indices(where, keys)
        return {name: item[keys[index]] for name, index in self._indices[keys].items()}

    def _read_array(self, where: str, item: list[Any]) -> Cells:
        """Read values in the order of the header, or else of the signature's fields."""
        if self.header and len(item) <= len(self.header):
            return self._read_object(where, dict(zip(map(str, self.header), item, strict=False)))
        names = list(map(str, self.header or self._spec.titles))
        if not self._spec.numbered and len(item) != len(names):
            raise InputError(
                f"{where} has {len(item)} values for the fields {', '.join(names)}. "
                f"Give each field's position, as with --column {names[0]}=1."
            )
        columns = self._spec.numbered or {name: index for index, name in enumerate(names)}
        return {name: item[index] for name, index in columns.items() if index < len(item)}

    def _read_chat(self, where: str, messages: list[Cells]) -> Cells:
        """Read the user's last message as the input, and the assistant's reply as the output."""
        spec = self._spec
        turns = [
            {"role": each.get("role"), "content": _message_text(where, each.get("content"))}
            for each in messages
        ]
        system = "\n".join(str(t["content"] or "") for t in turns if t["role"] in SYSTEM_ROLES)
        turns = [turn for turn in turns if turn["role"] not in SYSTEM_ROLES]
        reply = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
        if not turns or turns[-1]["role"] != "user":
            raise InputError(f"{where} must end in a user's message and the reply to it.")
        cells: Cells = {n: system for n in spec.inputs if system and spec.titles[n] == "system"}
        if system and not cells:
            if self.system_message not in ("", system):
                raise InputError(
                    f"{where} has a different system message from earlier rows. "
                    "Add an input named 'system' to the signature, or make them identical."
                )
            self.system_message = system
        inputs = [name for name in spec.inputs if spec.titles[name] != "system"]
        cells |= _message_fields(where, turns.pop()["content"], inputs)
        if spec.history:
            cells[spec.history] = turns
        elif turns:
            raise InputError(
                f"{where} has earlier turns. Give the signature an input for them: "
                "history: dspy.History."
            )
        return cells | (
            _message_fields(where, reply, spec.outputs) if reply and spec.outputs else {}
        )

    def _read_label_studio_task(self, where: str, task: Cells) -> Cells:
        """Read a task. A single input or output is matched regardless of its name."""
        spec = self._spec
        annotations = [each for each in task["annotations"] if isinstance(each, dict)]
        answers = [_answers(each) for each in annotations if not each.get("was_cancelled")]
        labels = next(filter(None, answers), {})
        compared = answers if set(spec.outputs) & set(spec.lists) else filter(None, answers)
        if spec.outputs and any(each != labels for each in compared):
            raise InputError(f"{where} has annotations that disagree. Keep one of them.")
        record: Cells = {}
        for names, values in ((spec.inputs, task["data"]), (spec.outputs, labels)):
            if len(names) == len(values) == 1:
                values = {spec.titles[names[0]]: next(iter(values.values()))}
            record |= values
        return self._read_object(where, (self._empty_lists(record) if answers else {}) | record)

    def _empty_lists(self, record: Cells) -> Cells:
        """Return blanks for absent list outputs: Label Studio omits an empty selection."""
        spec, keys = self._spec, set(map(title_key, record))
        titles = [spec.titles[name] for name in spec.outputs if name in spec.lists]
        return {title: "" for title in titles if title_key(title) not in keys}


def _look_up(value: Any, path: str) -> Any:
    """Follow a dotted path through objects and arrays. A key may itself contain dots."""
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return None if value is None else _ABSENT
    if path in value:
        return value[path]
    inner = (
        _look_up(v, path[len(f"{k}.") :]) for k, v in value.items() if path.startswith(f"{k}.")
    )
    return next((found for found in inner if found is not _ABSENT), _ABSENT)


def unwrap_annotation(cell: Any) -> Any:
    """Extract the answers from a cell of Label Studio's CSV or JSON-MIN. Others are unchanged."""
    value = cell
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(cell)
    if not _is_object_list(results := [value] if isinstance(value, dict) else value):
        return cell
    answers = []
    for result in results:
        kind = next(iter(result), "")
        if "start" not in result and (
            len(result) > 1 or kind not in ("choices", "taxonomy", "text")
        ):
            return cell
        answers += _result_answers(kind, result)
    return _answers_as_cell(answers)


def _answers(annotation: Cells) -> Cells:
    """Return an annotation's answers by the name of each control."""
    found: dict[str, list[Any]] = {}
    for result in annotation["result"] if _is_object_list(annotation.get("result")) else ():
        if isinstance(value := result.get("value"), dict):
            kind = "text" if result.get("type") == "textarea" else str(result.get("type"))
            answers = _result_answers(kind, value)
            # The order in which choices were clicked has no meaning.
            answers = answers if kind == "text" else sorted(answers, key=str)
            found.setdefault(str(result.get("from_name")), []).extend(answers)
    return {name: _answers_as_cell(answers) for name, answers in found.items() if answers}


def _result_answers(kind: str, value: Cells) -> list[Any]:
    answer = value if "start" in value else value.get(kind, value)  # A span stays an object.
    answers = answer if isinstance(answer, list) else [answer]
    return [" / ".join(map(str, each)) if isinstance(each, list) else each for each in answers]


def _answers_as_cell(answers: list[Any]) -> Any:
    """Sort spans by position, and make a single answer fit both a list and a scalar field."""
    if len(answers) == 1 and not isinstance(answers[0], dict):
        return TypedCell(answers, str(answers[0]))
    return sorted(answers, key=_span_position)


def _span_position(answer: Any) -> list[float]:
    keys = ("start", "startOffset", "end", "endOffset") if isinstance(answer, dict) else ()
    return [answer[key] for key in keys if isinstance(answer.get(key), int | float)]


def _message_text(where: str, content: Any) -> Any:
    if not _is_object_list(content):
        return content
    if not all(isinstance(part.get("text"), str) for part in content):
        raise InputError(f"{where} has a message with a part that is not text. Remove that part.")
    return "\n".join(part["text"] for part in content)


def _message_fields(where: str, text: Any, names: Sequence[str]) -> Cells:
    """Read a message as the value of a single field, or as a JSON object of the fields."""
    values = None
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        values = json.loads(text)
    keyed = {title_key(k): v for k, v in values.items()} if isinstance(values, dict) else {}
    if len(names) == 1 and keyed.keys() != {title_key(names[0])}:
        return {names[0]: text}
    if not keyed:
        raise InputError(f"{where} must have a JSON object of {', '.join(names)} as a message.")
    return {name: keyed.get(title_key(name)) for name in names}


def _is_object_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)
