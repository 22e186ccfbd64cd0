"""A cascade of a cheap module and a strong one (as in FrugalGPT, Chen et al., arXiv 2305.05176)."""

from collections.abc import Mapping
from typing import Any

import dspy
import pydantic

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
from stratagem.modules.classifying.state import Certificate


class Cascade(Pattern, name="cascade"):
    """Asks a cheap module first, and a strong one only where the cheap one is unsure.

    If the strong one is past the budget or its reply can't be used, the cheap answer is returned,
    marked unsure.

    Args:
        signature: The cheap module, which must give `run.confidence`, as `Classifier`, `RAG` and
            `SelfConsistency` do. A signature stands for a `Classifier`.
        then: The strong module, with the same inputs and outputs.
        threshold: `then` runs below this confidence. By default it runs where the cheap module
            marks its answer unsure. A compile chooses it. `then` always runs at a confidence of 0,
            which a `Classifier` gives to an input unlike its training rows, and a `RAG` to a
            question that its documents don't answer.
        certificate: Set by a compile with `min_accuracy`. It says which answers of `then` were
            shown to keep that accuracy. The others are marked unsure.
    """

    search_settings = ()
    module_options = ("then",)

    def __init__(
        self,
        signature: SignatureLike | dspy.Module,
        *,
        then: dspy.Module,
        threshold: float | None = None,
        certificate: Mapping[str, float] | None = None,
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
        try:
            self.certificate = certificate and Certificate.model_validate(certificate).model_dump()
        except pydantic.ValidationError:
            raise InputError(
                f"{certificate!r} is not a certificate. Compile with min_accuracy to get one."
            ) from None

    def settings(self) -> dict[str, Any]:
        certified = {"certificate": self.certificate} if self.certificate else {}
        return {"threshold": self.threshold, **certified}

    async def solve(self, run: Run) -> dspy.Prediction:
        try:
            with run.branch() as first_try:
                cheap = await run.ask(self.module)
        except (ReplyError, dspy.ContextWindowExceededError):
            return await self._escalate(run, is_novel=False)
        if not isinstance(cheap, Result) or (confidence := cheap.run.confidence) is None:
            raise InputError(
                f"{type(self.module).__name__} gave no confidence, so a Cascade can't tell when "
                "to escalate. Start with a Classifier that has labels, a RAG or SelfConsistency."
            )
        is_unsure = cheap.run.unsure if self.threshold is None else confidence < self.threshold
        is_unsure = is_unsure or confidence == 0
        run.set_confidence(confidence, cheap.run.probabilities, unsure=is_unsure)
        if not is_unsure:
            run.keep(first_try)
            return cheap
        run.offer(cheap)
        return await self._escalate(run, is_novel=confidence == 0)

    async def _escalate(self, run: Run, *, is_novel: bool) -> dspy.Prediction:
        """Ask the strong module. No certificate covers an input unlike the training rows."""
        strong = await run.ask(self.then)
        run.set_confidence(None)
        if self.certificate:
            record = strong.run if isinstance(strong, Result) else None
            own, probabilities = (
                (record.confidence, record.probabilities) if record else (None, None)
            )
            unsure = is_novel or (1 if own is None else own) < self.certificate["threshold"]
            if unsure or own is not None:
                run.set_confidence(0.0 if is_novel else own or 0.0, probabilities, unsure=unsure)
        return strong
