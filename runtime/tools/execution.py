"""Executing one tool call: approval, deduplication, the timeout and the journal."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace
from typing import Any

import pydantic

from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import ApprovalNeeded, InputError
from stratagem.runtime.core.journal import Entry, Outcome, new_call_id
from stratagem.runtime.core.media import data_or_text, from_data, is_lossless
from stratagem.runtime.core.record import ToolStep, Usage
from stratagem.runtime.core.text import digest, is_data, shorten, text_of
from stratagem.runtime.core.writes import ToolResult, call_key
from stratagem.runtime.run.branches import write_log
from stratagem.runtime.run.watching import inside
from stratagem.runtime.tools.declarations import needs_approval
from stratagem.runtime.tools.provided import IDENTIFIERS, identity_of, redact, redact_error
from stratagem.runtime.tools.tool import Tool
from stratagem.signatures.turns import ToolCall

logger = logging.getLogger(__name__)

MAX_UNUSED_CHARS = 20_000  # A paused run keeps at most this much of a result only a model reads.
MAX_ERROR_CHARS = 300
CLEANUP_SECONDS = 0.05
_UNATTENDED = "Not run. It needs a person's approval, and nobody can be asked now."


class CallError(ValueError):
    """A failed or refused call. The message is the model's whole observation."""


class Incomplete(pydantic.RootModel[Any]):
    """The JSON form of a result that a paused run's state could not hold in full."""


def call_id() -> str:
    """Return the id of the tool call that is running, for use as an idempotency key.

    For an approved call it is the `id` in `ApprovalNeeded.calls`, however often that state is
    resumed. Any other call has a new one.
    """
    if (found := current().call_id) is None:
        raise InputError("call_id() works only inside a tool that a pattern has called.")
    return found


def journal_entry(call: ToolCall) -> Entry:
    context, args = current(), data_or_text(redact(call.args))
    assert context.journal is not None, "Tools are called inside a run."
    entry = context.journal.begin(lambda: ("tool", call.tool, args), context.position_name)
    entry.is_tool_call = True
    return entry


async def check_approved(tool: Tool, call: ToolCall, args: dict[str, Any], entry: Entry) -> None:
    """Raise `ApprovalNeeded` if a person must be asked, and `CallError` if one has refused.

    A decision is kept under the call's tool and arguments, so it can apply to no other call.
    """
    if tool.side_effects and tool.approval is not True and (held := current().withheld) is not None:
        held.append(tool)
        raise CallError("Not run, since it has side effects.")
    if entry.decision is True:
        if _is_bound(tool, entry.for_whom):
            return
    elif entry.decision is not None:
        raise CallError(f"Not run, since a person refused it. {entry.decision or ''}".strip())
    elif not await needs_approval(tool.approval, tool._parameters, args):
        return
    if current().unattended:
        raise CallError(_UNATTENDED)
    if outer := current().no_pause_in:
        logger.warning(
            "%s was not called. It needs approval, and resuming would run the tool %s again from "
            "its start. Give the agent itself as the tool, or pass Tool(%s, repeatable=True).",
            *(tool.name, outer, outer),
        )
        raise CallError(f"Not run. It needs approval, which can't be asked for inside {outer}.")
    entry.wait(
        tool.name, data_or_text(redact(call.args)), _provided_digest(tool, secrets.token_hex(16))
    )
    raise ApprovalNeeded


def _provided_digest(tool: Tool, salt: str) -> str:
    """Digest the provided values that the state as a whole is not bound to."""
    bound, values = current().bound, tool._provided().items()
    others = [[k, identity_of(v)] for k, v in values if k not in bound or bound[k] is not v]
    return f"{salt}/{digest(salt, others)}"


def _is_bound(tool: Tool, for_whom: str) -> bool:
    """Return whether an approval is for the present values. Raise if it is for others.

    Format 1 recorded only texts, integers and UUIDs, so of other values it can't be told.
    """
    salt, values = for_whom.partition("/")[0], tool._provided()
    if for_whom == _provided_digest(tool, salt):
        return True
    recorded = {k: v for k, v in values.items() if isinstance(v, IDENTIFIERS)}
    if for_whom != f"{salt}/{digest(salt, recorded)}":
        raise CallError("Not run, since it was approved with other provided values.")
    return not any(identity_of(values[name]) for name in values.keys() - recorded.keys())


def outcome_of(result: ToolResult, *, written: bool, needs_value: bool) -> Callable[[], Outcome]:
    """Return a lazy journal outcome for a finished call. Mutable state is captured now."""
    step, (value, is_complete) = result.step, _as_saved(result.value)
    unsettled = written and step.error is not None and step.role in write_log().unsettled

    def outcome() -> Outcome:
        is_kept = needs_value or step.media or len(text_of(value)) <= MAX_UNUSED_CHARS
        return {
            "value": value if is_kept else step.result,
            "incomplete": not (is_complete and is_kept),
            "written": written,
            "unsettled": unsettled,
            "usage": asdict(step.usage),
            "step": {"result": step.result, "error": step.error, "seconds": step.seconds},
        }

    return outcome


def from_outcome(step: ToolStep, outcome: Outcome) -> ToolResult:
    step = replace(step, usage=Usage(**outcome["usage"]), **outcome["step"])
    return ToolResult(step, _restored(outcome["value"], not outcome.get("incomplete")))


def as_resumed(value: Any) -> Any:
    """Return a tool's result as a resumed run would have it."""
    return _restored(*_as_saved(value))


def _as_saved(value: Any) -> tuple[Any, bool]:
    shown = redact(value)
    is_complete = shown is value and not isinstance(value, Incomplete) and is_lossless(value)
    return data_or_text(shown), is_complete


def _restored(data: Any, is_complete: bool) -> Any:
    return from_data(data) if is_complete else Incomplete(from_data(data))


def holds_incomplete(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_incomplete, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Incomplete)


def shared_outcome(
    tool: Tool, args: dict[str, Any], *, is_replay: bool = False
) -> tuple[Future[ToolResult] | None, bool]:
    """Apply `WriteLog.find_or_claim` to a call of an undeclared tool.

    A sub-agent's own tools are checked separately, and a call that needs approval is exempt.
    """
    if tool.read_only or tool.side_effects or tool.approval is True or tool._subagent:
        return None, False
    context = current()
    outcome, is_new = write_log().find_or_claim(
        (id(tool), write_key(tool, args)), context.sample, may_claim=context.speculative is None
    )
    if outcome is None and context.speculative is not None:
        context.speculative.append(tool.name)
        if not is_replay:
            raise CallError("Not run, since this is a sample and the tool may change something.")
    return outcome, is_new


def write_key(tool: Tool, args: dict[str, Any]) -> str:
    """Return a side effect's key. Compute it before the call, which may mutate its arguments."""
    provided = {k: v if isinstance(v, IDENTIFIERS) else id(v) for k, v in tool._provided().items()}
    defaults = {k: v for k, v in tool._parameters.defaults.items() if is_data(v)}
    return call_key(tool.name, defaults | args | provided)


def earlier_write(tool: Tool, key: str) -> ToolResult | None:
    """Return this call's earlier result, if any. Raise CallError if it must not be made now."""
    earlier = None if tool.repeatable else write_log().find(key)
    if earlier and earlier.step.error is not None:
        raise CallError(f"Not run again. It failed: {earlier.step.error}")
    if not earlier and (unsettled := write_log().unsettled):
        raise CallError(f"Not run, since an earlier call to {unsettled[0]} may still be at work.")
    return earlier


async def call_with_timeout(tool: Tool, args: dict[str, Any], stable_id: str | None = None) -> Any:
    """Call the tool in a task of its own, which is abandoned if it ignores its cancellation."""
    context = current().but(call_id=stable_id or new_call_id())
    if not (tool._subagent or tool.repeatable or tool.read_only):
        context = context.but(no_pause_in=tool.name)

    async def invoke() -> Any:
        try:
            with using(context), inside(tool.name):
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
            await asyncio.wait([task], timeout=CLEANUP_SECONDS)
    if not ended:
        raise CallError(
            abandoned_message(f"No result within {tool.timeout:g} seconds.", tool.side_effects)
        )
    if task.cancelled():
        raise CallError("The tool cancelled itself.")
    return task.result()


def abandoned_message(why: str, has_side_effects: bool) -> str:
    return f"{why} It may still take effect." if has_side_effects else why


def brief(error: BaseException) -> str:
    text = redact_error(str(error)).partition("Traceback (most recent call last)")[0].strip()
    if not isinstance(error, CallError):
        text = ": ".join(filter(None, [type(error).__name__, text]))
    return shorten(" ".join(text_of(text).split()), MAX_ERROR_CHARS)
