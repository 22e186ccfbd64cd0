"""Plan-and-Solve's one role, in its three wordings."""

import dspy


class PlanThenSolve(dspy.Signature):
    """Understand the problem and plan its solution. Then carry out the plan, step by step."""

    plan: list[str] = dspy.OutputField()
    working: str = dspy.OutputField()


class PlanThenCalculate(dspy.Signature):
    """List the problem's quantities with their values, and plan its solution. Then carry out \
the plan, writing down each intermediate result. Take care with arithmetic and common sense."""

    variables: list[str] = dspy.OutputField()
    plan: list[str] = dspy.OutputField()
    working: str = dspy.OutputField()


class PlanThenReason(dspy.Signature):
    """List the facts that bear on the problem, and plan its solution. Then carry out the plan, \
writing down what each step shows. Take care with logic and common sense."""

    variables: list[str] = dspy.OutputField()
    plan: list[str] = dspy.OutputField()
    working: str = dspy.OutputField()
