"""Letting the `gepa` library propose instructions, while the runs and the choice stay ours.

GEPA (Agrawal et al., arXiv 2507.19457) picks a candidate that is best on some example, runs it on
a few training examples, and has a teacher rewrite one role's instruction. A rewrite that does
no worse on those examples enters our race, whose scores GEPA then picks by.
"""

import asyncio
import itertools
import logging
import math
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import dspy

from stratagem.data.splitting import distinct
from stratagem.modules.zero_shot import ZeroShot
from stratagem.optimizers.racing.execution import Purpose
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.running import Outcome
from stratagem.runtime.core.loops import off_loop
from stratagem.runtime.core.media import data_or_text, with_media_named
from stratagem.runtime.core.text import fields_text, readable, shorten
from stratagem.runtime.lm.adapter.prompt import instruction_of
from stratagem.runtime.lm.adapter.reply import fields_in_words
from stratagem.signatures.tuning import Rewrite

logger = logging.getLogger(__name__)

T = TypeVar("T")
Instructions = dict[str, str]  # By the role's path. GEPA calls this a candidate.

_MINIBATCH = 4
_LONGEST_VALUE = 1500  # Characters of an input, an answer or feedback that the teacher reads.
_MOST_TEACHER_FAILURES = 3  # In a row.


async def search_instructions(
    session: Session, *, teacher: dspy.BaseLM | None, seed: int, until: float
) -> None:
    """Race the winner so far with other instructions, until this share of the budget is used."""
    from gepa.api import optimize

    session.tunes_instructions = True
    base = session.race.winner.program
    start = {path: instruction_of(role.signature) for path, role in base.named_predictors()}
    demos = [demo for role in base.predictors() for demo in role.demos]
    training = distinct(session.parts.pool, without=demos) or session.parts.pool
    adapter = _Adapter(session, base, teacher, until=until, epoch=len(training) / _MINIBATCH)
    if not start or adapter.should_stop():
        return
    try:
        await off_loop(
            lambda: optimize(
                start,
                training,
                list(session.race.examples),
                adapter=adapter,  # type: ignore[arg-type]
                module_selector=adapter.next_role,  # type: ignore[arg-type]
                reflection_minibatch_size=min(_MINIBATCH, len(training)),
                # On so few examples a good rewrite often ties, and the teacher's call is paid for.
                acceptance_criterion="improvement_or_equal",
                stop_callbacks=adapter.should_stop,
                logger=adapter,
                seed=seed + len(session.race.candidates),  # A raised budget goes another way.
            )
        )
    finally:
        await adapter.close()
    adapter.raise_any_error()
    session.notes.append(adapter.summary)


class _Adapter:
    """GEPA's adapter. GEPA runs in a thread, and has all runs made on the search's event loop.

    Args:
        epoch: How many rounds it takes to see every training example.
    """

    def __init__(
        self,
        session: Session,
        base: dspy.Module,
        teacher: dspy.BaseLM | None,
        *,
        until: float,
        epoch: float,
    ) -> None:
        self._session = session
        self._base = base
        self._teacher = teacher
        self._until = until
        self._patience = 2 * math.ceil(epoch) + len(base.predictors())
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Any] | None = None
        self._is_closed = False
        self._error: BaseException | None = None
        self._selection = set(map(id, session.race.examples))
        self._turns = itertools.cycle(path for path, _ in base.named_predictors())
        self._calls_used, self._idle_rounds = 0, 0
        self._rewrites, self._raced = 0, 0
        self._teacher_failures: list[Outcome] = []

    @property
    def summary(self) -> str:
        writer = "The teacher" if self._teacher else "With no teacher, the model itself"
        said = f"{writer} wrote {self._rewrites} instructions, of which {self._raced} were raced."
        if failures := self._teacher_failures:
            return f"{said} Its last reply failed: {failures[-1].error}"
        return said

    def should_stop(self, gepa_state: Any = None) -> bool:
        """A round is idle if it has only examples that are right, or requests made before."""
        session = self._session
        is_idle = session.spending.used.calls == self._calls_used
        self._idle_rounds = self._idle_rounds + 1 if is_idle else 0
        self._calls_used = session.spending.used.calls
        return (
            self._is_closed
            or self._error is not None
            or self._idle_rounds > self._patience
            or len(self._teacher_failures) >= _MOST_TEACHER_FAILURES
            or session.race.is_unbeatable
            or session.share_used >= self._until
            or not session.affords(session.race.leader, len(self._selection) + 2 * _MINIBATCH)
        )

    def evaluate(
        self, batch: list[dspy.Example], candidate: Instructions, capture_traces: bool = False
    ) -> Any:
        """An example that has no score counts as 0 here. The race and the report leave it out."""
        from gepa.core.adapter import EvaluationBatch

        program = self._program(candidate)
        if id(batch[0]) in self._selection:
            outcomes = self._wait_for(self._race(program))
        else:
            self._session.runs.doing = "Trying instructions"
            outcomes = self._wait_for(self._session.runs.run(program, batch, purpose=Purpose.TRACE))
        scores = [outcome.score or 0 for outcome in outcomes]
        scores += [0] * (len(batch) - len(scores))
        return EvaluationBatch(outputs=[None] * len(batch), scores=scores, trajectories=outcomes)

    def next_role(
        self,
        state: Any,
        trajectories: list[Outcome],
        subsample_scores: list[float],
        candidate_idx: int,
        candidate: Instructions,
    ) -> list[str]:
        """The roles take turns, but one that had no part in these runs is passed over."""
        active = {demo.role for outcome in trajectories for demo in outcome.demos} or set(candidate)
        return [next(path for path in self._turns if path in active)]

    def make_reflective_dataset(
        self, candidate: Instructions, eval_batch: Any, components_to_update: list[str]
    ) -> dict[str, list[dict[str, str]]]:
        measured = [each for each in eval_batch.trajectories if each.score is not None]
        roles = dict(self._base.named_predictors())
        return {
            path: [_case(outcome, path, roles[path]) for outcome in measured]
            for path in components_to_update
        }

    def propose_new_texts(
        self,
        candidate: Instructions,
        reflective_dataset: Mapping[str, Sequence[Mapping[str, str]]],
        components_to_update: list[str],
    ) -> Instructions:
        (path,) = components_to_update
        cases = [fields_text(case) for case in reflective_dataset[path]]
        text = self._wait_for(self._rewrite(path, candidate[path], cases)) if cases else ""
        return {path: text} if text and text != candidate[path] else {}

    def log(self, message: str) -> None:
        logger.debug(message)

    async def close(self) -> None:
        """After Ctrl-C, GEPA's thread may go on for a moment, but gets no more runs."""
        self._is_closed = True
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])

    def raise_any_error(self) -> None:
        """GEPA goes on after a proposal that raised, or that the teacher's server failed."""
        if self._error:
            raise self._error
        failures = self._teacher_failures
        if len(failures) >= _MOST_TEACHER_FAILURES and failures[-1].score is None:
            assert failures[-1].error is not None
            raise failures[-1].error

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        async def unless_ended() -> T:
            if self._is_closed or self._error:
                work.close()
                raise self._error or asyncio.CancelledError
            self._task = asyncio.current_task()
            return await work

        try:
            return asyncio.run_coroutine_threadsafe(unless_ended(), self._loop).result()
        except Exception as error:
            self._error = error
            raise

    def _program(self, instructions: Instructions) -> dspy.Module:
        program = self._base.deepcopy()
        for path, role in program.named_predictors():
            if instructions[path] != instruction_of(role.signature):
                role.signature = role.signature.with_instructions(instructions[path])
        return program

    async def _race(self, program: dspy.Module) -> list[Outcome]:
        race = self._session.race
        entered = len(race.candidates)
        candidate = await self._session.enter(program, f"rewrite {entered} of the instructions")
        self._raced += len(race.candidates) - entered
        await race.see_through(candidate)
        return candidate.outcomes

    async def _rewrite(self, path: str, instruction: str, cases: list[str]) -> str:
        role = dict(self._base.named_predictors())[path]
        writer = ZeroShot(Rewrite)
        writer.set_lm(self._teacher or role.lm)
        brief = {
            "task": fields_in_words(role.signature),
            "instruction": instruction,
            "cases": cases,
        }
        self._session.runs.doing = "Rewriting an instruction"
        example = dspy.Example(brief).with_inputs(*brief)
        (outcome,) = await self._session.runs.run(writer, [example], purpose=Purpose.OUTPUTS)
        if outcome.prediction is None:
            self._teacher_failures.append(outcome)
            return ""
        self._teacher_failures.clear()
        self._rewrites += 1
        return str(outcome.prediction.new_instruction).strip()


def _case(outcome: Outcome, path: str, role: dspy.Predict) -> dict[str, str]:
    """One run as the teacher reads it. Of a role that was asked many times, the last time."""
    example, signature = outcome.example, role.signature
    seen = dict(outcome.demos).get(path, {})
    inputs = {name: seen[name] for name in signature.input_fields if name in seen}
    outputs = {name: seen[name] for name in signature.output_fields if name in seen}
    answer = dict(outcome.prediction or {})
    parts = {
        "It read": inputs or dict(example.inputs()),
        "It wrote": outputs,
        "The program answered": {} if answer.keys() <= outputs.keys() else answer,
        "The right answer": dict(example.labels()) if outcome.score != 1 else {},
    }
    case = {title: _text(values) for title, values in parts.items() if values}
    case["Score"] = f"{outcome.score:.2g} of 1"
    if feedback := outcome.feedback or str(outcome.error or ""):
        case["Feedback"] = shorten(feedback, _LONGEST_VALUE)
    return case


def _text(values: Mapping[str, Any]) -> str:
    plain = {name: data_or_text(with_media_named(value, [])) for name, value in values.items()}
    return fields_text({name: readable(value, _LONGEST_VALUE) for name, value in plain.items()})
