"""Resuming a run that paused for approval."""

import json
import time
from collections.abc import Mapping
from typing import Any

import pydantic
from dspy.utils.exceptions import AdapterParseError

from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.paused_state import PausedRun, read_paused, write_state
from stratagem.runtime.core.context import Resumed, current, using
from stratagem.runtime.core.errors import ApprovalNeeded, InputError
from stratagem.runtime.core.journal import Journal, Replay, pending_calls, walk_entries
from stratagem.runtime.core.loops import run_sync
from stratagem.runtime.core.media import from_data
from stratagem.runtime.core.record import Result
from stratagem.runtime.core.task import validator
from stratagem.runtime.core.text import is_data
from stratagem.runtime.tools.provided import caller_scope

Decision = bool | str


def resume(
    program: Pattern, state: str, *, approve: Decision | Mapping[str, Decision] | None = None
) -> Result:
    """Resume a paused run, in any process. No request or finished tool call is made again.

    It may pause again. If it fails, the error has a `state` that includes the calls made since:
    resume from that one. Resuming the same state twice makes its calls twice.

    Args:
        program: The pattern that paused, or one loaded from the same file.
        state: The `state` of its `ApprovalNeeded`, or of the error from an earlier `resume`.
        approve: True, False, or the reason for refusing, which the model is told. For different
            decisions, a dict with one for each call's id. An error's state needs none.
    """
    with caller_scope():
        return run_sync(aresume(program, state, approve=approve))


async def aresume(
    program: Pattern, state: str, *, approve: Decision | Mapping[str, Decision] | None = None
) -> Result:
    """Resume a paused run asynchronously. See `resume`."""
    if not isinstance(program, Pattern):
        raise InputError(f"resume takes the pattern that paused, not a {type(program).__name__}.")
    with caller_scope():
        paused = read_paused(program, state)
        _apply_decisions(paused, approve)
        journal, started = Journal(paused.journal, Replay(paused.journal)), time.monotonic()
        try:
            with using(current().but(resumed=Resumed(journal, paused.seconds), position=None)):
                outcome: Result = await program.acall(**_restore_types(program, paused.inputs))
        except ApprovalNeeded:
            raise
        except BaseException as error:
            journal.forget_failure(is_bad_reply=isinstance(error, AdapterParseError))
            seconds = paused.seconds + time.monotonic() - started
            vars(error)["state"] = write_state(program, paused.inputs, journal.saved(), seconds)
            raise
    return outcome


def _apply_decisions(paused: PausedRun, approve: Any) -> None:
    waiting = {call.id: entry for entry, call in pending_calls(paused.journal)}
    decisions = approve if isinstance(approve, Mapping) else dict.fromkeys(waiting, approve)
    if not waiting:  # An error's state. An approval that has not been used can be withdrawn.
        waiting = {each.id: each for each in walk_entries(paused.journal) if each.decision is True}
        given = approve if isinstance(approve, Mapping) else dict.fromkeys(waiting, approve)
        decisions = {name: True if given.get(name) is None else given[name] for name in waiting}
    if decisions.keys() != waiting.keys():
        raise InputError(
            f"approve must decide the calls {list(waiting)}, and it names {list(decisions)}."
        )
    for name, decision in decisions.items():
        if not isinstance(decision, Decision):
            raise InputError(f"A decision is True, False or a reason to refuse, not {decision!r}.")
        waiting[name].call, waiting[name].decision, waiting[name].id = None, decision, name


def _restore_types(program: Pattern, inputs: dict[str, Any]) -> dict[str, Any]:
    """Restore the inputs' types, which were lost in JSON."""
    typed = from_data(inputs)
    for name, field in program.signature.input_fields.items():
        if field.annotation in (str, int, float, bool):
            continue
        try:
            value = validator(field).validate_python(typed[name], strict=False)
        except pydantic.ValidationError:
            continue
        # The first run took its inputs as they were, and 5 must not become 5.0 in the prompt.
        if not is_data(value) or json.dumps(value) == json.dumps(inputs[name]):
            typed[name] = value
    return dict(typed)
