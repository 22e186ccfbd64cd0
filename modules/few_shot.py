"""Few-shot prompting (Brown et al., arXiv 2005.14165; nearest demos, Liu et al., 2101.06804)."""

from collections.abc import Iterable, Mapping
from typing import Any

import dspy

from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.errors import InputError, check_count
from stratagem.runtime.common.task import (
    SignatureLike,
    as_signature,
    checked_demo,
    own_instructions,
)
from stratagem.runtime.demos.retrieval import Embedder
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run


class FewShot(Pattern, name="few-shot"):
    """One call that shows worked examples before the input.

    Args:
        role: Who the model is, such as "You sort the tickets of a web shop."
        instructions: What it is to do, after any instructions in the signature.
        demos: Examples or dicts that hold the inputs and the outputs.
        nearest: Show only so many demos: those most like each input. This gives up the
            server's prefix cache, so each call reads its demos anew.
        embedder: A `dspy.Embedder` to measure likeness with, in place of BM25.
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        role: str | None = None,
        instructions: str | None = None,
        demos: Iterable[dspy.Example | Mapping[str, Any]] = (),
        nearest: int | None = None,
        embedder: Embedder | None = None,
        budget: Budget | None = None,
    ) -> None:
        task = as_signature(signature)
        if role or instructions:
            parts = (role, own_instructions(task), instructions)
            task = task.with_instructions("\n".join(filter(None, parts)))
        super().__init__(task, budget=budget)
        if nearest is not None:
            check_count("nearest", nearest)
        elif embedder is not None:
            raise InputError("An embedder finds the nearest demos. Say how many, as in nearest=4.")
        self.predict = Role(task, answers=True)
        self.predict.demos = [
            checked_demo(task, demo, f"Demo {at}") for at, demo in enumerate(demos, 1)
        ]
        self.predict.nearest = nearest
        self.predict.embedder = embedder

    def settings(self) -> dict[str, Any]:
        return {}  # Every option has become part of the signature or of the role.

    async def solve(self, run: Run) -> dspy.Prediction:
        return await run.ask(self.predict)
