"""Reflexion (Shinn et al., arXiv 2303.11366)."""

import threading
from collections.abc import Callable, Iterable, MutableSequence
from typing import Any

import dspy

from stratagem.authoring import (
    Attempt,
    Attempts,
    Budget,
    Evaluator,
    Hook,
    InputError,
    Pattern,
    Role,
    Run,
    SignatureLike,
    StopReason,
    Task,
    Toolbox,
    ToolStep,
    check_count,
    readable,
)
from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.modules.react import ReAct
from stratagem.signatures.reflexion import Reflect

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
        memory: A list of yours that carries the lessons from call to call, so that one caller's
            may reach another's prompt. It is not saved, and a search leaves it out.
        reset: Called before each further attempt, to undo what the last did to the world.
            Without it, an earlier attempt's call is made again only if its tool is read-only.
            The world stays as the last attempt left it, even if an earlier answer is returned.
    """

    search_settings = ({}, {"reflect": False})
    shared_state = ("memory",)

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
        judge = None if evaluator is None else Evaluator(evaluator, threshold)
        module = _actor(judge.task_for(signature) if judge else signature, tools, demos)
        super().__init__(Task(module).signature, budget=budget)
        check_count("max_trials", max_trials)
        check_count("max_lessons", max_lessons)
        if judge is None:
            raise InputError(
                "Reflexion needs to be told when an attempt has failed. Pass evaluator=, or "
                "--evaluator in the CLI. Without one, use SelfRefine."
            )
        if memory is not None and not (reflect and isinstance(memory, MutableSequence)):
            raise InputError("memory must be a list to keep lessons in, and needs reflect=True.")
        if max_trials > 1 and not reset and (names := Toolbox.undeclared_in(module, foreign=True)):
            raise InputError(
                f"Each attempt would repeat any side effects of {', '.join(names)}. Declare them "
                "with @stratagem.read_only, use stratagem.ReAct as the actor, or pass reset=."
            )
        self.module = module
        self.evaluator = judge
        self.max_trials = max_trials
        self.max_lessons = max_lessons
        self.memory = memory
        self.reflector = Role(self.signature, Reflect, reviews=True) if reflect else None
        self._reset = None if reset is None else Hook("reset", reset, gives_result=False)

    async def solve(self, run: Run) -> dspy.Prediction:
        attempts = Attempts(run, self.evaluator)
        memory = self.memory if self.memory is not None and self.reflector else []
        for trial in range(1, self.max_trials + 1):
            if trial > 1:
                await self._reset_world(run)
            with run.noting(lessons=list(memory)[-self.max_lessons :]):
                attempt = await self._act(attempts, trial)
                await attempts.judge(attempt)
                if attempt.passed:
                    return attempt.answer
                if trial < self.max_trials and self.reflector:
                    self._remember(memory, await self._reflect(run, attempt))
        attempts.stop(StopReason.TRIAL_LIMIT)
        return attempts.best()

    async def _reset_world(self, run: Run) -> None:
        if self._reset:
            run.check_budget()  # Or the last answer would be undone for nothing.
            await self._reset()

    async def _act(self, attempts: Attempts, trial: int) -> Attempt:
        """Later trials are samples, so that they can differ from the first."""
        is_retry = trial > 1
        was_reset = is_retry and self._reset is not None
        return await attempts.make(self.module, fresh=is_retry, restored=was_reset)

    async def _reflect(self, run: Run, attempt: Attempt) -> str:
        """The lesson that the reflector draws from a failed attempt."""
        trajectory = run.fitted(_trajectory(attempt))
        reply = await run.ask(self.reflector, attempt=trajectory, verdict=_why_it_failed(attempt))
        return str(reply.reflection)

    def _remember(self, memory: MutableSequence[str], lesson: str) -> None:
        with _memory_lock:  # Calls in several threads may share the user's list.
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


def _trajectory(attempt: Attempt) -> list[str]:
    """Its thoughts, tool calls and results, and then its answer."""
    calls = [
        f"{step.purpose} {step.role}({readable(step.args)}) gave: {step.observation}".lstrip()
        for step in (attempt.record.all_steps() if attempt.record else ())
        if isinstance(step, ToolStep)
    ]
    fields = dict(attempt.answer).items() if attempt.answer is not None else ()
    return calls + [f"{name}: {readable(value)}" for name, value in fields]


def _why_it_failed(attempt: Attempt) -> str:
    if attempt.verdict is None:
        said = "It ended without an answer."
    else:
        said = attempt.verdict.feedback or "It did not pass."
    return f"{said} It was cut short: {attempt.stop_reason}." if attempt.was_cut_short else said
