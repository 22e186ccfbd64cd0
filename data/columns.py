"""Which column of a file holds which field."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.text import fold


class Row(NamedTuple):
    """`where` it stands, in words. A row that can't be read has the reason in place of cells."""

    where: str
    cells: dict[str, Any] | InputError


class MissingValueError(InputError):
    """A row has nothing for this field."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Wanted:
    """What is to be read from a file.

    Attributes:
        titles: Of each field's column.
        required: The fields that must have one.
        outputs: Those that are no inputs.
        history: The input that holds a conversation, if there is one.
        splits: Of a file that has several sets of rows, the first of these is read.
    """

    titles: Mapping[str, str]
    required: Sequence[str]
    outputs: Sequence[str] = ()
    history: str | None = None
    splits: Sequence[str] = ("train",)

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.titles if name not in (*self.outputs, self.history)]

    @property
    def numbered(self) -> dict[str, int]:
        """Each field's position from 0, if the columns are named by their numbers from 1."""
        found = {k: int(v) - 1 for k, v in self.titles.items() if v.isdecimal() and int(v)}
        return found if found.keys() >= set(self.required) else {}

    def found_in(self, header: Sequence[Any]) -> int:
        keys = {title_key(title) for title in header}
        return sum(title_key(self.titles[name]) in keys for name in self.required or self.titles)

    def is_all_in(self, header: Sequence[Any]) -> bool:
        return self.found_in(header) == len(self.required or self.titles)

    def positions(self, where: str, header: Sequence[Any]) -> dict[str, int]:
        """Case, spaces and dashes count only where they tell columns apart."""
        columns, keys = {}, list(map(title_key, header))
        for name, wanted in self.titles.items():
            found = [at for at, title in enumerate(header) if title == wanted] or [
                at for at, key in enumerate(keys) if key == title_key(wanted)
            ]
            if len(found) > 1:
                raise InputError(
                    f"{where} has more than one column {wanted!r}. Remove all but one."
                )
            if found:
                columns[name] = found[0]
            elif name in self.required:
                have = ", ".join(repr(str(title)[:40]) for title in header[:20])
                raise MissingValueError(
                    f"{where} has no column {wanted!r}, only {have}. Use those names in the "
                    f"signature, or map them, as with --column {name}=TITLE.",
                    name,
                )
        return columns


def title_key(title: Any) -> str:
    return re.sub(r"[\s_\-\"\ufeff\u200b]", "", fold(str(title)))
