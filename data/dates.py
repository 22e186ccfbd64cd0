"""Parsing of dates in the formats that people write."""

import functools
import re
import unicodedata
import warnings
from collections.abc import Iterable
from datetime import datetime

from stratagem.runtime.core.errors import InputError

_ORDERS = ("day month year", "month day year", "year month day")
_THREE_NUMBERS = re.compile(r"(?<![\d:])(\d{1,4})[-/. ]+(\d{1,2})[-/. ]+(\d{1,4})(?![\d:])")
_ANY_ORDER = ""
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 3))


def infer_orders(texts: Iterable[str]) -> frozenset[str]:
    """Return the orders of day, month and year that fit every date of a column."""
    orders = set(_ORDERS)
    for found in map(_candidates, texts):
        if found and _ANY_ORDER not in found:
            orders &= found.keys()
    return frozenset(orders)


def parse_date(text: str, where: str, orders: frozenset[str]) -> datetime:
    """Parse a date in one of its column's orders. An ambiguous date is an error."""
    found = _candidates(text)
    dates = sorted({found[order] for order in orders & found.keys()} or set(found.values()))
    if not dates:
        problem = "is not a complete date"
    elif f"{dates[0].year:04}" not in unicodedata.normalize("NFKC", text):
        problem = "does not give the century"
    elif len(dates) > 1:
        problem = f"may be {' or '.join(str(date.date()) for date in dates)}"
    else:
        return dates[0]
    raise InputError(
        f"{where} holds {text[:60]!r}, which {problem}. "
        "Write it as year-month-day with a four-digit year, like 2024-12-31."
    )


@functools.lru_cache(maxsize=100_000)
def _candidates(text: str) -> dict[str, datetime]:
    """Return the date under each order of day, month and year in which the text is valid."""
    text = unicodedata.normalize("NFKC", text).strip()
    text = re.sub(r"^(\d{4}|\d\d) ?年 ?(\d+) ?月 ?(\d+) ?[日号號]?", r"\1-\2-\3 ", text)
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)(\d{4}|\d{6}|)$", r"\1-\2-\3 \4", text)
    text = re.sub(r"(?:GMT|UTC)(?=[+-])", "", text)  # dateutil would invert the offset's sign.
    if not (numbers := _THREE_NUMBERS.search(text)):
        # If the result depends on the default, then part of the date is missing.
        first, second = (_parse(text, default) for default in _DEFAULTS)
        return {_ANY_ORDER: first} if first and first == second and not text.isdigit() else {}
    found = {}
    for order in _ORDERS:
        parts = dict(zip(order.split(), map(int, numbers.groups()), strict=True))
        hints = {"dayfirst": order.startswith("day"), "yearfirst": order.startswith("year")}
        date = _parse(text, None, **hints)
        # dateutil falls back to another order if the requested one is impossible.
        if date and (date.day, date.month) == (parts["day"], parts["month"]):
            found[order] = date
    if len(numbers[1]) == 4:
        return {_ANY_ORDER: found[_ORDERS[2]]} if _ORDERS[2] in found else {}
    return found


def _parse(text: str, default: datetime | None, **hints: bool) -> datetime | None:
    from dateutil import parser

    try:
        with warnings.catch_warnings(action="error"):  # It only warns of an unknown time zone.
            date: datetime = parser.parse(text, default=default, **hints)
    except (ValueError, OverflowError, Warning):
        return None
    return date
