"""A run in progress: all that a pattern's loop asks, remembers and decides goes through it."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeVar

import dspy
from dspy.utils.exceptions import DSPyError

from stratagem.runtime.budget import Budget, spending
from stratagem.runtime.core.calling import call_module, is_pattern
from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.citations import Sources
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import (
    BudgetExceededError,
    InputError,
    ReplyError,
)
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.parts import name_of
from stratagem.runtime.core.record import (
    ModelRequest,
    ModelStep,
    Result,
    RunRecord,
    Step,
    Verdict,
    result,
)
from stratagem.runtime.core.recorder import Recorder, run_of
from stratagem.runtime.core.stop_reason import StopReason
from stratagem.runtime.core.text import jsonable
from stratagem.runtime.core.values import snapshot
from stratagem.runtime.core.writes import WriteLog
from stratagem.runtime.lm.adapter.lean import unusable
from stratagem.runtime.lm.deltas import ItemReader
from stratagem.runtime.lm.metering import plain_code_settings
from stratagem.runtime.lm.notes import noting, with_media_for
from stratagem.runtime.lm.pipeline import uncached_if_unusable
from stratagem.runtime.run.answers import Answers
from stratagem.runtime.run.branches import (
    Branch,
    current_path,
    joined,
    next_branch,
    side_by_side,
)
from stratagem.runtime.run.confidence import (
    NO_CONFIDENCE,
    Choice,
    Confidence,
    choose,
    confidence_of,
    rated,
)
from stratagem.runtime.run.conversation import Conversation
from stratagem.runtime.run.role import Role, complete_inputs
from stratagem.runtime.run.watching import announce, inside
from stratagem.runtime.run.window import make_room, shrink
from stratagem.signatures.turns import Turn

T = TypeVar("T")

RESERVED_TIME_FRACTION = 0.25
_PREDICTOR_KEYWORDS = ("signature", "demos", "config")  # Keywords that are no inputs.


class Run:
    """One call of a pattern.

    Attributes:
        inputs: The task's inputs.
        stop_reason: Why the loop ended. Set it when that is anything but having finished.
    """

    def __init__(
        self, pattern: Any, inputs: dict[str, Any], ledger: Ledger, seconds_before: float = 0.0
    ) -> None:
        self.inputs: Mapping[str, Any] = MappingProxyType(inputs)
        self.stop_reason: str = StopReason.FINISHED
        self._pattern = pattern
        self._ledger = ledger
        self._started = time.monotonic() - seconds_before
        self._steps: list[Step] = []
        self._fitted: list[list[Any]] = []
        self._conversation = Conversation(pattern.signature, inputs)
        self._media: list[Any] = []  # What tools have returned, in the order of its numbers.
        self._answers = Answers()
        self._confidence: Confidence | None = None
        self._sources = Sources(pattern.signature, inputs, self._steps)

    async def ask(self, role: dspy.Module, /, **fields: Any) -> dspy.Prediction:
        """Call a role, or any module, with the task's inputs and these further fields.

        `signature=role.narrowed(...)` holds this one reply to stricter types.
        """
        fitted = [value for value in fields.values() if any(value is own for own in self._fitted)]
        while True:
            version = self._conversation.version  # Another branch may make room meanwhile.
            try:
                return await self._ask_once(role, fields)
            except dspy.ContextWindowExceededError as error:
                if getattr(error, "run", None):  # A nested run has dropped all the turns it can.
                    if not any(map(shrink, fitted)):
                        raise
                elif version == self._conversation.version and not make_room(
                    self._conversation, fitted
                ):
                    raise

    async def choose(
        self, role: Role, field: str, labels: Sequence[Any], /, **fields: Any
    ) -> Choice:
        """Call a role as `ask` does, and read its probability for each label of an output."""

        async def ask(options: dict[str, Any]) -> dspy.Prediction:
            return await self.ask(role, config=options, **fields)

        return await choose(ask, role.lm or dspy.settings.lm, field, labels)

    def fitted(self, items: list[T]) -> list[T]:
        """Mark a list of texts or turns as one that may be shortened to fit the context window.

        When a request that holds it overflows, it is halved in place and the request sent again.
        """
        self._fitted.append(items)
        return items

    def turn(self, reply: dspy.Prediction, response: str) -> Turn:
        """Return a role's reply and the response to it, as an item of the role's history."""
        return Turn(reply=jsonable(reply), response=response)

    async def insist(
        self,
        role: Role,
        objection: Callable[[dspy.Prediction], str | None],
        repairs: int,
        /,
        *,
        history: list[Turn],
        **fields: Any,
    ) -> dspy.Prediction:
        """Ask until there is no objection to the reply, telling the role of each one.

        The role has an input `history: list[Turn]`. Its trace shows the accepted reply as the
        first. After so many repairs, `ReplyError` is raised.
        """
        turns = history
        with uncached_if_unusable():
            for _ in range(repairs + 1):
                with self.branch():
                    reply = await self.ask(role, history=turns, **fields)
                if (problem := objection(reply)) is None:
                    first = self._inputs(role, {"history": history, **fields})
                    self._answers.retrace(reply, role, first)
                    self.keep(reply)
                    return reply
                correction = f"That reply can't be used. {problem} Reply again, in full."
                turns = [*turns, self.turn(reply, correction)]
            raise unusable(role.signature, str(problem).rstrip("."))

    def streaming(
        self, role: Role, field: str, on_item: Callable[[int, Any], None]
    ) -> AbstractContextManager[Any]:
        """In this block, pass on each object of a list output as soon as it has been written.

        `on_item` gets the index and the unvalidated JSON. A repair or a retry starts again from 0,
        and a cache hit or a model that can't stream gives no items: only the reply is certain.
        """
        reader = ItemReader(role.renamed[field], on_item)
        return using(current().but(stream_listener=reader))

    async def _ask_once(self, role: dspy.Module, fields: dict[str, Any]) -> dspy.Prediction:
        renamed = role.renamed if isinstance(role, Role) else {}
        inputs = self._inputs(role, fields)
        if type(role) in (dspy.Predict, dspy.ChainOfThought):  # A Role checks its own inputs.
            inputs = complete_inputs(getattr(role, "predict", role), inputs)
        keywords = {name: inputs.pop(name) for name in _PREDICTOR_KEYWORDS if name in inputs}
        name, trace = name_of(self._pattern, role), list[Any]()
        dropped = self._conversation.turns_dropped
        is_plain = not (is_pattern(role) or isinstance(role, dspy.Predict | dspy.ChainOfThought))
        recorder, requests = Recorder(role) if is_plain else None, list[ModelRequest]()
        context = with_media_for(fields, self._media).but(recorder=recorder, requests=requests)
        started = time.monotonic()

        def record(raw: Any, error: BaseException | None) -> RunRecord | None:
            nested = recorder.finish(inputs, ledger, raw, error) if recorder else run_of(raw, error)
            step = ModelStep(
                role=name,
                usage=ledger.usage,
                inputs=inputs,
                outputs=None if error else dict(raw),
                error=None if error is None else str(error) or type(error).__name__,
                run=nested,
                requests=tuple(requests),
                seconds=time.monotonic() - started,
            )
            self.record(step)
            return nested

        settings = plain_code_settings() if is_plain else {}
        with spending(context=context, trace=trace, **settings) as ledger:
            try:
                with inside(name):
                    raw = await call_module(role, inputs | keywords)
            except BaseException as error:
                if "signature" in keywords and isinstance(error, ReplyError):
                    error.signature = role.signature  # DSPy's optimizers find the role by it.
                if ledger.usage.calls or not isinstance(error, BudgetExceededError):
                    record(None, error)
                raise
        outputs, nested = dict(raw), record(raw, None)
        if nested and nested.turns_dropped:
            self._conversation.drop_until(dropped + nested.turns_dropped)
        own_names = {shown: own for own, shown in renamed.items() if shown in outputs}
        seen = snapshot({k: v for k, v in outputs.items() if k not in own_names.values()})
        seen = {own_names.get(key, key): value for key, value in seen.items()}
        reply = result(seen, nested) if nested else dspy.Prediction(seen)
        self._answers.add(reply, raw, trace)
        current_path().extend(trace)
        return reply

    async def sample(self, role: dspy.Module, n: int, /, **fields: Any) -> list[dspy.Prediction]:
        """Ask `n` times at once. No two samples of a run share a cache entry or a seed.

        Samples that fail or that the budget refuses are left out, and if all are, the first
        error is raised. None becomes a demo unless it is kept, offered or returned.
        """
        check_count("The number of samples", n)

        async def one() -> dspy.Prediction:
            with self.branch(fresh=True):
                return await self.ask(role, **fields)

        return await self.survivors(*(one() for _ in range(n)))

    async def survivors(self, *work: Awaitable[T]) -> list[T]:
        """Gather results, leaving out those that the model fails or the budget refuses.

        If that is everything, the first error is raised.
        """

        async def tried(awaitable: Awaitable[T]) -> T | Exception:
            try:
                return await awaitable
            except (DSPyError, BudgetExceededError) as error:
                return error

        outcomes = await self.gather(*map(tried, work))
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        for error in errors:
            self._ledger.note_survived(error)
        if errors and len(errors) == len(work):
            raise errors[0]
        for error in errors:
            if isinstance(error, BudgetExceededError):
                self.stop_reason = error.reason
        return [outcome for outcome in outcomes if not isinstance(outcome, Exception)]

    async def gather(self, *work: Awaitable[T]) -> list[T]:
        """Await several things at once. Results and traces keep the order of the arguments.

        If one fails the rest are cancelled, unless the budget refused it or it waits for approval:
        what is in flight then is paid for, and is let finish.
        """
        branches = [Branch() for _ in work]
        results = await side_by_side(work, branches)
        self.keep(*branches)
        return results

    @contextmanager
    def branch(
        self, *, fresh: bool = False, restored: bool = False, notes: bool = True
    ) -> Iterator[Branch]:
        """Keep the block's steps out of the demos, unless the branch is kept afterwards.

        With `fresh`, its requests are samples: a second attempt is not the first over again.
        With `restored`, earlier side effects have been undone, so tools may make them again.
        Without `notes`, the block is shown none of those that `noting` has set around it.
        """
        branch, context = Branch(), next_branch()
        if fresh and context.position:
            context = context.but(sample=context.position.name)
        if restored:
            context = context.but(writes=WriteLog(undone=context.writes))
        if not notes:
            context = context.but(notes={})
        with using(context, trace=branch._trace):
            yield branch

    def noting(self, **notes: Sequence[str]) -> AbstractContextManager[Any]:
        """Show these texts as further inputs to every predictor in the block, in any module.

        They are left out of demos, and an empty list changes nothing.
        """
        return noting(notes)

    def keep(self, *chosen: Branch | dspy.Prediction) -> None:
        """Count these branches or samples among the steps that lead to the answer."""
        path = current_path()
        for item in chosen:
            trace = item._trace if isinstance(item, Branch) else self._answers.trace_of(item)
            path[:] = joined(path, trace)

    def offer(
        self,
        answer: dspy.Prediction,
        score: float | tuple[float, ...] = (),
        verdict: Verdict | None = None,
    ) -> None:
        """Note an answer to fall back on at a limit or at an unusable reply.

        Of equal scores the later wins. A tuple is compared item by item, and no score is the
        lowest. If the answer is returned, its verdict becomes the run's.
        """
        self._answers.offer(answer, score if isinstance(score, tuple) else (score,), verdict)

    @property
    def best(self) -> dspy.Prediction | None:
        """The best answer offered so far. If it is returned, later steps are no demos."""
        return offer.answer if (offer := self._answers.best) else None

    @asynccontextmanager
    async def reserve(self, calls: int = 1, *, findings: Sized = ()) -> AsyncIterator[None]:
        """Keep back from the block what a final answer needs.

        That is `calls` requests, in every budget around the run, and a quarter of the time left.
        When the block reaches a limit it ends quietly, with `stop_reason` set. So it does at an
        unusable reply, if `findings` by then holds something to answer from.
        """
        ledger = current().ledger or self._ledger
        held, seconds = ledger.hold(calls), ledger.seconds_left
        share = None if seconds is None else seconds * (1 - RESERVED_TIME_FRACTION)
        try:
            with spending(Budget(seconds=share)) as block:
                async with block.on_time():
                    yield
        except BudgetExceededError as limit:
            self._ledger.note_survived(limit)
            self.stop_reason = limit.reason
        except ReplyError as error:
            if not len(findings):
                raise
            self.stop_reason = error.reason
        finally:
            ledger.grant(held)

    def set_confidence(
        self,
        confidence: float | None,
        probabilities: Mapping[Any, float] | None = None,
        *,
        unsure: bool | None = None,
    ) -> None:
        """Say how likely the answer is right. By default it is marked unsure below 0.8.

        With None, or without this call, a nested pattern's answer keeps its own confidence.
        """
        self._confidence = None if confidence is None else rated(confidence, probabilities, unsure)

    def check_budget(self) -> None:
        """Raise `BudgetExceededError` if no further request can be paid for."""
        self._ledger.check()

    def record(self, step: Step) -> None:
        """Add a step of the pattern's own to the run record."""
        self._steps.append(step)
        announce(step)

    def outputs(self, reply: dspy.Prediction) -> dict[str, Any]:
        """Return the task's outputs in a reply, even if the role has fields of those names."""
        fields = self._answers.fields_of(reply)
        return {name: fields[name] for name in self._pattern.signature.output_fields}

    def _record(
        self, outputs: dict[str, Any] | None = None, verdict: Verdict | None = None
    ) -> RunRecord:
        return RunRecord(
            inputs=dict(self._conversation.full_inputs),
            outputs=outputs,
            steps=tuple(self._steps),
            stop_reason=str(self.stop_reason),
            usage=self._ledger.usage,
            seconds=time.monotonic() - self._started,
            verdict=verdict,
            saw_gold=self._ledger.saw_gold,
            turns_dropped=self._conversation.turns_dropped,
            sources=self._sources.cited(outputs),
            **self._confidence or NO_CONFIDENCE,
        )

    def _finish(self, answer: dspy.Prediction, trace: list[Any]) -> Result:
        """Return the caller's result. `trace` gets the steps that led to it."""
        is_prediction = isinstance(answer, dspy.Prediction)
        fields = self._answers.fields_of(answer) if is_prediction else {}
        if missing := [
            name for name in self._pattern.signature.output_fields if name not in fields
        ]:
            raise InputError(
                f"{type(self._pattern).__name__}.solve returned no {missing[0]!r}. Return the "
                "reply of a Role made with answers=True, or a dspy.Prediction of the outputs."
            )
        offer = self._answers.as_offered(answer)
        verdict = offer.verdict
        if isinstance(answer, Result):
            verdict = verdict or answer.run.verdict
            self._confidence = self._confidence or confidence_of(answer.run)
            if self.stop_reason == StopReason.FINISHED:
                self.stop_reason = answer.run.stop_reason
        trace += offer.trace
        record = self._record(self.outputs(answer), verdict)
        if history := self._conversation.next_history(record):
            record = replace(record, history=history)
        return result(fields, record)

    def _inputs(self, role: dspy.Module, fields: dict[str, Any]) -> dict[str, Any]:
        wanted = getattr(getattr(role, "signature", None), "input_fields", self.inputs)
        task = {name: self.inputs[name] for name in wanted if name in self.inputs}
        return snapshot(task | (role._in_prompt(fields) if isinstance(role, Role) else fields))
