"""ReWOO (Xu et al., arXiv 2305.18323)."""

from collections.abc import Iterable
from typing import Any

import dspy

from stratagem.authoring import Budget, PlanningPattern, Run, SignatureLike


class ReWOO(PlanningPattern, name="rewoo"):
    """One call plans every step, a worker runs them in order, and one call answers.

    The planner never sees a result, so observations are sent to the model only once.

    Args:
        tools: Functions, `Tool`s, `dspy.Tool`s or modules.
        demos: `Worked` examples, or earlier runs.
        model_tool: Whether the model itself is the tool `llm`, to reduce a result to a value.
        max_steps: The maximum number of steps in a plan.
        repairs: How many times an invalid plan is sent back for repair.
    """

    search_settings = ({"model_tool": False},)

    def __init__(
        self,
        signature: SignatureLike,
        *,
        tools: Iterable[Any] = (),
        demos: Iterable[Any] = (),
        model_tool: bool = True,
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
        self.add_demos(demos)

    async def solve(self, run: Run) -> dspy.Prediction:
        worker = self.executor(run, concurrency=1)
        async with run.reserve(calls=1), worker:
            await worker.execute(await self.make_plan(run, worker, history=[]))
        return await run.ask(self.solver, evidence=run.fitted(self.evidence_text(worker.evidence)))
