"""Telling a task of closed labels, and scoring it without a model."""

import logging
from collections.abc import Sequence

import dspy

from stratagem.data.labels import closed_set
from stratagem.data.splitting import Split
from stratagem.modules.classifier import Classifier
from stratagem.modules.classifying.labels import Output
from stratagem.modules.classifying.state import Policy
from stratagem.optimizers.classifying.policies import Learner
from stratagem.optimizers.classifying.rows import give_examples, missing_field, rows_of
from stratagem.optimizers.scoring.statistics import Score, summarize
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.parts import roles_of
from stratagem.runtime.core.task import signature_of
from stratagem.runtime.retrieval.vectors import Embedder

logger = logging.getLogger(__name__)


def has_closed_labels(task: type[dspy.Signature], examples: Sequence[dspy.Example]) -> bool:
    """Whether its one output lists its labels, or is text that takes few values."""
    try:
        output = Output.of(task)
    except InputError:
        return False
    labels = [label for example in examples for label in output.labels_in(example)]
    are_texts = all(isinstance(label, str) for label in labels)
    return bool(output.declared or (are_texts and closed_set(labels)))


def closed_classifier(
    program: dspy.Module, parts: Split, embedder: Embedder | None
) -> Classifier | None:
    """A classifier for the program's task, if its one output holds labels."""
    try:
        classifier = Classifier(signature_of(program), embedder=embedder)
    except InputError:
        return None
    examples = [*parts.pool, *parts.selection]
    if any(missing_field(classifier, example) for example in examples):
        return None
    return classifier if has_closed_labels(classifier.signature, examples) else None


def accuracy_without_model(
    program: dspy.Module, parts: Split, test: list[dspy.Example]
) -> Score | None:
    """How many of these a regression on the other rows gets right, where the answers are labels."""
    embedders = (getattr(role, "embedder", None) for role in roles_of(program).values())
    try:
        if not (
            classifier := closed_classifier(program, parts, next(filter(None, embedders), None))
        ):
            return None
        fitted = give_examples(classifier, [*parts.pool, *parts.selection])
        rows = rows_of(fitted, test, fold=0)
    except Exception as error:  # A figure for comparison must not cost the search its result.
        logger.warning("The score without a model could not be measured: %s", error)
        return None
    learner = Learner(fitted.labels, fitted.frequencies, margin=0)
    return summarize([float(learner.alone(Policy(), row).chosen == row.target) for row in rows])
