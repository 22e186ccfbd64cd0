"""The rows of a data file, under the names of the fields that their columns hold."""

import csv
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from stratagem.data import formats
from stratagem.data.columns import MissingValueError, Row, Wanted, title_key
from stratagem.data.decoding import decode
from stratagem.data.records import json_rows
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.limits import LARGEST_DATA_FILE, read_bounded

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_ROWS_ABOVE_THE_HEADER = 50
_OPENING = 200_000  # Characters in which the header is looked for.


class Table(NamedTuple):
    rows: list[Row]
    separator: str = ""


def read_table(path: Path, wanted: Wanted, encoding: str | None = None) -> Table:
    """Each row that isn't empty. Columns that aren't wanted are left out."""
    content, suffix = read_bounded(path, LARGEST_DATA_FILE), path.suffix.lower()
    if suffix in (".xlsx", ".xlsm") or content.startswith(b"PK\x03\x04"):
        return Table(list(_workbook(path, content, wanted)))
    if suffix in (".parquet", ".pq"):
        return Table(list(_parquet(path, content, wanted)))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return Table(list(json_rows(path, decode(path, content, encoding), wanted)))
    if suffix not in (".csv", ".tsv", ".tab", ".txt"):
        raise InputError(f"Can't tell the format of {path}. Save it as .csv, .xlsx or .jsonl.")
    return _separated(path, decode(path, content, encoding), wanted)


def _separated(path: Path, text: str, wanted: Wanted) -> Table:
    # With one column, a comma is a part of the text.
    openings = {
        separator: _opening(formats.csv_grid(path, text[:_OPENING], separator))
        for separator in (_NO_SEPARATOR, *_SEPARATORS)
    }
    headers = {separator: _header(rows, wanted) for separator, rows in openings.items()}
    fit = {each: (wanted.found_in(cells), len(cells)) for each, (_, cells) in headers.items()}
    separator = max(fit, key=fit.__getitem__)
    if wanted.numbered and not wanted.is_all_in(headers[separator].cells):
        # Of equals the first is taken, and a comma is the likeliest to be a part of the text.
        in_order = (*"\t;|,", _NO_SEPARATOR)
        separator = max(in_order, key=lambda each: _evenness(openings[each], wanted))
    line, header = headers[separator]
    text = "\n" * (line - 1) + text.split("\n", max(line - 1, 0))[-1]  # A title needn't be CSV.
    # A space after each separator in the header is the writer's habit, and no part of the cells.
    spaced = len(header) > 1 and all(title.startswith(" ") for title in header[1:])
    quoting = csv.QUOTE_NONE if _has_bare_quotes(path, text, separator) else csv.QUOTE_MINIMAL
    dialect = {"strict": True, "skipinitialspace": spaced, "quoting": quoting}
    grid = formats.csv_grid(path, text, separator, **dialect)
    return Table(list(_below(f"{path}", "line", grid, line, header, wanted)), separator)


def _evenness(rows: list[formats.GridRow], wanted: Wanted) -> tuple[bool, bool]:
    """With no header to go by, the right separator gives the rows the same number of cells."""
    widths = Counter(len(cells) for _, cells in rows)
    width, count = widths.most_common(1)[0] if rows else (0, 0)
    return width > max(wanted.numbered.values()), width > 1 and count > 0.9 * len(rows)


def _parquet(path: Path, content: bytes, wanted: Wanted) -> Iterator[Row]:
    keys = set(map(title_key, wanted.titles.values()))
    grid = formats.parquet_grid(path, content, lambda title: title_key(title) in keys)
    columns = wanted.positions(str(path), next(grid).cells)
    for number, cells in grid:
        if not _is_empty(cells):
            yield Row(f"{path}, row {number}", {name: cells[at] for name, at in columns.items()})


def _has_bare_quotes(path: Path, text: str, separator: str) -> bool:
    """Whether each line is a row, in which a quote is only a quote, as many tools write TSV."""
    if separator not in ("\t", _NO_SEPARATOR) or '"' not in text:
        return False
    tabs = [line.count(separator) for line in text.split("\n") if line]
    if len(set(tabs)) > 1:
        return False
    try:
        rows = sum(bool(cells) for _, cells in formats.csv_grid(path, text, separator, strict=True))
    except InputError:
        return True
    return tabs[0] > 0 and rows < len(tabs)


def _workbook(path: Path, content: bytes, wanted: Wanted) -> Iterator[Row]:
    sheets = formats.sheets(path, content)
    headers = {
        name: _header(_opening(formats.sheet_grid(path, sheet)), wanted)
        for name, sheet in sheets.items()
    }
    found = {name: wanted.found_in(header) for name, (_, header) in headers.items()}
    fitting = [name for name in found if found[name] == max(found.values())]
    fitting = [name for name in fitting if headers[name].cells]
    if len(fitting) > 1 and (wanted.numbered or found[fitting[0]] >= len(wanted.required)):
        raise InputError(
            f"{path} has these columns on the sheets {', '.join(map(repr, fitting))}. "
            "Hide all but one, or save that one as a file of its own."
        )
    for name in fitting[:1]:
        grid = formats.sheet_grid(path, sheets[name])
        yield from _below(f"{path}, sheet {name!r}", "row", grid, *headers[name], wanted)


def _opening(grid: formats.Grid) -> list[formats.GridRow]:
    return list(islice((row for row in grid if not _is_empty(row.cells)), _ROWS_ABOVE_THE_HEADER))


def _header(opening: list[formats.GridRow], wanted: Wanted) -> formats.GridRow:
    """The first of the opening rows that names the most fields. Numbered columns have a row 0."""
    if wanted.numbered and opening and not wanted.is_all_in(opening[0].cells):
        width = median_low(len(cells) for _, cells in opening)
        return formats.GridRow(0, [f"column {at + 1}" for at in range(width)])
    if not (found := max((wanted.found_in(cells) for _, cells in opening), default=0)):
        return opening[0] if opening else formats.GridRow(1, [])
    if found == 1:  # One name may be a mere value, below a header that is as wide.
        widest = max(_width(cells) for _, cells in opening if wanted.found_in(cells))
        return next(row for row in opening if _width(row.cells) >= widest)
    return next(row for row in opening if wanted.found_in(row.cells) == found)


def _below(
    file: str, unit: str, grid: formats.Grid, start: int, header: list[Any], wanted: Wanted
) -> Iterator[Row]:
    columns = _columns(file, start, header, wanted)
    titles = list(map(title_key, header))
    filled = [row for row in grid if row.number > start and not _is_empty(row.cells)]
    titled, narrowest = (
        max((at for at, title in enumerate(titles, 1) if title), default=0),
        min((len(c) for _, c in filled), default=0),
    )
    usual = max(len(header), median_low([len(cells) for _, cells in filled] or [0]))
    # A stray separator pushes a cell into a spare last column, and an empty one out of it.
    has_spare, doubtful = len(header) - 1 not in columns.values(), []
    for number, cells in filled:
        where = f"{file}, {unit} {number}"
        if len(titles) > 1 and all(title_key(cell) in titles for cell in cells if cell != ""):
            again = list(map(title_key, cells))
            if again == titles:  # Files that have been joined repeat their header.
                continue
            if sorted(again) == sorted(titles):
                raise InputError(f"{where}, is the header in another order. Make the two agree.")
        has_more = unit == "line" and not _is_empty(cells[titled:])
        if has_more and not _is_a_note(cells, header, narrowest):
            remedy = "Put quotes around cells that hold the separator."
            problem = f"{where}, has {len(cells)} cells under {titled} columns. {remedy}"
            yield Row(where, InputError(problem))
        else:
            is_longer = unit == "line" and len(cells) > usual and cells[len(header) - 1]
            if (has_spare and is_longer) or (has_more and titled - 1 in columns.values()):
                doubtful.append(where)
            yield Row(where, {name: cells[at] for name, at in columns.items() if at < len(cells)})
    if doubtful:
        logger.warning(
            "%s, has more cells than other rows or than titles (%d such in all). "
            "If a cell holds the separator, put quotes around it.",
            *(doubtful[0], len(doubtful)),
        )


def _columns(file: str, start: int, header: list[Any], wanted: Wanted) -> dict[str, int]:
    if start == 0:
        if (last := max(wanted.numbered.values())) >= len(header):
            raise InputError(f"{file} has no column {last + 1}, only {len(header)}.")
        return wanted.numbered
    try:
        return wanted.positions(file, header) if header else {}
    except MissingValueError as error:
        if wanted.found_in(header):
            raise
        flags = " ".join(f"--column {name}={at}" for at, name in enumerate(wanted.titles, 1))
        raise InputError(
            f"{error} If the file has no header, name its columns by position: {flags}."
        ) from None


def _is_a_note(cells: list[Any], header: list[Any], narrowest: int) -> bool:
    """A spreadsheet writes a note beside a row as a cell under no title, and pads the other rows.

    A comma in a text without quotes makes the row longer, and is mostly followed by a space.
    """
    is_padded = len(cells) == len(header) == narrowest
    return is_padded and not any(cell.startswith(" ") for cell in cells[1:])


def _width(cells: Sequence[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _is_empty(cells: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)
