"""Chain of thought (Wei et al., arXiv 2201.11903; without demos, Kojima et al., 2205.11916)."""

import dspy

from stratagem.authoring import Budget, Pattern, Role, Run, SignatureLike
from stratagem.signatures.chain_of_thought import Reason


class ChainOfThought(Pattern, name="chain-of-thought"):
    """One call that writes out its `reasoning` before the outputs."""

    def __init__(self, signature: SignatureLike, *, budget: Budget | None = None) -> None:
        super().__init__(signature, budget=budget)
        self.predict = Role(self.signature, Reason, answers=True)

    async def solve(self, run: Run) -> dspy.Prediction:
        return await run.ask(self.predict)
