"""Asking the language model for a label."""

from dataclasses import dataclass
from typing import Any

import dspy
import numpy as np

from stratagem.authoring import Role, Run, bulleted
from stratagem.modules.classifying.examples import Examples


@dataclass(frozen=True)
class LMPrediction:
    """The LM's prediction for one input, with labels as indices.

    Attributes:
        probabilities: For each label of the shortlist, if the server gave them.
    """

    shortlist: list[int]
    chosen: list[int]
    probabilities: list[float] | None


def shortlist_of(scores: Any, size: int) -> list[int]:
    """Return the top labels in index order, so that the prompt doesn't reveal their ranking."""
    return sorted(np.argsort(-scores, kind="stable")[:size].tolist())


async def query_model(
    run: Run, role: Role, examples: Examples, shortlist: list[int], demos: list[Any]
) -> LMPrediction:
    """Ask the LM for a label. On a context overflow, retry with the nearer half of the demos."""
    labels, signature = examples.labels, _signature(role, examples, shortlist)
    name, values = labels.output.name, [labels.values[at] for at in shortlist]
    while True:
        try:
            if labels.are_several:
                reply, probabilities = await run.ask(role, signature=signature, demos=demos), None
            else:
                choice = await run.choose(role, name, values, signature=signature, demos=demos)
                reply, probabilities = choice.reply, choice.probabilities
            return LMPrediction(shortlist, list(labels.positions_in(reply)), probabilities)
        except dspy.ContextWindowExceededError:
            if not demos:
                raise
            demos = demos[(len(demos) + 1) // 2 :]


def _signature(role: Role, examples: Examples, shortlist: list[int]) -> Any:
    labels = examples.labels
    name = labels.output.name
    signature = role.narrowed(**{name: labels.narrowed_type(shortlist)})
    described = [at for at in shortlist if at in examples.descriptions]
    if not described:
        return signature
    own = signature.output_fields[name].json_schema_extra.get("desc") or ""
    own = "" if own == f"${{{name}}}" else f"{own} "  # DSPy's stand-in for no description.
    meanings = bulleted([f"{labels.names[at]}: {examples.descriptions[at]}" for at in described])
    return signature.with_updated_fields(name, desc=f"{own}The labels mean:\n{meanings}")
