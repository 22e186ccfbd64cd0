"""Recording the run of a plain `dspy.Module`: each predictor call is a step, named by its path."""

import asyncio
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import dspy

from stratagem.runtime.core.calling import is_pattern
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import ApprovalNeeded, BudgetExceededError, StratagemError
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.parts import ROOT, parts_of
from stratagem.runtime.core.record import ModelRequest, ModelStep, Result, RunRecord, Step
from stratagem.runtime.core.stop_reason import StopReason
from stratagem.runtime.core.values import snapshot

BARE_OUTPUT = "output"


@dataclass
class Call:
    """A call in progress. The caller sets what it `returned`."""

    returned: Any = None


class Recorder:
    """Collects the steps of one call of a module. Patterns inside it add their own steps."""

    def __init__(self, program: dspy.Module) -> None:
        self.steps: list[Step] = []
        self.is_finished = False
        self._program = program
        self._outer_callers = len(dspy.settings.caller_modules or ())
        self._started = time.monotonic()

    @functools.cached_property
    def _paths(self) -> dict[int, tuple[str, dspy.Module]]:
        return {id(v): (k, v) for k, v in parts_of(self._program, dspy.Module).items()}

    def caller_path(self) -> str:
        """Return the path of the module that is being called.

        A copy, such as `dspy.BestOfN` makes, has its original's path. A module that is no part of
        the program is named by its class, under its caller.
        """
        path = ROOT
        for module in (dspy.settings.caller_modules or ())[self._outer_callers :]:
            path = ROOT if module is self._program else self._path_of(module, path)
        return path

    def _path_of(self, module: dspy.Module, caller: str) -> str:
        if id(module) in self._paths:
            return self._paths[id(module)][0]
        prefix = "" if caller == ROOT else f"{caller}."
        similar = [
            path
            for path, part in self._paths.values()
            if path.startswith(prefix)
            and type(part) is type(module)
            and getattr(part, "signature", None) is getattr(module, "signature", None)
        ]
        return similar[0] if similar else f"{prefix}{type(module).__name__}"

    def pattern_watcher(self) -> Callable[[Step], None]:
        """Return the watcher for a pattern that is being called, which adds its steps to ours."""
        path, outer = self.caller_path(), current().watcher

        def watcher(step: Step) -> None:
            is_nested = bool(step.within)
            if path != ROOT and isinstance(step, ModelStep) and not is_nested:
                step = replace(step, role=f"{path}.{step.role}")
            elif path != ROOT:
                step = replace(step, within=(path, *step.within))
            if not is_nested:
                self.steps.append(step)
            if outer:
                outer(step)

        return watcher

    def finish(
        self, inputs: Mapping[str, Any], ledger: Ledger, returned: Any, error: BaseException | None
    ) -> RunRecord:
        """Return the record. Where a pattern gave the answer, its confidence and verdict hold."""
        self.is_finished = True
        outputs, inner = None if error else outputs_of(returned), run_of(returned, error)
        if inner and inner.outputs and outputs and is_pattern(self._program):
            outputs = task_outputs(outputs, inner.outputs)  # Without its own, such as reasoning.
        reason = StopReason.ERROR if error else inner.stop_reason if inner else StopReason.FINISHED
        is_stopped = isinstance(error, BudgetExceededError | ApprovalNeeded)
        own: dict[str, Any] = {
            "inputs": inputs,
            "outputs": outputs,
            "steps": tuple(self.steps),
            "stop_reason": str(getattr(error, "reason", reason) if is_stopped else reason),
            "usage": ledger.usage,
            "seconds": time.monotonic() - self._started,
            "saw_gold": ledger.saw_gold,
        }
        return replace(inner, **own) if inner else RunRecord(**own)


@contextmanager
def recorded_stage(inputs: dict[str, Any]) -> Iterator[Call]:
    """Record the block as a step, if a plain module is being recorded.

    The values of `inputs` are replaced by copies, since DSPy puts that dict in the trace.
    """
    context, call = current(), Call()
    if (recorder := context.recorder) is None:
        yield call
        return
    if recorder.is_finished:  # A thread can't be cancelled, so it stops at its next stage.
        raise asyncio.CancelledError
    inputs.update(snapshot(inputs))
    ledger, requests, started = Ledger(context.ledger), list[ModelRequest](), time.monotonic()
    error = None
    try:
        with using(context.but(ledger=ledger, requests=requests, recorder=None)):
            yield call
    except BaseException as failure:
        error = str(failure) or type(failure).__name__
        raise
    finally:
        completion = call.returned[0] if isinstance(call.returned, list) and call.returned else {}
        step = ModelStep(
            role=recorder.caller_path(),
            usage=ledger.usage,
            inputs=dict(inputs),
            outputs=None if error else snapshot(outputs_of(completion)),
            error=error,
            requests=tuple(requests),
            seconds=time.monotonic() - started,
        )
        recorder.steps.append(step)
        if context.watcher:
            context.watcher(step)


def outputs_of(returned: Any) -> dict[str, Any]:
    """Return the fields of what a module returned. A bare value, such as a string, is `output`."""
    is_fields = isinstance(returned, Mapping | dspy.Example)
    return dict(returned) if is_fields else {BARE_OUTPUT: returned}


def task_outputs(outputs: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the outputs of these names, or all if none matches. A bare value takes a lone name."""
    if len(names) == 1 and list(outputs) == [BARE_OUTPUT]:
        return dict.fromkeys(names, outputs[BARE_OUTPUT])
    return {name: value for name, value in outputs.items() if name in names} or dict(outputs)


def run_of(returned: Any, error: BaseException | None = None) -> RunRecord | None:
    """Return the record that a pattern's result or error carries."""
    if isinstance(error, StratagemError):
        return error.run
    return returned.run if isinstance(returned, Result) else None
