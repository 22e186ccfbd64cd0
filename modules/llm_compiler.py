"""LLMCompiler (Kim et al., arXiv 2312.04511)."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import dspy

from stratagem.runtime.authoring.planning import PlanningPattern
from stratagem.runtime.authoring.worked import Worked, as_worked
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.errors import check_count
from stratagem.runtime.common.task import SignatureLike, unused_name
from stratagem.runtime.common.text import as_text, bulleted
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run
from stratagem.signatures.llm_compiler import joiner
from stratagem.signatures.plans import Evidence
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
        stream: Whether steps without side effects start while the plan is being written.
        concurrency: The most tool calls at once.
        model_tool: Whether the model itself is the tool `llm`.
        max_steps: The longest plan.
        repairs: How many times a faulty plan is sent back.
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
        self._replan = unused_name("replan", self.signature.output_fields)
        self.joiner = Role(self.signature, joiner(answer_type(self.signature), self._replan))
        self.add_demos(as_worked(demos))

    async def solve(self, run: Run) -> dspy.Prediction:
        executor, history = self.executor(run, self.concurrency), list[Turn]()
        async with run.reserve(calls=1, findings=executor.evidence), executor:
            for replans_left in range(self.max_replans, -1, -1):
                early = run.streaming(self.planner, "plan", executor.start_early)
                with run.branch() as planning, early if self.stream else nullcontext():
                    plan = await self.make_plan(run, executor, run.fitted(history))
                results = await executor.execute(plan)
                if not results or any(item.status == "done" for item in results):
                    run.keep(planning)
                if not replans_left:
                    if history:
                        run.stop_reason = "replan_limit"
                    break
                evidence = run.fitted(self.evidence_text(executor.evidence))
                decision = (await run.ask(self.joiner, evidence=evidence)).decision
                if self._replan not in decision:
                    return answer_of(self.signature, decision)
                first = max((item.step.id for item in executor.evidence), default=0) + 1
                response = (
                    f"Results:\n{bulleted(self.evidence_text(results))}\n"
                    f"Missing:\n{bulleted([decision[self._replan]])}\n"
                    f"Plan further steps, numbered from {first}. They may cite these results, and "
                    "must repeat no call."
                )
                history.append(Turn(reply=self.plan_reply(plan), response=response))
        evidence = run.fitted(self.evidence_text(executor.evidence))
        return await run.ask(self.solver, evidence=evidence)

    def caption(self, item: Evidence) -> str:
        return f"{item.step.purpose} {item.step.tool}({as_text(item.step.args)})".strip()

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        yield from super().demos_from(worked)
        if worked.is_complete:
            evidence = self.evidence_text(worked.evidence)
            yield (
                self.joiner,
                self.joiner.demo(worked.inputs, evidence=evidence, decision=worked.outputs),
            )
