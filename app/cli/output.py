"""Results go to stdout and all else to stderr. Text from files and models stays text."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.files import check_report_path
from stratagem.runtime.core.text import jsonable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that no text can steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def tell(notice: str) -> None:
    print(printable(notice), file=sys.stderr)


def show(text: str, data: Any, *, as_json: bool) -> None:
    shown = json.dumps(jsonable(data), indent=2, ensure_ascii=False) if as_json else text
    try:
        print(printable(shown))
    except UnicodeEncodeError:  # A pipe or a console that doesn't take this script.
        print(json.dumps(jsonable(data), indent=2) if as_json else ascii(shown)[1:-1])


def check_report_file(report: Path | None, inputs: list[Path]) -> None:
    if report:
        check_writable(report, "--report", inputs)
        check_report_path(report)


def check_writable(file: Path, flag: str, others: list[Path]) -> None:
    if file.is_dir():
        raise InputError(f"{file} is a folder. Give {flag} a file's name.")
    if file.resolve() in [path.resolve() for path in others]:
        raise InputError(f"{file} is one of your inputs. Give {flag} another name.")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise InputError(f"Can't write in {file.parent}. Create it, or give {flag} another path.")
