"""The sandbox's limits, and the error messages that a model gets when its code fails."""

import re
from collections.abc import Callable
from typing import Any

from stratagem.runtime.core.limits import MEGABYTE
from stratagem.runtime.core.text import shorten

MAX_SECONDS = 5.0
MAX_MEMORY = 200 * MEGABYTE
MAX_DEPTH = 1000
MAX_OUTPUT_LENGTH = 4000
MAX_FUNCTION_CALLS = 200

MAX_MESSAGE_LENGTH, MAX_LINE_LENGTH = 400, 120
_MODULES = "math, re, json, itertools, functools, collections, datetime, decimal and statistics"
_NO_HOST_ACCESS = (
    "The sandbox has no files, network, environment or keyboard. Put the data in the code."
)

CRASHED = "The sandbox crashed. Try simpler code."
TOO_MANY_CALLS = f"The code made over {MAX_FUNCTION_CALLS} tool calls. Make fewer."
PRINT_LESS = "Print less."


def timeout_message(seconds: float) -> str:
    return f"The code ran for over {seconds:g} seconds. Look for an endless loop, or do less work."


def limit_message(message: str, seconds: float) -> str | None:
    """Return the message for a resource limit, which invalidates the session, or else None."""
    if re.match(r"TimeoutError: \w+ time limit exceeded", message):
        return timeout_message(seconds)
    if message.startswith("MemoryError"):
        megabytes = MAX_MEMORY // MEGABYTE
        return f"The code needed over {megabytes} MB of memory. Keep less data at once."
    return None


def format_error(error: Any, source_line: Callable[[Any], str | None] | None = None) -> str:
    """Format a Monty error with the line that raised it and any advice.

    `source_line` gives the line to quote for a traceback frame, or None to skip the frame.
    """
    message = shorten(error.display("type-msg"), MAX_MESSAGE_LENGTH)
    message = message.replace("The monty syntax parser does not yet", "The sandbox does not")
    quoted = map(source_line or (lambda frame: frame.source_line), error.traceback())
    lines = [line.strip() for line in quoted if line]
    where = f"In the line: {shorten(lines[-1], MAX_LINE_LENGTH)}" if lines else None
    return "\n".join(filter(None, [message, where, _advice(message)]))


def without_line(error: str | None, name: str) -> str | None:
    """Remove the quoted line from an error if it contains this internal name."""
    return error and re.sub(rf"\nIn the line: .*{name}.*", "", error)


def _advice(message: str) -> str | None:
    if re.match("PermissionError|.*not supported in this environment|.*name 'input' is", message):
        return _NO_HOST_ACCESS
    return {
        "ModuleNotFoundError": f"The sandbox lacks that module. Do without it, or use {_MODULES}.",
        "ImportError": "The sandbox lacks that name. Do without it.",
        "NotImplementedError": "Write it another way, with plain loops, lists and functions.",
        "RecursionError": f"Calls may nest {MAX_DEPTH} deep. Check the base case, or use a loop.",
    }.get(message.partition(":")[0])
