"""Zero-shot prompting."""

import dspy

from stratagem.authoring import Budget, Pattern, Role, Run, SignatureLike


class ZeroShot(Pattern, name="zero-shot"):
    """One call that asks for the outputs directly."""

    search_settings = ()  # Until it has demos, FewShot is the same.

    def __init__(self, signature: SignatureLike, *, budget: Budget | None = None) -> None:
        super().__init__(signature, budget=budget)
        self.predict = Role(self.signature, answers=True)

    async def solve(self, run: Run) -> dspy.Prediction:
        return await run.ask(self.predict)
