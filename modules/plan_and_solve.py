"""Plan-and-Solve prompting (Wang et al., arXiv 2305.04091)."""

import dspy

from stratagem.authoring import Budget, Pattern, Role, Run, SignatureLike
from stratagem.signatures.plan_and_solve import PlanThenCalculate, PlanThenReason, PlanThenSolve


class PlanAndSolve(Pattern, name="plan-and-solve"):
    """One call that writes a `plan`, carries it out in `working`, and answers. It has no tools.

    Args:
        plus: PS+, which first lists the `variables` and asks for care at each step.
        numeric: Whether PS+ is worded for arithmetic. By default, if an output is a number.
    """

    search_settings = ({}, {"plus": False})

    def __init__(
        self,
        signature: SignatureLike,
        *,
        plus: bool = True,
        numeric: bool | None = None,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(signature, budget=budget)
        if numeric is None:
            outputs = self.signature.output_fields.values()
            numeric = any(field.annotation in (int, float) for field in outputs)
        wording = (PlanThenCalculate if numeric else PlanThenReason) if plus else PlanThenSolve
        self.predict = Role(self.signature, wording, answers=True)

    async def solve(self, run: Run) -> dspy.Prediction:
        return await run.ask(self.predict)
