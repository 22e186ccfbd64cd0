"""Making one tool call: once, on time, and only with the approval that it needs."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from stratagem.runtime.common.errors import ApprovalNeeded
from stratagem.runtime.common.media import data_or_text, from_data
from stratagem.runtime.common.record import ToolStep, Usage
from stratagem.runtime.common.text import digest, is_data, shorten, text_of
from stratagem.runtime.context.context import current
from stratagem.runtime.context.journal import Entry, Outcome
from stratagem.runtime.context.writes import ToolResult, call_key
from stratagem.runtime.run.branches import write_log
from stratagem.runtime.run.watching import inside
from stratagem.runtime.tools.approval import needs_approval
from stratagem.runtime.tools.provided import IDENTIFIERS
from stratagem.runtime.tools.tool import Tool
from stratagem.signatures.turns import ToolCall

_LONGEST_ERROR = 300
_SECONDS_TO_CLEAN_UP = 0.05
_NOBODY_TO_ASK = "Not run. It needs a person's approval, and nobody can be asked now."


class CallError(ValueError):
    """Its message is the whole observation."""


def journal_entry(call: ToolCall) -> Entry:
    context, args = current(), data_or_text(call.args)
    assert context.journal is not None, "Tools are called inside a run."
    return context.journal.begin(lambda: ("tool", call.tool, args), context.position_name)


async def check_approved(tool: Tool, call: ToolCall, args: dict[str, Any], entry: Entry) -> None:
    """Raise `ApprovalNeeded` if a person must be asked, and `CallError` if one has refused.

    A decision is kept under the call's tool and arguments, so it can apply to no other call.
    """
    if entry.decision is True:
        if entry.for_whom != _for_whom(tool, entry.for_whom.partition("/")[0]):
            raise CallError("Not run, since it was approved with other provided values.")
        return
    if entry.decision is not None:
        raise CallError(f"Not run, since a person refused it. {entry.decision or ''}".strip())
    if await needs_approval(tool.approval, tool._parameters, args):
        if current().unattended:
            raise CallError(_NOBODY_TO_ASK)
        entry.wait(tool.name, data_or_text(call.args), _for_whom(tool, secrets.token_hex(16)))
        raise ApprovalNeeded


def _for_whom(tool: Tool, salt: str) -> str:
    values = {k: v for k, v in tool._provided().items() if isinstance(v, IDENTIFIERS)}
    return f"{salt}/{digest(salt, values)}"


def outcome_of(made: ToolResult, *, written: bool) -> Callable[[], Outcome]:
    """What a resumed run needs of a finished call. Only what may still change is read now."""
    step, value = made.step, data_or_text(made.value)
    unsettled = written and step.error is not None and step.role in write_log().unsettled
    return lambda: {
        "value": value,
        "written": written,
        "unsettled": unsettled,
        "usage": asdict(step.usage),
        "step": {"result": step.result, "error": step.error, "seconds": step.seconds},
    }


def from_outcome(step: ToolStep, outcome: Outcome) -> ToolResult:
    step = replace(step, usage=Usage(**outcome["usage"]), **outcome["step"])
    return ToolResult(step, from_data(outcome["value"]))


def write_key(tool: Tool, args: dict[str, Any]) -> str:
    """Ask before the call, which may change its arguments. A provided object is not looked into."""
    provided = {k: v if isinstance(v, IDENTIFIERS) else id(v) for k, v in tool._provided().items()}
    defaults = {k: v for k, v in tool._parameters.defaults.items() if is_data(v)}
    return call_key(tool.name, defaults | args | provided)


def earlier_write(tool: Tool, key: str) -> ToolResult | None:
    """The outcome of this same call, if it has been made. Raises if it must not be made now."""
    earlier = None if tool.repeatable else write_log().find(key)
    if earlier and earlier.step.error is not None:
        raise CallError(f"Not run again. It failed: {earlier.step.error}")
    if not earlier and (unsettled := write_log().unsettled):
        raise CallError(f"Not run, since an earlier call to {unsettled[0]} may still be at work.")
    return earlier


async def call_on_time(tool: Tool, args: dict[str, Any]) -> Any:
    """A task of its own, so that a tool that ignores its cancellation can be left behind."""

    async def invoke() -> Any:
        try:
            with inside(tool.name):
                return await tool._invoke(args)
        except SystemExit as error:
            raise CallError(f"SystemExit: {error}") from None

    task = asyncio.create_task(invoke())
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        ended, _ = await asyncio.wait([task], timeout=tool.timeout)
    finally:
        if task.cancel():
            if tool.side_effects:
                write_log().unsettled.append(tool.name)
            await asyncio.wait([task], timeout=_SECONDS_TO_CLEAN_UP)
    if not ended:
        raise CallError(given_up(f"No result within {tool.timeout:g} seconds.", tool.side_effects))
    if task.cancelled():
        raise CallError("The tool cancelled itself.")
    return task.result()


def given_up(why: str, has_side_effects: bool) -> str:
    return f"{why} It may still take effect." if has_side_effects else why


def brief(error: BaseException) -> str:
    text = str(error).partition("Traceback (most recent call last)")[0].strip()
    if not isinstance(error, CallError):
        text = ": ".join(filter(None, [type(error).__name__, text]))
    return shorten(" ".join(text_of(text).split()), _LONGEST_ERROR)
