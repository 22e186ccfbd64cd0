"""The mapping from a signature's fields to a file's columns, and the table that it yields."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dspy

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.text import fold

_IGNORED_IN_TITLES = re.compile(r"[\s_\-\"\ufeff\u200b]")


class Row(NamedTuple):
    """A row's location and its values by field, or the error that makes it unreadable."""

    where: str
    cells: dict[str, Any] | InputError


class FileExample(dspy.Example):
    """An example whose row has further columns. They can be read by name, but are not its fields.

    So a metric can use them, and no prompt, label or comparison of examples does.
    """

    def __init__(self, base: Any = None, **fields: Any) -> None:
        super().__init__(base, **fields)
        self._others: dict[str, Any] = getattr(base, "_others", {})

    def __getitem__(self, key: str) -> Any:
        return self._store[key] if key in self._store else self._others[title_key(key)]

    def __getattr__(self, key: str) -> Any:
        if not key.startswith("_") and key not in self._store and title_key(key) in self._others:
            return self[key]
        return super().__getattr__(key)


class MissingValueError(InputError):
    """A row has no value for a required field."""


@dataclass
class Table:
    """The cells of a file, stored by column.

    Attributes:
        source: The file, and the sheet or split within it.
        unit: What `numbers` counts: "line", "row" or "item".
        numbers: Each row's number, as an editor shows it.
        columns: Each field's cells. A blank cell is "", and a null or absent one is None.
        errors: The first error of each invalid row, by row index.
        delimiter: The delimiter, for a CSV file.
        others: The cells of the columns that are no field, by title and row index.
    """

    source: str
    unit: str
    numbers: list[int]
    columns: dict[str, list[Any]]
    errors: dict[int, InputError] = field(default_factory=dict)
    delimiter: str = ""
    others: dict[str, dict[int, Any]] = field(default_factory=dict)

    def position(self, index: int) -> str:
        return f"{self.unit} {self.numbers[index]}"

    def location(self, index: int) -> str:
        return f"{self.source}, {self.position(index)}"


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read from a file.

    Attributes:
        titles: The title of each field's column.
        required: The fields that must have a column.
        outputs: The output fields.
        lists: The fields whose values are lists.
        history: The input field that holds a conversation, if any.
        splits: The acceptable splits, in order of preference.
    """

    titles: Mapping[str, str]
    required: Sequence[str]
    outputs: Sequence[str]
    lists: Sequence[str]
    history: str | None
    splits: Sequence[str]

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.titles if name not in (*self.outputs, self.history)]

    @property
    def numbered(self) -> dict[str, int]:
        """Each field's column index, if the columns are given as positions from 1."""
        found = {k: int(v) - 1 for k, v in self.titles.items() if v.isdecimal() and int(v)}
        return found if found.keys() >= set(self.required) else {}

    def count_matches(self, header: Sequence[Any]) -> int:
        keys = {title_key(title) for title in header}
        return sum(title_key(self.titles[name]) in keys for name in self.required or self.titles)

    def matches(self, header: Sequence[Any]) -> bool:
        return self.count_matches(header) == len(self.required or self.titles)

    def indices(self, where: str, header: Sequence[Any]) -> dict[str, int]:
        """Return each field's index in the header. An exact title wins over a normalized one."""
        columns, keys = {}, list(map(title_key, header))
        for name, wanted in self.titles.items():
            found = [index for index, title in enumerate(header) if title == wanted] or [
                index for index, key in enumerate(keys) if key == title_key(wanted)
            ]
            if len(found) > 1:
                raise InputError(
                    f"{where} has more than one column {wanted!r}. Remove all but one."
                )
            if found:
                columns[name] = found[0]
            elif name in self.required:
                available = ", ".join(repr(str(title)[:40]) for title in header[:20])
                raise MissingValueError(
                    f"{where} has no column {wanted!r}, only {available}. Use those names in the "
                    f"signature, or map them with --column {name}=TITLE (OUTER.INNER if nested)."
                )
        return columns


def title_key(title: Any) -> str:
    """Normalize a title by removing case, spaces, underscores and dashes."""
    return _IGNORED_IN_TITLES.sub("", fold(str(title)))
