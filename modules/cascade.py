"""A cascade of a cheap module and a strong one (as in FrugalGPT, Chen et al., arXiv 2305.05176)."""

from typing import Any

import dspy

from stratagem.authoring import (
    Budget,
    InputError,
    Pattern,
    ReplyError,
    Result,
    Run,
    SignatureLike,
    Task,
    check_number,
)
from stratagem.modules.classifier import Classifier


class Cascade(Pattern, name="cascade"):
    """Asks a cheap module first, and a strong one only where the cheap one is unsure.

    If the strong one is past the budget or its reply can't be used, the cheap answer is returned,
    marked unsure.

    Args:
        signature: The cheap module, which must give `run.confidence`, as `Classifier` and
            `SelfConsistency` do. A signature stands for a `Classifier`.
        then: The strong module, with the same inputs and outputs.
        threshold: `then` runs below this confidence. By default it runs where the cheap module
            marks its answer unsure. A compile chooses it.
    """

    search_settings = ()
    module_options = ("then",)

    def __init__(
        self,
        signature: SignatureLike | dspy.Module,
        *,
        then: dspy.Module,
        threshold: float | None = None,
        budget: Budget | None = None,
    ) -> None:
        module = signature if isinstance(signature, dspy.Module) else Classifier(signature)
        super().__init__(Task(module).signature, budget=budget)
        if not isinstance(then, dspy.Module) or then is module:
            raise InputError(f"then must be another module, such as a FewShot, not {then!r}.")
        strong = Task(then).signature
        if not (
            self.signature.output_fields.keys() <= strong.output_fields.keys()
            and self.signature.input_fields.keys() >= strong.input_fields.keys()
        ):
            raise InputError(
                f"then must do the task {self.signature.signature!r}, not {strong.signature!r}."
            )
        if threshold is not None:
            check_number("threshold", threshold, least=0)
        self.module = module
        self.then = then
        self.threshold = threshold

    def settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold}

    async def solve(self, run: Run) -> dspy.Prediction:
        try:
            with run.branch() as first_try:
                cheap = await run.ask(self.module)
        except (ReplyError, dspy.ContextWindowExceededError):
            return await run.ask(self.then)
        if not isinstance(cheap, Result) or (confidence := cheap.run.confidence) is None:
            raise InputError(
                f"{type(self.module).__name__} gave no confidence, so a Cascade can't tell when "
                "to go on. Start with a Classifier that has labels, or with SelfConsistency."
            )
        is_unsure = cheap.run.unsure if self.threshold is None else confidence < self.threshold
        run.set_confidence(confidence, cheap.run.probabilities, unsure=is_unsure)
        if not is_unsure:
            run.keep(first_try)
            return cheap
        run.offer(cheap)
        strong = await run.ask(self.then)
        run.set_confidence(None)
        return strong
