"""Metrics for questions over documents: answers with several right forms, and recall of sources."""

from collections.abc import Callable, Iterable
from typing import Any

import dspy

from stratagem.optimizers.grades import PASSING_SCORE
from stratagem.optimizers.metrics.answers import exact_match, token_f1
from stratagem.optimizers.metrics.comparison import COLLECTIONS, pairs
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.text import text_of, words
from stratagem.signatures.rag import Passage


def answer_match(
    example: dspy.Example, prediction: dspy.Prediction, trace: Any = None, *_: Any, **__: Any
) -> bool:
    """Return True if the answer is one of the label's forms, ignoring punctuation and articles.

    A label may be a list of right forms, and `answers` may label the output `answer`. A label that
    is None or empty says that there is no answer: the output must then be empty too, or be marked
    `run.unsure`. An answer that is marked unsure is otherwise scored like any other.
    """
    return _best_score(_matches, example, prediction, trace) == 1


def answer_f1(
    example: dspy.Example, prediction: dspy.Prediction, trace: Any = None, *_: Any, **__: Any
) -> float:
    """Return `token_f1` against the label's nearest form. Labels are as in `answer_match`."""
    score = _best_score(token_f1, example, prediction, trace)
    return score if trace is None or score >= PASSING_SCORE else 0.0


def source_recall(example: dspy.Example, prediction: dspy.Prediction, *_: Any, **__: Any) -> float:
    """Return the share of the example's `sources` that are among `run.sources`.

    The field `sources`, or `source`, holds paths or titles. If it is empty, the score is 1.
    """
    if "sources" not in example and "source" not in example:
        raise InputError("source_recall needs a field `sources` in each example. Add it.")
    if (run := getattr(prediction, "run", None)) is None:
        raise InputError("source_recall reads `run.sources`. Return the pattern's own result.")
    return recall_of(labelled_sources(example), run.sources)


def labelled_sources(example: dspy.Example) -> list[str]:
    return list(map(text_of, _forms(example.get("sources", example.get("source")))))


def recall_of(sources: list[str], passages: Iterable[Passage]) -> float:
    found = {name for passage in passages for name in (passage.source, passage.title)}
    return sum(source in found for source in sources) / len(sources) if sources else 1.0


def labelled_answers(example: dspy.Example, outputs: Iterable[str]) -> list[Any] | None:
    """Return the forms of all the labelled outputs. None if the example labels none of them."""
    labels = _with_singulars(example, outputs := list(outputs))
    given = [labels[name] for name in outputs if name in labels]
    return [form for label in given for form in _forms(label)] if given else None


def _forms(label: Any) -> list[Any]:
    listed = label if isinstance(label, COLLECTIONS) else [label]
    return [form for form in listed if form is not None and text_of(form).strip()]


def _with_singulars(example: dspy.Example, outputs: Iterable[str]) -> dspy.Example:
    plurals = {n: example[f"{n}s"] for n in outputs if n not in example and f"{n}s" in example}
    renamed: dspy.Example = example.copy(**plurals).without(*(f"{name}s" for name in plurals))
    return renamed.with_inputs(*example.inputs().keys())


def _best_score(
    metric: Callable[..., float], example: dspy.Example, prediction: dspy.Prediction, trace: Any
) -> float:
    # An invented answer must not become a demo, even if it was marked unsure.
    is_unsure = trace is None and getattr(getattr(prediction, "run", None), "unsure", False)

    def score(label: Any, given: Any) -> float:
        if not (forms := _forms(label)):
            return float(is_unsure or not _forms(given))
        if given is None:
            return 0.0
        forms = [label] if isinstance(given, COLLECTIONS) else forms
        answer = dspy.Prediction(answer=given)
        return max(metric(dspy.Example(answer=form).with_inputs(), answer) for form in forms)

    labelled = pairs(_with_singulars(example, prediction.keys()), prediction).values()
    return sum(score(*pair) for pair in labelled) / len(labelled)


def _matches(example: dspy.Example, prediction: dspy.Prediction) -> bool:
    """Equal F1 takes care of numbers and signs, and the second test of the words' order."""
    if exact_match(example, prediction):
        return True
    label, given = (words(text_of(each.answer)) for each in (example, prediction))
    shared = set(label) & set(given) - {"a", "an", "the"}
    in_order = [w for w in label if w in shared] == [w for w in given if w in shared]
    return in_order and token_f1(example, prediction) == 1
