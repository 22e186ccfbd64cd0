"""The base class of patterns that plan their tool calls."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import dspy

from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.checks import check_count, check_number
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.limits import MAX_PLAN_STEPS
from stratagem.runtime.core.task import SignatureLike
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.plan_executor import PlanExecutor
from stratagem.runtime.tools.plan_validation import as_shown, step_type
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox
from stratagem.signatures.plans import Evidence, Plan
from stratagem.signatures.rewoo import AskModel, Solve, planner
from stratagem.signatures.turns import Turn

MODEL_TOOL = "llm"


class PlanningPattern(Pattern):
    """A planner, a solver, and optionally the model as a tool. A subclass adds the loop."""

    def __init__(
        self,
        signature: SignatureLike,
        *,
        tools: Iterable[Any],
        model_tool: bool,
        max_steps: int,
        repairs: int,
        budget: Budget | None,
    ) -> None:
        super().__init__(signature, budget=budget)
        check_count("max_steps", max_steps)
        check_number("max_steps", max_steps, least=1, most=MAX_PLAN_STEPS)
        check_count("repairs", repairs, least=0)
        self.repairs = repairs
        self.tools = Toolbox(tools)
        if model_tool and MODEL_TOOL in self.tools:
            raise InputError(f"The model is the tool {MODEL_TOOL!r}. Give yours another name.")
        model_as_tool = [Tool(_llm, name=MODEL_TOOL, side_effects=False)] if model_tool else []
        self._all_tools = Toolbox([*self.tools, *model_as_tool], required=True)
        self.planner = Role(self.signature, planner(step_type(self._all_tools), max_steps))
        self.llm = dspy.Predict(AskModel) if model_tool else None
        self.solver = Role(self.signature, Solve, answers=True)

    def executor(self, run: Run, concurrency: int) -> PlanExecutor:
        """Return the executor that validates and runs this run's plans."""

        async def query_model(request: str) -> Any:
            return (await run.ask(self.llm, request=request)).response

        functions: dict[str, Callable[..., Awaitable[Any]]] = (
            {MODEL_TOOL: query_model} if self.llm else {}
        )
        return PlanExecutor(run, self._all_tools, concurrency=concurrency, functions=functions)

    async def make_plan(self, run: Run, executor: PlanExecutor, history: list[Turn]) -> Plan:
        """Return a valid plan. An invalid one is sent back for repair, up to `repairs` times."""

        def objection(reply: dspy.Prediction) -> str | None:
            problems = executor.faults(Plan(steps=reply.plan))
            return " ".join(problems[:5]) or None

        reply = await run.insist(self.planner, objection, self.repairs, history=history)
        return Plan(steps=reply.plan)

    def plan_reply(self, plan: Plan) -> dict[str, Any]:
        """Return the planner's reply that would give this plan."""
        return {"plan": as_shown(plan, self._all_tools)}

    def evidence_text(self, evidence: Iterable[Evidence]) -> list[str]:
        """Return a line for each step's result, labelled by `caption`."""
        return [f"{item.step.id}. {self.caption(item)}: {_outcome(item)}" for item in evidence]

    def caption(self, item: Evidence) -> str:
        """Return the label for a step's result."""
        return item.step.purpose or item.step.tool

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        worked.check(self.signature, self._all_tools)
        yield (
            self.planner,
            self.planner.demo(worked.inputs, history=[], **self.plan_reply(worked.plan)),
        )
        if worked.is_complete:
            evidence = self.evidence_text(worked.evidence)
            yield self.solver, self.solver.demo(worked.fields, evidence=evidence)


def _outcome(item: Evidence) -> str:
    return item.text if item.status == "done" else f"({item.status}) {item.text}"


def _llm(request: str) -> str:
    """Asks a language model, say to pick the value that a later step needs out of a result."""
    raise InputError("The model serves as a tool only inside a run of its pattern.")
