"""Results go to stdout and all else to stderr. Text from files and models stays text."""

import json
import re
import sys
from typing import Any

from stratagem.runtime.text import jsonable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters spelled out, so that no text can steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def tell(notice: str) -> None:
    print(printable(notice), file=sys.stderr)


def show(text: str, data: Any, *, as_json: bool) -> None:
    shown = json.dumps(jsonable(data), indent=2, ensure_ascii=False) if as_json else text
    try:
        print(printable(shown))
    except UnicodeEncodeError:  # A pipe or a console that doesn't take this script.
        print(json.dumps(jsonable(data), indent=2) if as_json else ascii(shown)[1:-1])
