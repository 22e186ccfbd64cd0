"""Labelled rows, each scored by a regression that was not fitted on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.data.labels import closed_set
from stratagem.data.splitting import MIN_EXAMPLES, groups_to_hold_out, is_model_labelled
from stratagem.modules.classifier import Classifier
from stratagem.modules.classifying.ensemble import LMPrediction
from stratagem.modules.classifying.examples import Examples
from stratagem.modules.classifying.labels import Output
from stratagem.optimizers.outcome import Outcome
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.task import is_optional

# A small set gets more folds, so that each regression lacks few of its rows.
_FOLDS_UP_TO = {500: 10, 3000: 5}
_MIN_FOLDS = 3


@dataclass(eq=False)
class Row:
    """An example with its evidence. Labels are given by their positions.

    Attributes:
        fold: The number of its fold.
        is_novel: Whether it is unlike any row that its regression was fitted on.
        outcome: Of asking the model, once that has been tried.
        lm_prediction: The model's, if its reply could be used.
    """

    example: dspy.Example
    target: tuple[int, ...]
    scores: Any
    fold: int
    is_novel: bool = False
    outcome: Outcome | None = None
    lm_prediction: LMPrediction | None = None

    @property
    def was_queried(self) -> bool:
        """Whether the model replied, usably or not."""
        return self.outcome is not None and self.outcome.score is not None


def missing_field(classifier: Classifier, example: dspy.Example) -> str | None:
    fields = classifier.signature.fields
    absent = (name for name, field in fields.items() if not (name in example or is_optional(field)))
    return next(absent, None)


def fit_on(classifier: Classifier, examples: Sequence[dspy.Example]) -> Examples:
    """Make these the classifier's demos, and fit its regression to them."""
    for example in examples:
        if name := missing_field(classifier, example):
            raise InputError(f"The example {str(dict(example))[:200]} has no {name!r}. Add it.")
    classifier.predict.demos = [classifier.predict.demo(dict(example)) for example in examples]
    classifier.regression.value = None
    if (fitted := classifier.fit()) is None:
        raise InputError("The examples have fewer than two labels. Add some of another.")
    return fitted


def cross_validated(
    whole: Examples, examples: Sequence[dspy.Example]
) -> tuple[list[Row], list[Examples]]:
    """Return the rows in the order given, and for each fold the other folds' examples.

    A group of near-duplicates stays in one fold, and only its first example becomes a row.
    Model-labelled examples are fitted on in every fold, and become rows only if few are true.

    Args:
        whole: What `fit_on` made of these examples.
    """
    groups, _ = groups_to_hold_out(examples, outputs=[whole.labels.output.name])
    count = next((n for size, n in _FOLDS_UP_TO.items() if len(examples) <= size), _MIN_FOLDS)
    true = {at for at in groups if not is_model_labelled(examples[at])}
    scorable = true if len(true) >= MIN_EXAMPLES else set(groups) - true or true
    by_label = sorted(sorted(scorable), key=whole.targets.__getitem__)
    rows, folds = dict[int, Row](), list[Examples]()
    for fold in range(min(count, len(by_label))):
        held_out = by_label[fold::count]
        excluded = set(held_out)
        rest = [demo for demo, at in zip(whole.demos, groups, strict=True) if at not in excluded]
        folds.append(whole.refitted(rest))
        scored = rows_of(folds[fold], [examples[at] for at in held_out], fold)
        rows.update(zip(held_out, scored, strict=True))
    return [rows[at] for at in sorted(rows)], folds


def rows_of(fitted: Examples, examples: Sequence[dspy.Example], fold: int) -> list[Row]:
    """Score the examples. A label that is neither declared nor trained can never be given."""
    labels = fitted.labels

    def target(example: dspy.Example) -> tuple[int, ...]:
        if labels.output.declared:
            return labels.positions_in(example)
        positions = map(labels.position, labels.output.labels_in(example))
        return tuple(sorted({len(labels) if at is None else at for at in positions}))

    scored = zip(examples, fitted.scores(examples), strict=True) if examples else ()
    return [Row(each, target(each), scores, fold, fitted.is_novel(each)) for each, scores in scored]


def has_closed_labels(task: type[dspy.Signature], examples: Sequence[dspy.Example]) -> bool:
    """True if the task's one output lists its labels, or is text that takes few values."""
    try:
        output = Output.of(task)
    except InputError:
        return False
    labels = [label for example in examples for label in output.labels_in(example)]
    are_texts = all(isinstance(label, str) for label in labels)
    return bool(output.declared or (are_texts and closed_set(labels)))
