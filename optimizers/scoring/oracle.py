"""An evaluator that knows the right answers, as in the papers' HotpotQA runs."""

from collections.abc import Callable, Iterable
from typing import Any

import dspy

from stratagem.data.splitting import input_key
from stratagem.optimizers.scoring.running import Metric, check_metric, checked_examples
from stratagem.runtime.core.errors import InputError


def oracle(
    examples: Iterable[dspy.Example], metric: Metric
) -> Callable[[dict[str, Any], dspy.Prediction], dspy.Prediction]:
    """Create an evaluator that scores an answer against its example's label, with no feedback.

    Production has no labels, so a score reached with it is an upper bound. Runs, evaluations and
    reports say that it was used.
    """
    check_metric(metric)
    listed = checked_examples(examples, "examples")
    names = sorted(listed[0].inputs().keys())
    by_input = {input_key(example, names): example for example in listed}

    def evaluator(inputs: dict[str, Any], prediction: dspy.Prediction) -> dspy.Prediction:
        if (example := by_input.get(input_key(inputs, names))) is None:
            raise InputError("The oracle has no example with this input. Give it every example.")
        return dspy.Prediction(score=float(metric(example, prediction)), saw_gold=True)

    return evaluator
