"""LLMCompiler (Kim et al., arXiv 2312.04511)."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import dspy

from stratagem.authoring import (
    Budget,
    PlanningPattern,
    Role,
    Run,
    SignatureLike,
    StopReason,
    Task,
    Worked,
    bulleted,
    check_count,
    readable,
)
from stratagem.signatures.llm_compiler import joiner
from stratagem.signatures.plans import Evidence, Plan
from stratagem.signatures.turns import Turn, answer_of, answer_type


class LLMCompiler(PlanningPattern, name="llm-compiler"):
    """A planner writes a graph of calls, each starts when its inputs are ready, and a joiner
    answers or asks for a new plan.

    In the last round the solver takes the joiner's place, and can only answer. If the joiner had
    asked for every replan, the stop reason is `replan_limit`; if a later reply was beyond repair,
    `bad_reply`.

    Args:
        tools: Functions, `Tool`s, `dspy.Tool`s or modules.
        demos: `Worked` examples, or earlier runs.
        max_replans: How many plans may follow the first.
        stream: Whether steps with read-only tools start while the plan is being written.
        concurrency: The maximum number of concurrent tool calls.
        model_tool: Whether the model itself is the tool `llm`.
        max_steps: The maximum number of steps in a plan.
        repairs: How many times an invalid plan is sent back for repair.
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        tools: Iterable[Any] = (),
        demos: Iterable[Any] = (),
        max_replans: int = 2,
        stream: bool = True,
        concurrency: int = 16,
        model_tool: bool = False,
        max_steps: int = 20,
        repairs: int = 2,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(
            signature,
            tools=tools,
            model_tool=model_tool,
            max_steps=max_steps,
            repairs=repairs,
            budget=budget,
        )
        check_count("max_replans", max_replans, least=0)
        check_count("concurrency", concurrency)
        self.max_replans = max_replans
        self.stream = stream
        self.concurrency = concurrency
        self._replan = Task(self.signature).unused_name("replan")
        self.joiner = Role(self.signature, joiner(answer_type(self.signature), self._replan))
        self.add_demos(demos)

    async def solve(self, run: Run) -> dspy.Prediction:
        executor = self.executor(run, self.concurrency)
        rounds: list[Turn] = []  # The earlier plans, each with its results and what they lacked.
        async with run.reserve(calls=1, findings=executor.evidence), executor:
            plan = await self._plan_and_execute(run, executor, rounds)
            for _ in range(self.max_replans):
                decision = await self._join(run, executor.evidence)
                if self._replan not in decision:
                    return answer_of(self.signature, decision)
                rounds.append(self._replan_turn(plan, executor.evidence, decision[self._replan]))
                plan = await self._plan_and_execute(run, executor, rounds)
            if self.max_replans:
                run.stop_reason = StopReason.REPLAN_LIMIT
        evidence = run.fitted(self.evidence_text(executor.evidence))
        return await run.ask(self.solver, evidence=evidence)

    async def _plan_and_execute(self, run: Run, executor: Any, rounds: list[Turn]) -> Plan:
        """Make a plan and execute it. With `stream`, steps start while it is being written."""
        early = run.streaming(self.planner, "plan", executor.start_early)
        with run.branch() as planning, early if self.stream else nullcontext():
            plan = await self.make_plan(run, executor, run.fitted(rounds))
        results = await executor.execute(plan)
        if not results or any(item.status == "done" for item in results):
            run.keep(planning)  # A plan with no successful step is not a demo.
        return plan

    async def _join(self, run: Run, evidence: list[Evidence]) -> Any:
        """Return the joiner's decision: the task's outputs, or a request for a new plan."""
        reply = await run.ask(self.joiner, evidence=run.fitted(self.evidence_text(evidence)))
        return reply.decision

    def _replan_turn(self, plan: Plan, evidence: list[Evidence], missing: str) -> Turn:
        results = [item for item in evidence if item.step in plan.steps]
        first = max((item.step.id for item in evidence), default=0) + 1
        response = (
            f"Results:\n{bulleted(self.evidence_text(results))}\n"
            f"Missing:\n{bulleted([missing])}\n"
            f"Plan further steps, numbered from {first}. They may cite these results, and "
            "must repeat no call."
        )
        return Turn(reply=self.plan_reply(plan), response=response)

    def caption(self, item: Evidence) -> str:
        return f"{item.step.purpose} {item.step.tool}({readable(item.step.args)})".strip()

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        yield from super().demos_from(worked)
        if worked.is_complete:
            evidence = self.evidence_text(worked.evidence)
            yield (
                self.joiner,
                self.joiner.demo(worked.inputs, evidence=evidence, decision=worked.outputs),
            )
