"""Plan-and-Execute, as LangChain and LangGraph made it from Plan-and-Solve."""

from collections.abc import Iterable, Iterator
from typing import Any

import dspy

from stratagem.authoring import (
    Budget,
    Pattern,
    Role,
    Run,
    SignatureLike,
    StopReason,
    Toolbox,
    Worked,
    check_count,
    fold,
)
from stratagem.modules.react import ReAct
from stratagem.signatures.plan_and_execute import Conclude, Execute, planner, replanner
from stratagem.signatures.turns import answer_of, answer_type

MAX_TRIES_PER_STEP = 2


class PlanAndExecute(Pattern, name="plan-and-execute"):
    """A planner lists steps in plain words, a ReAct agent does the first, and a replanner answers
    or lists what remains.

    If the loop ends first, one more call answers from the results. The stop reason is then
    `step_limit`, `replan_limit`, `no_progress`, `bad_reply`, or that of the budget.

    Args:
        tools: Functions, `Tool`s, `dspy.Tool`s or modules.
        demos: `Worked` examples, or earlier runs.
        max_steps: The maximum number of steps executed.
        max_replans: The maximum number of replanner calls. The last plan is then followed as is.
        max_turns: The maximum number of executor turns per step.
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        tools: Iterable[Any] = (),
        demos: Iterable[Any] = (),
        max_steps: int = 8,
        max_replans: int = 8,
        max_turns: int = 4,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(signature, budget=budget)
        check_count("max_steps", max_steps)
        check_count("max_replans", max_replans, least=0)
        check_count("max_turns", max_turns)
        self.tools = Toolbox(tools, required=True)
        self.max_steps = max_steps
        self.max_replans = max_replans
        listed = "; ".join(f"{tool.name}: {tool.description}".strip(": ") for tool in self.tools)
        step = Role(self.signature, Execute)
        self._names = step.renamed
        self.planner = Role(self.signature, planner(listed, max_steps))
        self.executor = ReAct(step.signature, tools=self.tools, max_steps=max_turns)
        self.replanner = Role(
            self.signature, replanner(listed, max_steps, answer_type(self.signature))
        )
        self.conclude = Role(self.signature, Conclude, answers=True)
        self.add_demos(demos)

    async def solve(self, run: Run) -> dspy.Prediction:
        done: list[str] = []
        tried: list[str] = []
        async with run.reserve(calls=1, findings=done):
            plan = (await run.ask(self.planner)).plan
            while plan:
                if len(tried) == self.max_steps:
                    run.stop_reason = StopReason.STEP_LIMIT
                    break
                step, *remaining = plan
                reply = await run.ask(
                    self.executor, **self._for_executor(done=run.fitted(done), step=step)
                )
                done.append(_line(step, reply[self._names["result"]]))
                tried.append(fold(step))
                if len(tried) > self.max_replans:
                    if self.max_replans:
                        run.stop_reason = StopReason.REPLAN_LIMIT
                    plan = remaining
                    continue
                reply = await run.ask(self.replanner, done=run.fitted(done), remaining=remaining)
                if not isinstance(reply.decision, list):
                    return answer_of(self.signature, reply.decision)
                unchanged = list(map(fold, reply.decision)) == list(map(fold, plan))
                plan = reply.decision
                if unchanged or (plan and tried.count(fold(plan[0])) >= MAX_TRIES_PER_STEP):
                    run.stop_reason = StopReason.NO_PROGRESS
                    break
        return await run.ask(self.conclude, done=run.fitted(done))

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        worked.check(self.signature, self.tools, complete=True)
        steps = [step.purpose or f"Use {step.tool}." for step in worked.steps]
        results = [evidence.text for evidence in worked.evidence]
        done = list(map(_line, steps, results))
        yield self.planner, self.planner.demo(worked.inputs, plan=steps)
        for at, call in enumerate(worked.calls):
            inputs = worked.inputs | self._for_executor(done=done[:at], step=steps[at])
            made = {**call.model_dump(), "purpose": steps[at], "result": results[at]}
            outputs = self._for_executor(result=results[at])
            yield from self.executor.demos_from(
                Worked(inputs=inputs, steps=[made], outputs=outputs)
            )
            rest = steps[at + 1 :]
            fields = {"done": done[: at + 1], "remaining": rest, "decision": rest or worked.outputs}
            yield self.replanner, self.replanner.demo(worked.inputs, **fields)
        yield self.conclude, self.conclude.demo(worked.fields, done=done)

    def _for_executor(self, **fields: Any) -> dict[str, Any]:
        return {self._names[name]: value for name, value in fields.items()}


def _line(step: str, result: str) -> str:
    return f"{step} Result: {result}"
