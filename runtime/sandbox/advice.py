"""The sandbox's limits, and what a model is told when its code fails."""

import re
from typing import Any

from stratagem.runtime.common.limits import MEGABYTE
from stratagem.runtime.common.text import shorten

SECONDS = 5.0
MEMORY = 200 * MEGABYTE
RECURSION = 1000
LONGEST_OUTPUT = 4000
MOST_FUNCTION_CALLS = 200

_LONGEST_MESSAGE, _LONGEST_LINE = 400, 120
_MODULES = "math, re, json, itertools, functools, collections, datetime, decimal and statistics"
_NO_OUTSIDE = (
    "The sandbox has no files, network, environment or keyboard. Put the data in the code."
)

CRASHED = "The sandbox crashed. Try simpler code."
TOO_MANY_CALLS = f"The code made over {MOST_FUNCTION_CALLS} tool calls. Make fewer."
PRINT_LESS = "Print less."


def too_slow(seconds: float) -> str:
    return f"The code ran for over {seconds:g} seconds. Look for an endless loop, or do less work."


def limit_in(message: str, seconds: float) -> str | None:
    """What to say if this is one of Monty's limits, after which a session can't be trusted."""
    if re.match(r"TimeoutError: \w+ time limit exceeded", message):
        return too_slow(seconds)
    if message.startswith("MemoryError"):
        return f"The code needed over {MEMORY // MEGABYTE} MB of memory. Keep less data at once."
    return None


def explained(error: Any) -> str:
    """One of Monty's syntax or runtime errors, with the line that raised it and any advice."""
    message = shorten(error.display("type-msg"), _LONGEST_MESSAGE)
    message = message.replace("The monty syntax parser does not yet", "The sandbox does not")
    lines = [line.strip() for frame in error.traceback() if (line := frame.source_line)]
    where = f"In the line: {shorten(lines[-1], _LONGEST_LINE)}" if lines else None
    return "\n".join(filter(None, [message, where, _advice(message)]))


def without_line(error: str | None, name: str) -> str | None:
    """The error, less its line of code if that has this name of ours, which no model wrote."""
    return error and re.sub(rf"\nIn the line: .*{name}.*", "", error)


def _advice(message: str) -> str | None:
    if re.match("PermissionError|.*not supported in this environment|.*name 'input' is", message):
        return _NO_OUTSIDE
    return {
        "ModuleNotFoundError": f"The sandbox lacks that module. Do without it, or use {_MODULES}.",
        "ImportError": "The sandbox lacks that name. Do without it.",
        "NotImplementedError": "Write it another way, with plain loops, lists and functions.",
        "RecursionError": f"Calls may nest {RECURSION} deep. Check the base case, or use a loop.",
    }.get(message.partition(":")[0])
