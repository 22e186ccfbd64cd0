"""Running a program for callers: admission, conversations, approvals, the shadow and the log."""

import asyncio
import inspect
import logging
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import dspy
import sqlalchemy as sa
from starlette.requests import Request

from stratagem.data.run_log import RUNS, Row, RunLog, row_of
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.resumption import aresume
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import (
    ApprovalNeeded,
    BudgetExceededError,
    InputError,
    StorageError,
)
from stratagem.runtime.core.history import check_history, entries_of, history_inputs
from stratagem.runtime.core.record import RunRecord
from stratagem.runtime.core.recorder import task_outputs
from stratagem.runtime.core.task import checked_inputs, signature_of
from stratagem.runtime.core.text import digest
from stratagem.runtime.lm.deltas import Delta
from stratagem.runtime.run.program import run_program, version_of
from stratagem.runtime.tools.provided import identity_of, provide
from stratagem.runtime.tools.tool import tools_within
from stratagem.serve.guard import ApiError, api_error

logger = logging.getLogger(__name__)

MAX_SHADOW_RUNS = 32  # In flight. Further requests are not shadowed.
_IS_PAUSED = RUNS.c.approval.is_not(None)


@dataclass
class Call:
    """A request to run the program. `conversation` is the caller's name for one."""

    inputs: dict[str, Any]
    provided: Mapping[str, Any]
    conversation: str | None = None


@dataclass
class Service:
    """What the routes of every protocol share. `create_app` describes the attributes."""

    program: dspy.Module
    lm: dspy.BaseLM | None
    log: RunLog | None
    provide: Callable[[Request], Any] | None
    shadow: dspy.Module | None
    shadow_lm: dspy.BaseLM | None
    budget: Budget
    max_concurrency: int

    def __post_init__(self) -> None:
        self.signature = signature_of(self.program)
        self.history = next(iter(history_inputs(self.signature)), None)
        tools = tools_within(self.program)
        self.may_pause = any(tool.approval for tool in tools)
        self.is_read_only = all(tool.read_only for tool in tools)
        provided = {k: v for tool in tools for k, v in tool._parameters.provided.items()}
        self._is_personal = bool(provided)
        needed = [name for name, each in provided.items() if each.is_required]
        if needed and not self.provide:
            raise InputError(
                f"The tools need {', '.join(needed)}. Give a function of the request that returns "
                "them, as provide= (--provide-from FILE.py:NAME)."
            )
        if (self.may_pause or self.shadow is not None) and not self.log:
            raise InputError("Paused runs and shadow runs are kept in the log. Give one (--log).")
        if self.may_pause and not isinstance(self.program, Pattern):
            raise InputError("A plain module can't be resumed after an approval. Use a Pattern.")
        if self.log and self.shadow is not None:
            _check_shadow(self.shadow, self.signature)
            self._shadow_version = self.log.register(self.shadow)
        self.version = self.log.register(self.program) if self.log else version_of(self.program)
        self._store = self.log or RunLog(None, max_age_days=1)  # For conversations alone.
        self._in_flight, self._adapter = 0, dspy.settings.adapter
        self.shadow_runs: set[asyncio.Task[None]] = set()

    async def provided_for(self, request: Request) -> Mapping[str, Any]:
        if not self.provide:
            return {}
        values = await asyncio.to_thread(self.provide, request)
        return dict(await values if inspect.isawaitable(values) else values)

    async def call_of(self, inputs: Any, request: Request, conversation: str | None = None) -> Call:
        """Return the call for validated inputs. One that brings its history is no conversation."""
        values = dict(inputs)
        if self.history and self.history not in inputs.model_fields_set:
            values[self.history] = dspy.History(messages=[])
            conversation = conversation or secrets.token_hex(16)
        elif conversation:
            problem = "A conversation needs a task with a history input, which the server fills."
            raise ApiError(422, "invalid_request", problem)
        try:
            checked_inputs(self.signature, values)
            if self.history:
                check_history(self.history, values[self.history], self.signature.fields)
        except InputError as error:
            raise ApiError(422, "invalid_request", str(error)) from None
        return Call(values, await self.provided_for(request), conversation)

    async def run(self, call: Call, send: Callable[[Any], None] | None = None) -> dict[str, Any]:
        """Run the program, log the run, and return the reply. `send` gets steps and deltas."""
        with self._admitted():
            inputs, key, error = call.inputs, None, None
            if call.conversation and self.history:
                key = _bound(call.conversation, call.provided)
                inputs = inputs | {self.history: await asyncio.to_thread(self._history_of, key)}
            options: dict[str, Any] = {"version": self.version, "on_step": send, "on_delta": send}
            try:
                with self._context(call.provided, self.lm):
                    _, run = await run_program(self.program, inputs, budget=self.budget, **options)
            except (Exception, asyncio.CancelledError) as raised:
                if not getattr(raised, "run", None):
                    raise
                run, error = vars(raised)["run"], raised
            row = self._row(run, error) | {"conversation": key}
            if row["status"] == "waiting":
                row["owner"] = _bound(run.id, call.provided)
            commit = self._store.submit(row) if self.log or key else None
            if isinstance(error, asyncio.CancelledError):  # The caller has hung up.
                raise error
            try:
                if commit:  # It comes before the reply, so that any worker can take feedback.
                    await asyncio.shield(asyncio.wrap_future(commit))
            except StorageError as failure:
                if key or row["status"] == "waiting":
                    raise api_error(failure, run.id) from None
                logger.error("%s was not logged: %s", run.id, failure)
        if self.shadow is not None and len(self.shadow_runs) < MAX_SHADOW_RUNS:
            task = asyncio.create_task(self._run_shadow(inputs, call.provided, run.id))
            self.shadow_runs.add(task)
            task.add_done_callback(self.shadow_runs.discard)
        if error and row["status"] == "failed":
            raise api_error(error, run.id)
        return _reply(row) | {"conversation": call.conversation}

    async def events(self, call: Call) -> AsyncGenerator[Any, None]:
        """Yield a run's steps and deltas, and then its reply. Closing this cancels the run."""
        events, loop = asyncio.Queue[Any](), asyncio.get_running_loop()
        names = list(self.signature.output_fields)

        def send(event: Any) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        task = asyncio.create_task(self.run(call, send))
        task.add_done_callback(send)
        try:
            while (event := await events.get()) is not task:
                if isinstance(event, Delta) and event.field not in names:  # A bare value, whole.
                    event = Delta(names[0], event.text, restart=True)
                yield event
            yield task.result()
        finally:
            task.cancel()

    def approvals(self) -> list[Row]:
        """Return the paused runs, the oldest first."""
        named = RUNS.c.approval.label("id"), RUNS.c.id.label("run"), RUNS.c.pending.label("calls")
        query = sa.select(*named, *RUNS.c["status", "time", "inputs"]).where(_IS_PAUSED)
        return self._store.select(query.order_by(RUNS.c.time))

    async def decide(self, approval: str, decision: Any) -> dict[str, Any]:
        """Store an operator's decision, once. Resume the run if it needs no provided values."""
        is_open = (RUNS.c.approval == approval) & (RUNS.c.status == "waiting")
        query = RUNS.select().where(is_open)
        refusal = ApiError(409, "not_waiting", "No run waits under this id. It may be decided.")
        rows = await asyncio.to_thread(self._store.select, query) if approval.isalnum() else []
        if not rows:
            raise refusal
        row, calls = rows[0], [call["id"] for call in rows[0]["pending"]]
        decisions = decision if isinstance(decision, dict) else dict.fromkeys(calls, decision)
        if decisions.keys() != set(calls):
            raise ApiError(422, "invalid_request", f"Decide exactly the calls {calls}.")
        values = {"status": "decided", "decision": decisions}
        if not await asyncio.to_thread(self._store.update, row["id"], values, is_open):
            raise refusal
        return _reply(row | values) if self._is_personal else await self._resume(row | values, {})

    async def resume(self, run_id: str, provided: Mapping[str, Any]) -> dict[str, Any]:
        """Resume a caller's paused run if it has been decided, and return its latest reply."""
        row = await asyncio.to_thread(self._store.get, run_id)
        if row["owner"] != _bound(run_id, provided):
            raise ApiError(404, "not_found", "No run of this caller has paused under this id.")
        if row["status"] == "failed":
            raise ApiError(409, "failed", "The run has failed.", run_id)
        return await self._resume(row, provided) if row["status"] == "decided" else _reply(row)

    async def _resume(self, row: Row, provided: Mapping[str, Any]) -> dict[str, Any]:
        """The run is claimed first, and for good if this process dies, so no call is repeated."""
        run_id, store, program = row["id"], self._store, self.program
        run: RunRecord | None
        with self._admitted():
            is_unclaimed = RUNS.c.status == "decided", RUNS.c.approval == row["approval"]
            claim = {"status": "resuming"}
            if not await asyncio.to_thread(store.update, run_id, claim, *is_unclaimed):
                return _reply(row | claim)
            try:
                with self._context(provided, self.lm), self.budget:
                    outcome = await aresume(program, row["state"], approve=row["decision"])
                run, error = outcome.run, None
            except Exception as raised:
                run, error = vars(raised).get("run"), raised
            values = self._row(replace(run, id=run_id, version=self.version), error) if run else {}
            failure = None if isinstance(error, ApprovalNeeded) else error
            values |= _for_a_retry(row, failure) if failure else {}
            await asyncio.to_thread(store.update, run_id, values)
        if isinstance(failure, InputError) and not failure.state:
            problem = "The run paused under another version of the program. Resume it there."
            raise ApiError(409, "other_version", problem, run_id)
        if failure:
            raise api_error(failure, run_id)
        return _reply(values)

    async def _run_shadow(self, inputs: Any, provided: Mapping[str, Any], live_id: str) -> None:
        error, version = None, self._shadow_version
        try:
            with self._context(provided, self.shadow_lm), using(current().but(unattended=True)):
                _, run = await run_program(self.shadow, inputs, budget=self.budget, version=version)
        except Exception as raised:
            run, error = vars(raised)["run"], raised
        with suppress(StorageError):  # The live runs report that.
            row = row_of(self._with_task_outputs(run), error) | {"shadow_of": live_id}
            await asyncio.shield(asyncio.wrap_future(self._store.submit(row)))

    def _row(self, run: RunRecord, error: BaseException | None) -> Row:
        row = row_of(self._with_task_outputs(run), error)
        row |= dict.fromkeys(("approval", "pending", "state", "decision"))
        if isinstance(error, ApprovalNeeded):
            # Each pause has its own id, so that a repeated approval can't apply to the next.
            row |= {"approval": secrets.token_hex(12), "pending": list(map(asdict, error.calls))}
            row |= {"status": "waiting", "error": None, "state": error.state}
        elif self.history and row["outputs"] is not None:
            own = {k: v for k, v in row["inputs"].items() if k != self.history} | row["outputs"]
            row["turn"] = entries_of(run.history)[-1] if run.history else own
        return row

    def _with_task_outputs(self, run: RunRecord) -> RunRecord:
        """Leave out what a plain module adds to the outputs, such as its reasoning."""
        outputs = run.outputs and task_outputs(run.outputs, self.signature.output_fields)
        return run if outputs == run.outputs else replace(run, outputs=outputs)

    def _history_of(self, key: str) -> dspy.History:
        query = sa.select(*RUNS.c["id", "status", "turn"]).where(RUNS.c.conversation == key)
        rows = self._store.select(query.order_by(RUNS.c.number))
        if paused := [row["id"] for row in rows if row["status"] in ("waiting", "decided")]:
            raise ApiError(409, "paused", "Resume this conversation's paused run first.", paused[0])
        return dspy.History(messages=[row["turn"] for row in rows if row["turn"]])

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        if self._in_flight >= self.max_concurrency:
            raise ApiError(503, "overloaded", "Too many runs are in flight. Try again shortly.")
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    @contextmanager
    def _context(self, provided: Mapping[str, Any], lm: dspy.BaseLM | None) -> Iterator[None]:
        """DSPy's history and trace would keep thousands of callers' inputs in memory."""
        settings = {"lm": lm or dspy.settings.lm, "disable_history": True, "trace": []}
        settings |= {"adapter": self._adapter} if self._adapter else {}
        with dspy.context(**settings), provide(**provided) if provided else nullcontext():
            yield


def _reply(row: Row) -> dict[str, Any]:
    reply = {name: row[name] for name in ("id", "outputs", "status", "version")}
    recorded = ("stop_reason", "confidence", "unsure", "sources", "usage")
    reply |= {name: row["record"][name] for name in recorded}
    return reply | {"calls": row["pending"] or []}


def _for_a_retry(row: Row, error: BaseException) -> Row:
    """Return the columns that let a failed resume be tried again, unless its budget is spent."""
    if isinstance(error, BudgetExceededError) and error.run:
        return {}
    kept = {name: row[name] for name in ("pending", "state", "decision")}
    # The error's state has the calls that were made. With none, the run never began.
    if state := vars(error).get("state"):
        kept |= {"state": state, "decision": None}
    # With a new id, a request that read the old state can't claim the run.
    return kept | {"status": "decided", "approval": secrets.token_hex(12)}


def _bound(name: str, provided: Mapping[str, Any]) -> str:
    """Return a digest of the name that differs between callers with different provided values."""
    return digest(name, {key: identity_of(value) for key, value in provided.items()})


def _check_shadow(shadow: dspy.Module, live: Any) -> None:
    own = signature_of(shadow)
    if (set(own.input_fields), set(own.fields)) != (set(live.input_fields), set(live.fields)):
        raise InputError(f"The shadow does {own.signature!r}, and the program {live.signature!r}.")
    # A tool that always needs approval is refused in a shadow run, where nobody can be asked.
    if names := [t.name for t in tools_within(shadow) if not (t.read_only or t.approval is True)]:
        raise InputError(
            f"The shadow would really call {', '.join(names)}. Declare that with "
            "@stratagem.read_only, or give the shadow a read-only stand-in (--shadow-tools)."
        )
