"""Reflexion (Shinn et al., arXiv 2303.11366)."""

import threading
from collections.abc import Callable, Iterable, MutableSequence
from dataclasses import replace
from typing import Any

import dspy

from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.modules.react import ReAct
from stratagem.runtime.authoring.judging import Evaluator
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.calling import Hook
from stratagem.runtime.common.errors import BudgetExceededError, InputError, ReplyError, check_count
from stratagem.runtime.common.record import FINISHED, OUT_OF_BUDGET, RunRecord, ToolStep
from stratagem.runtime.common.task import SignatureLike, signature_of
from stratagem.runtime.common.text import text_of
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run
from stratagem.signatures.reflexion import Reflect

# An actor that has used up its own retries has still made a whole attempt.
_WHOLE = frozenset({FINISHED, "round_limit", "trial_limit", "rollout_limit", "exhausted"})
_memory_lock = threading.Lock()


class Reflexion(Pattern, name="reflexion"):
    """Makes whole attempts until the evaluator passes one, and draws a lesson from each failure.

    If none passes, the best is returned, with the stop reason `trial_limit`, `bad_reply`, or that
    of the budget. An attempt that its own limits cut short never passes.

    Args:
        signature: The actor: any module, or a signature for ReAct with tools and for chain of
            thought without. Every predictor in it is shown the lessons.
        evaluator: `evaluator(inputs, prediction)`. It is required.
        threshold: The evaluator's passing score.
        tools: For the default actor, as are `demos`.
        max_trials: The most attempts.
        max_lessons: How many of the latest lessons are remembered.
        reflect: With False, plain retries: fresh samples and no lessons.
        memory: A list of yours that carries the lessons from call to call. It is not saved.
        reset: Called before each further attempt, to undo what the last did to the world.
    """

    search_settings = ({}, {"reflect": False})

    def __init__(
        self,
        signature: SignatureLike | dspy.Module,
        *,
        evaluator: Callable[..., Any] | None = None,
        threshold: float = 1.0,
        tools: Iterable[Any] = (),
        demos: Iterable[Any] = (),
        max_trials: int = 3,
        max_lessons: int = 3,
        reflect: bool = True,
        memory: MutableSequence[str] | None = None,
        reset: Callable[[], Any] | None = None,
        budget: Budget | None = None,
    ) -> None:
        module = _actor(signature, tools, demos)
        super().__init__(signature_of(module), budget=budget)
        check_count("max_trials", max_trials)
        check_count("max_lessons", max_lessons)
        if evaluator is None:
            raise InputError(
                "Reflexion needs to be told when an attempt has failed. Pass evaluator=, or "
                "--evaluator in the CLI. Without one, use SelfRefine."
            )
        if memory is not None and not (reflect and isinstance(memory, MutableSequence)):
            raise InputError("memory must be a list to keep lessons in, and needs reflect=True.")
        self.module = module
        self.evaluator = Evaluator(evaluator, threshold)
        self.max_trials = max_trials
        self.max_lessons = max_lessons
        self.memory = memory
        self.reflector = Role(self.signature, Reflect, reviews=True) if reflect else None
        self._reset = None if reset is None else Hook("reset", reset)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings().items() if name != "memory"}

    async def solve(self, run: Run) -> dspy.Prediction:
        memory = self.memory if self.memory is not None and self.reflector else []
        for trial in range(1, self.max_trials + 1):
            if trial > 1 and self._reset:
                run.check_budget()  # Or the last answer would be undone for nothing.
                await self._reset()
            lessons, failure = list(memory)[-self.max_lessons :], None
            try:
                with (
                    run.branch(fresh=trial > 1, restored=trial > 1 and bool(self._reset)),
                    run.noting(lessons=lessons),
                ):
                    answer = await run.ask(self.module)
            except (ReplyError, BudgetExceededError) as error:
                failure, ending = error, error.reason
                attempt, said = _calls(error.run), "It ended without an answer."
            else:
                run.offer(answer)
                record = getattr(answer, "run", None)
                ending = record.stop_reason if isinstance(record, RunRecord) else FINISHED
                verdict = await self.evaluator.judge(run, answer)
                verdict = replace(verdict, passed=verdict.passed and ending in _WHOLE)
                run.offer(answer, (verdict.passed, verdict.score), verdict)
                if verdict.passed:
                    return answer
                attempt = _calls(record) + [f"{k}: {text_of(v)}" for k, v in answer.items()]
                said = verdict.feedback or "It did not pass."
            if trial < self.max_trials and self.reflector:
                said += f" It was cut short: {ending}." * (ending not in _WHOLE)
                with run.noting(lessons=lessons):
                    reply = await run.ask(self.reflector, attempt=run.fitted(attempt), verdict=said)
                self._remember(memory, str(reply.reflection))
        if failure and run.best is None:
            raise failure
        run.stop_reason = ending if ending in OUT_OF_BUDGET else "trial_limit"
        return run.best

    def _remember(self, memory: MutableSequence[str], lesson: str) -> None:
        with _memory_lock:
            if lesson not in memory:
                memory.append(lesson)
            while len(memory) > self.max_lessons:
                del memory[0]


def _actor(signature: Any, tools: Iterable[Any], demos: Iterable[Any]) -> dspy.Module:
    if isinstance(signature, dspy.Module):
        if tools or demos:
            raise InputError("Give tools and demos to the module that acts, not to Reflexion.")
        return signature
    if tools or demos:
        return ReAct(signature, tools=tools, demos=demos)
    return ChainOfThought(signature)


def _calls(record: object) -> list[str]:
    """An attempt's thoughts, tool calls and results."""
    return [
        f"{step.purpose} {step.role}({text_of(step.args)}) gave: {step.observation}".lstrip()
        for step in (record.all_steps() if isinstance(record, RunRecord) else ())
        if isinstance(step, ToolStep)
    ]
