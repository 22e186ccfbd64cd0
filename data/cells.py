"""Cells as values of their fields' types."""

import ast
import contextlib
import datetime
import enum
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import dspy
import pydantic
from pydantic.fields import FieldInfo

from stratagem.data import dates
from stratagem.data.columns import MissingValueError
from stratagem.data.formats import Typed
from stratagem.runtime.common.errors import InputError, explain
from stratagem.runtime.common.history import is_history
from stratagem.runtime.common.limits import DEEPEST_VALUE, is_deeper
from stratagem.runtime.common.task import check_text, is_optional, label_set, validator

_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|\d*)(?:[{mark}]\d+)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


_BETWEEN_ITEMS = "\n;；|,，、"
_ISO_OR_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?|(\d{9,11}|\d{13})(\.\d+)?")


@dataclass(frozen=True)
class Habits:
    """What a column's cells show of how it writes 1,234 and 03/04/2024."""

    decimal_mark: str | None
    date_orders: frozenset[str]


def habits_of(cells: Sequence[Any], field: FieldInfo, separator: str) -> Habits:
    written = filter(None, (_written_date(cell, field) for cell in cells))
    return Habits(_decimal_mark(cells, field, separator), dates.orders_shown(written))


def typed(cell: Any, name: str, field: FieldInfo, where: str, habits: Habits) -> Any:
    """A cell, or an argument on the command line."""
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        if is_history(field):
            return dspy.History(messages=[])
        if not is_optional(field):
            raise MissingValueError(f"{where} is empty. Fill it in.", name)
        return None if field.is_required() else field.get_default(call_default_factory=True)
    check_text(where, cell)
    readings = _readings(cell, field)
    if is_history(field):  # It is mostly written as the bare list of its messages.
        readings = [{"messages": each} if isinstance(each, list) else each for each in readings]
    if written := _written_date(cell, field):
        readings = [_date(written, where, habits.date_orders)]
    if numbers := _numbers(cell, field):
        is_open = len(set(numbers.values())) > 1 and habits.decimal_mark is None
        if is_open and _kinds(field) == {int}:  # A whole number has no three decimals.
            numbers = {mark: plain for mark, plain in numbers.items() if "." not in plain}
        elif is_open:
            raise InputError(
                f"{where} holds {cell!r}, which may be {' or '.join(numbers.values())}. "
                "Write it without a thousands separator, and with two or four decimals."
            )
        readings = [numbers.get(habits.decimal_mark or "") or next(iter(numbers.values()))]
    problem = ""
    for reading in readings:
        try:
            value = validator(field).validate_python(reading)
        except pydantic.ValidationError as error:
            problem = explain(error)
        else:
            if not isinstance(value, float) or math.isfinite(value):
                return value
            problem = "it is no finite number"
    raise InputError(f"{where} holds {str(cell)[:60]!r}, which doesn't fit: {problem}.")


def _written_date(cell: Any, field: FieldInfo) -> str | None:
    """In a date field, the text of a cell that pydantic can't be left to read."""
    kinds = _types(field)
    if not (kinds and kinds <= {datetime.date, datetime.datetime}) or cell is None:
        return None
    if isinstance(getattr(cell, "value", None), datetime.date):
        return None
    return None if _ISO_OR_TIMESTAMP.fullmatch(text := str(cell).strip()) else text


def _date(text: str, where: str, orders: frozenset[str]) -> datetime.datetime:
    found, remedy = dates.meanings(text, orders), "Write it as year-month-day, like 2024-12-31."
    if not found:
        raise InputError(f"{where} holds {text[:60]!r}, which is no whole date. {remedy}")
    if len(found) > 1:
        either = " or ".join(str(date.date()) for date in found)
        raise InputError(f"{where} holds {text!r}, which may be {either}. {remedy}")
    return found[0]


def _decimal_mark(cells: Iterable[Any], field: FieldInfo, separator: str) -> str | None:
    """The mark that a column's other cells show it to use. None if they leave that open."""
    shown, has_commas = set(), False
    for cell in cells if _kinds(field) else ():
        if numbers := _numbers(cell, field):
            has_commas |= "," in cell
            shown |= set(numbers) if len(numbers) == 1 else set()
    if len(shown) == 1:
        return shown.pop()
    # Those who write decimal commas separate their cells with semicolons.
    return None if shown or has_commas or separator == ";" or _kinds(field) == {int} else "."


@functools.lru_cache(maxsize=1024)
def _types(field: FieldInfo) -> frozenset[Any]:
    """The members of its union less None, or else its one type."""
    is_union = get_origin(field.annotation) in (Union, UnionType)
    return frozenset(get_args(field.annotation) if is_union else [field.annotation]) - {type(None)}


@functools.lru_cache(maxsize=1024)
def _kinds(field: FieldInfo) -> frozenset[Any]:
    """Its types of number, if it takes nothing else."""
    return _types(field) if _types(field) <= {int, float, Decimal} else frozenset()


def _numbers(cell: Any, field: FieldInfo) -> dict[str, str]:
    """In a number field, what the cell means under each decimal mark that it can be read with."""
    if not (isinstance(cell, str) and _kinds(field)):
        return {}
    text, found = unicodedata.normalize("NFKC", cell).strip().replace("−", "-"), {}
    for mark, number in _NUMBERS.items():
        if number.fullmatch(text):
            found[mark] = re.sub(rf"[^\d{mark}eE+-]", "", text).replace(mark, ".")
    return found


def _readings(cell: Any, field: FieldInfo) -> list[Any]:
    """What the cell may mean, the most literal first."""
    if isinstance(cell, Typed):
        return [cell.value, cell.text, cell.text.lower()]
    if not isinstance(cell, str):
        wants_text = str in (field.annotation, *get_args(field.annotation)) or label_set(field)
        return [cell, json.dumps(cell, ensure_ascii=False, default=str)] if wants_text else [cell]
    readings = [cell, cell.strip()]
    if field.annotation is not str:
        with contextlib.suppress(ValueError, RecursionError):
            if not is_deeper(parsed := json.loads(cell), DEEPEST_VALUE):
                readings.append(parsed)
    return readings + _as_lists(cell.strip(), field)


def _as_lists(text: str, field: FieldInfo) -> list[Any]:
    """For a list of texts or labels: `billing, login`, or the list as Python prints it."""
    if (item := _text_item(field)) is None:
        return []
    if text.startswith("["):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [ast.literal_eval(text)]
        return []
    mark = next((mark for mark in _BETWEEN_ITEMS if mark in text), "\n")
    items = [part.strip() for part in text.split(mark) if part.strip()]
    return [items] if item is str else [[text], items]  # A declared label may hold a comma.


@functools.lru_cache(maxsize=1024)
def _text_item(field: FieldInfo) -> Any:
    lists = [kind for kind in _types(field) if get_origin(kind) in (list, set, frozenset)]
    for item in get_args(lists[0]) if lists else ():
        if item is str or get_origin(item) is Literal or isinstance(item, enum.EnumType):
            return item
    return None
