"""An LM judge as a metric, and its agreement with human verdicts."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.optimizers.evaluation import evaluate
from stratagem.optimizers.grades import Grade
from stratagem.optimizers.metrics.comparison import named_outputs, reference_labels
from stratagem.optimizers.outcome import checked_examples
from stratagem.optimizers.statistics import Score, summarize
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.text import fields_text
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run
from stratagem.signatures.tuning import Judgement


def judge(rubric: str, lm: dspy.BaseLM | None = None) -> "Judge":
    """Create a metric that asks a model whether an answer meets the rubric, and scores 1 or 0.

    The model sees the inputs, the example's labels if it has any, and the answer. Its calls count
    in the budget. If it fails, the example is not measured.

    Args:
        lm: The judge's model. Defaults to the configured one.
    """
    if not (isinstance(rubric, str) and rubric.strip()):
        raise InputError(f"The rubric must say in words what a good answer is, not {rubric!r}.")
    if lm is not None and not isinstance(lm, dspy.BaseLM):
        raise InputError(f"lm must be a model, as connect returns, not {lm!r}.")
    return Judge(rubric, lm)


@dataclass(frozen=True)
class Agreement:
    """How a judge's verdicts compare with your own.

    Attributes:
        score: The fraction of the answers on which they agree.
        kappa: Cohen's kappa: 1 for full agreement, and 0 for chance agreement.
        too_lenient: The number of false passes. `too_strict` is the number of false failures.
        unmeasured: The number of answers without a verdict. The score counts them as missing.
    """

    score: Score
    kappa: float
    too_lenient: int
    too_strict: int
    unmeasured: int

    def __str__(self) -> str:
        return (
            f"The judge agrees on {self.score}, with a kappa of {self.kappa:.2f}. It passed "
            f"{self.too_lenient} bad answers and failed {self.too_strict} good ones."
        )


class _Judging(Pattern):
    def __init__(self) -> None:
        super().__init__(Judgement)
        self.predict = Role(self.signature, answers=True)

    async def solve(self, run: Run) -> dspy.Prediction:
        return await run.ask(self.predict)


class Judge:
    """The metric that `judge` creates."""

    def __init__(self, rubric: str, lm: dspy.BaseLM | None) -> None:
        self.rubric = rubric
        self.program = _Judging()
        self.program.set_lm(lm)

    def __call__(
        self, example: dspy.Example, prediction: dspy.Prediction, *_: Any, **__: Any
    ) -> Grade:
        prediction = dspy.Prediction(named_outputs(example, prediction))
        labels = reference_labels(example, prediction)
        answer = {k: v for k, v in dict(prediction).items() if k != "reasoning"} or dict(prediction)
        # The verdict must not inherit the seed of a sampled run that it judges.
        with using(current().but(sample=None), trace=[]):
            verdict = self.program(**self._case(example, labels, answer))
        return Grade(score=float(verdict.passed), feedback=verdict.reason)

    def agreement(
        self,
        examples: Iterable[dspy.Example],
        *,
        answer: str,
        verdict: str,
        budget: Budget | None = None,
    ) -> Agreement:
        """Compare the judge's verdicts with your own, at one call per example.

        Args:
            examples: With their inputs marked. Their other fields are shown as the labels.
            answer: The field that holds the answer to judge.
            verdict: The field that holds your verdict, True or False. The judge doesn't see it.
        """
        cases = []
        for number, example in enumerate(checked_examples(examples, "examples"), 1):
            if answer not in example or example.get(verdict) not in (True, False):
                raise InputError(f"Example {number} needs {answer!r}, and {verdict!r} as a bool.")
            inputs = example.without(answer, verdict)
            inputs = inputs.with_inputs(*(k for k in example.inputs().keys() if k in inputs))  # noqa: SIM118
            case = self._case(inputs, dict(inputs.labels()), {answer: example[answer]})
            cases.append(dspy.Example(case, passed=bool(example[verdict])).with_inputs(*case))
        outcomes = evaluate(self.program, cases, metric=_agrees, budget=budget).outcomes
        counts = Counter(
            (each.example.passed, each.prediction.passed) for each in outcomes if each.prediction
        )
        if not counts:
            raise next(each.error for each in outcomes if each.error)
        return _agreement(counts, unmeasured=len(cases) - counts.total())

    def _case(
        self, example: dspy.Example, labels: dict[str, Any], answer: dict[str, Any]
    ) -> dict[str, Any]:
        return {
            "question": fields_text(example.inputs()),
            "answer": fields_text(answer),
            "reference": fields_text(labels) if labels else None,
            "rubric": self.rubric,
        }


def _agrees(example: dspy.Example, prediction: dspy.Prediction) -> bool:
    return bool(example.passed == prediction.passed)


def _agreement(counts: Counter[tuple[bool, bool]], unmeasured: int) -> Agreement:
    """Summarize a confusion matrix, whose keys are the human verdict and the judge's."""
    agreed = [float(human == model) for human, model in counts.elements()]
    score = summarize([*agreed, *[None] * unmeasured])
    human_rate = (counts[True, True] + counts[True, False]) / score.n
    judge_rate = (counts[True, True] + counts[False, True]) / score.n
    by_chance = human_rate * judge_rate + (1 - human_rate) * (1 - judge_rate)
    kappa = (score.mean - by_chance) / (1 - by_chance) if by_chance < 1 else 0.0
    return Agreement(score, kappa, counts[False, True], counts[True, False], unmeasured)
