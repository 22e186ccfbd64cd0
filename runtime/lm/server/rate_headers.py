"""What a reply's headers say of how long to wait."""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from datetime import datetime

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_PART = r"(\d+(?:\.\d+)?)(ms|s|m|h)"
_NO_DURATION = 1e9  # A larger number is a time since 1970, in seconds or in milliseconds.
_ALLOWANCES = (
    "x-ratelimit-{}-requests",
    "x-ratelimit-{}-tokens",
    "x-ratelimit-{}",
    "ratelimit-{}",
    "anthropic-ratelimit-requests-{}",
    "anthropic-ratelimit-tokens-{}",
)


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds):
            return seconds
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return email.utils.mktime_tz(date) - time.time() if date else None


def seconds_until_more(headers: Mapping[str, str]) -> float | None:
    """Until every allowance that is used up is renewed. None if none is said to be used up."""
    sent = dict(headers.items())
    used_up = [name for name in _ALLOWANCES if sent.get(name.format("remaining")) == "0"]
    waits = [_seconds(sent.get(name.format("reset"), "")) for name in used_up]
    return max(filter(None, waits), default=None)


def _seconds(text: str) -> float | None:
    """From a duration such as 1m30s or 9ms, a number, or a time."""
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(_PART, text))
    if re.fullmatch(r"\d+(\.\d+)?", text):
        if (number := float(text)) < _NO_DURATION:
            return number
        return (number if number < 1000 * _NO_DURATION else number / 1000) - time.time()
    try:
        return datetime.fromisoformat(text).timestamp() - time.time()
    except ValueError:
        return None
