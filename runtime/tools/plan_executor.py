"""The plan executor, which starts each step as soon as its dependencies are ready."""

import asyncio
import contextvars
import copy
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import pydantic

from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.errors import ApprovalNeeded, InputError
from stratagem.runtime.core.record import PlanRecord, ToolStep
from stratagem.runtime.core.text import is_data, text_of
from stratagem.runtime.core.writes import call_key
from stratagem.runtime.run.branches import Branch
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.execution import as_resumed, holds_incomplete
from stratagem.runtime.tools.plan_validation import as_declared, cited, faults, fill, needed
from stratagem.runtime.tools.toolbox import Toolbox
from stratagem.signatures.plans import Evidence, Plan, PlanStep
from stratagem.signatures.turns import ToolCall

T = TypeVar("T")


@dataclass(frozen=True)
class _CallResult:
    """A finished call, and the branch that it ran in."""

    step: ToolStep
    value: Any
    branch: Branch


_Call = asyncio.Task[_CallResult]


@dataclass
class _Pass:
    """One pass over a plan, or over the part that has been streamed so far."""

    steps: dict[int, asyncio.Task[Evidence]] = field(default_factory=dict)
    uses: Counter[str] = field(default_factory=Counter)
    branches: dict[int, Branch] = field(default_factory=dict)
    begun: set[int] = field(default_factory=set)
    last_write: asyncio.Task[Evidence] | None = None


class PlanExecutor:
    """Executes the plans of one run. Leaving its `async with` block cancels unfinished steps.

    A failed step skips only the steps that depend on it. A step with side effects waits for
    all before it, and all after it wait for it. A later plan repeats no read that succeeded,
    unless something has been written since.

    Args:
        concurrency: The maximum number of concurrent calls. With 1, steps run in the plan's order.
        functions: Stand-ins for some tools' functions, as in `Toolbox.call`.

    Attributes:
        evidence: The outcome of each step of each plan, in order.
    """

    def __init__(
        self,
        run: Run,
        tools: Toolbox,
        *,
        concurrency: int = 16,
        functions: Mapping[str, Callable[..., Awaitable[Any]]] | None = None,
    ) -> None:
        check_count("concurrency", concurrency)
        self.evidence: list[Evidence] = []
        self._run = run
        self._tools = tools
        self._functions = functions or {}
        self._in_order = concurrency == 1
        self._slots = asyncio.Semaphore(concurrency)
        self._calls: dict[str, _Call] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._draft: _Pass | None = None
        self._drafted: list[PlanStep] = []

    async def __aenter__(self) -> Self:
        # Early steps are started from inside the planner's request, but are no part of it.
        self._context = contextvars.copy_context()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cancel_all()

    def faults(self, plan: Plan) -> list[str]:
        """Return the plan's errors, as messages for the planner."""
        return faults(plan, self._tools, [item.step.id for item in self.evidence])

    def start_early(self, index: int, written: Any) -> None:
        """Start a step of a plan that is still streaming, if the step is read-only and valid.

        Index 0 begins a new draft. The calls are found again by `execute`, also after a repair.
        """
        if index == 0:
            self._drop_draft()
            self._draft, self._drafted = _Pass(), []
        if self._draft is None or index != len(self._drafted):
            return  # A step before this one couldn't start.
        try:
            step = PlanStep.model_validate(written)
        except pydantic.ValidationError:
            return
        earlier = [each.id for each in (*(item.step for item in self.evidence), *self._drafted)]
        if (
            self._tools.is_read_only(step.call)
            and not self._tools.may_pause(step.call)
            and not faults(Plan(steps=[step]), self._tools, earlier)
        ):
            self._drafted.append(step)
            self._schedule(step, self._draft)

    async def execute(self, plan: Plan) -> list[Evidence]:
        """Run a plan. If this is cancelled, `evidence` still gets the steps that had ended."""
        if problems := self.faults(plan):
            raise InputError(f"The plan can't be run. {' '.join(problems)}")
        self._drop_draft()
        current = _Pass()
        for step in plan.steps:
            self._schedule(step, current)
        try:
            if current.steps:
                await asyncio.wait(current.steps.values())
        finally:
            await self._cancel_all()
            evidence = self._close(plan, current)
        return evidence

    def _close(self, plan: Plan, current: _Pass) -> list[Evidence]:
        self._check_can_pause(plan, current)
        evidence = []
        for step in plan.steps:
            if not (task := current.steps[step.id]).cancelled():
                evidence.append(task.result())
            elif step.id in current.begun:
                evidence.append(
                    Evidence(step=step, status="failed", text=self._tools.cut_short(step.call))
                )
            else:
                evidence.append(Evidence(step=step, status="skipped", text="It was never started."))
        self.evidence += evidence
        self._run.keep(*(current.branches[e.step.id] for e in evidence if e.status == "done"))
        self._run.record(PlanRecord(role="executor", evidence=tuple(map(_recordable, evidence))))
        self._calls = {  # A later plan may try a failed read again.
            key: call
            for key, call in self._calls.items()
            if not call.cancelled() and call.result().step.error is None
        }
        return evidence

    def _check_can_pause(self, plan: Plan, current: _Pass) -> None:
        """Refuse to pause if a step would get other arguments in the resumed run."""
        ended = {number: task for number, task in current.steps.items() if not task.cancelled()}
        paused = {n for n, task in ended.items() if isinstance(task.exception(), ApprovalNeeded)}
        if not paused:
            return
        known = {item.step.id: item for item in self.evidence}
        known |= {n: task.result() for n, task in ended.items() if not task.exception()}
        for step in (step for step in plan.steps if step.id in paused):
            done = {n: known[n] for n in cited(step) if n in known and known[n].status == "done"}
            saved = {
                n: item.model_copy(update={"value": as_resumed(item.value)})
                for n, item in done.items()
            }
            if done.keys() == set(cited(step)):
                differs = bool(done) and self._checked(step, done) != self._checked(step, saved)
            else:
                differs = any(holds_incomplete(item.value) for item in saved.values())
            if differs:
                tools = ", ".join(item.step.tool for item in done.values())
                raise InputError(
                    f"The run can't pause for approval, since {step.tool} would not get the same "
                    f"result of {tools} afterwards. A paused run holds JSON, without secrets or "
                    "excluded fields. Return an id or plain data, and annotate the parameter."
                )

    def _checked(self, step: PlanStep, known: Mapping[int, Evidence]) -> Any:
        """Return the step's validated arguments, in a form in which NaN equals itself."""
        try:
            args = self._tools._arguments(self._filled(step, known))
        except ValueError:
            return None
        return json.dumps(args) if is_data(args) else args

    def _schedule(self, step: PlanStep, current: _Pass) -> None:
        writes = self._tools.has_side_effects(step.call)
        waits = list(current.steps.values()) if writes or self._in_order else [current.last_write]
        task = self._spawn(self._step(step, current, [task for task in waits if task]))
        current.steps[step.id] = task
        if writes:
            current.last_write = task

    async def _step(
        self, step: PlanStep, current: _Pass, waits: list[asyncio.Task[Evidence]]
    ) -> Evidence:
        citations = cited(step)
        needs = needed(step, citations)
        waits += [current.steps[other] for other in needs if other in current.steps]
        known = {item.step.id: item for item in self.evidence}
        if waits:
            await asyncio.wait(waits)
            paused = [task for task in waits if isinstance(task.exception(), ApprovalNeeded)]
            known |= {t.result().step.id: t.result() for t in waits if t not in paused}
            if paused:
                if all(other in known and known[other].status == "done" for other in needs):
                    await self._tools.request_approval(self._filled(step, known))
                raise ApprovalNeeded
        failed = [other for other in needs if known[other].status != "done"]
        if missing := failed or [other for other in citations if known[other].value is None]:
            text = f"It needs step {missing[0]}, which gave no result."
            return Evidence(step=step, status="skipped", text=text)
        call = self._filled(step, known)
        current.begun.add(step.id)
        made = await asyncio.shield(self._call(call, step, current))
        current.branches[step.id] = made.branch
        if made.step.error is not None:
            return Evidence(step=step, status="failed", text=made.step.error)
        return Evidence(step=step, status="done", text=made.step.observation, value=made.value)

    def _filled(self, step: PlanStep, known: Mapping[int, Evidence]) -> ToolCall:
        args = fill(step.args, lambda other: _copy_data(known[other].value))
        return ToolCall(tool=step.tool, args=as_declared(args, self._tools[step.tool].parameters))

    def _call(self, call: ToolCall, step: PlanStep, current: _Pass) -> _Call:
        """Return the task that makes this call, reusing one that has already started."""

        async def make() -> _CallResult:
            async with self._slots:
                with self._run.branch() as branch:
                    made = await self._tools._call(
                        self._run, call, step.purpose, self._functions.get(call.tool)
                    )
            return _CallResult(made.step, made.value, branch)

        if self._tools.has_side_effects(call):
            self._calls.clear()  # What was read before may have changed.
            return self._spawn(make())
        # Repeats are numbered, since a plan may need the same call twice, as for two dice.
        text = call_key(call.tool, call.args)
        key = f"{text} #{current.uses[text]}"
        current.uses[text] += 1
        if key not in self._calls:
            self._calls[key] = self._spawn(make())
        return self._calls[key]

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        return task

    def _drop_draft(self) -> None:
        """Cancel the draft's waiting steps. Calls that have already started continue."""
        for task in self._draft.steps.values() if self._draft else ():
            task.cancel()
        self._draft = None

    async def _cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._tasks.clear()


def _copy_data(value: Any) -> Any:
    """Copy plain data, so that a tool that mutates it doesn't affect other steps."""
    return copy.deepcopy(value) if is_data(value) else value


def _recordable(item: Evidence) -> Evidence:
    """Return the evidence to record, which keeps its value only if that is small, plain data."""
    is_small = is_data(item.value) and text_of(item.value) == item.text
    return item if is_small else item.model_copy(update={"value": item.text})
