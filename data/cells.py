"""Cells as values of their fields' types."""

import contextlib
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from types import UnionType
from typing import Any, Union, get_args, get_origin

import dspy
import pydantic
from pydantic.fields import FieldInfo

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


def typed(cell: Any, field: FieldInfo, where: str, decimal_mark: str | None) -> Any:
    """A cell, or an argument on the command line. `decimal_mark` settles 1,234 and 1.234."""
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        if is_history(field):
            return dspy.History(messages=[])
        if not is_optional(field):
            raise InputError(f"{where} is empty. Fill it in.")
        return None if field.is_required() else field.get_default(call_default_factory=True)
    check_text(where, cell)
    readings = _readings(cell, field)
    if is_history(field):  # It is mostly written as the bare list of its messages.
        readings = [{"messages": each} if isinstance(each, list) else each for each in readings]
    if numbers := _numbers(cell, field):
        is_open = len(set(numbers.values())) > 1 and decimal_mark is None
        if is_open and _kinds(field) == {int}:  # A whole number has no three decimals.
            numbers = {mark: plain for mark, plain in numbers.items() if "." not in plain}
        elif is_open:
            raise InputError(
                f"{where} holds {cell!r}, which may be {' or '.join(numbers.values())}. "
                "Write it without a thousands separator, and with two or four decimals."
            )
        readings = [numbers.get(decimal_mark or "") or next(iter(numbers.values()))]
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


def decimal_mark(cells: Iterable[Any], field: FieldInfo, separator: str) -> str | None:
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
def _kinds(field: FieldInfo) -> frozenset[Any]:
    """Its types of number, if it takes nothing else."""
    kinds = frozenset(get_args(field.annotation) or [field.annotation]) - {type(None)}
    is_plain = get_origin(field.annotation) in (None, Union, UnionType)
    return kinds if is_plain and kinds <= {int, float, Decimal} else frozenset()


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
        return [cell, json.dumps(cell, ensure_ascii=False)] if wants_text else [cell]
    readings = [cell, cell.strip()]
    if field.annotation is not str:
        with contextlib.suppress(ValueError, RecursionError):
            if not is_deeper(parsed := json.loads(cell), DEEPEST_VALUE):
                readings.append(parsed)
    return readings
