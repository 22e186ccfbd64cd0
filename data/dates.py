"""Dates as people write them."""

import functools
import re
import unicodedata
import warnings
from collections.abc import Iterable
from datetime import datetime

_ORDERS = ("day month year", "month day year", "year month day")
_THREE_NUMBERS = re.compile(r"(?<![\d:])(\d{1,4})[-/. ]+(\d{1,2})[-/. ]+(\d{1,4})(?![\d:])")
_ANY_ORDER = ""
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 3))


@functools.lru_cache(maxsize=100_000)
def readings(text: str) -> dict[str, datetime]:
    """What the text means under each order of day, month and year that it can be read in."""
    text = unicodedata.normalize("NFKC", text).strip()
    text = re.sub(r"^(\d{4}) ?年 ?(\d+) ?月 ?(\d+) ?[日号號]?", r"\1-\2-\3 ", text)
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)(\d{4}|\d{6}|)$", r"\1-\2-\3 \4", text)
    text = re.sub(r"(?:GMT|UTC)(?=[+-])", "", text)  # The parser would turn the sign round.
    if not (numbers := _THREE_NUMBERS.search(text)):
        # If the defaults show in the result, then a part of the date is missing.
        first, second = (_parse(text, default) for default in _DEFAULTS)
        return {_ANY_ORDER: first} if first and first == second and not text.isdigit() else {}
    found = {}
    for order in _ORDERS:
        parts = dict(zip(order.split(), map(int, numbers.groups()), strict=True))
        hints = {"dayfirst": order.startswith("day"), "yearfirst": order.startswith("year")}
        date = _parse(text, None, **hints)
        # The parser takes another order where the one asked for is impossible.
        if date and (date.day, date.month) == (parts["day"], parts["month"]):
            found[order] = date
    return {_ANY_ORDER: found[_ORDERS[2]]} if len(numbers[1]) == 4 and found else found


def orders_shown(texts: Iterable[str]) -> frozenset[str]:
    """The orders that fit every date of a column."""
    fitting = set(_ORDERS)
    for found in map(readings, texts):
        if found and _ANY_ORDER not in found:
            fitting &= found.keys()
    return frozenset(fitting)


def meanings(text: str, orders: frozenset[str]) -> list[datetime]:
    """The dates that the text may mean in such a column."""
    found = readings(text)
    return sorted({found[order] for order in orders & found.keys()} or set(found.values()))


def _parse(text: str, default: datetime | None, **hints: bool) -> datetime | None:
    from dateutil import parser

    try:
        with warnings.catch_warnings(action="error"):  # It would drop a time zone that it lacks.
            date: datetime = parser.parse(text, default=default, **hints)
    except (ValueError, OverflowError, Warning):
        return None
    return date
