"""Calibrating a `RAG`'s confidence, and choosing the threshold below which it is unsure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import dspy
from dspy.utils.lazy_import import require

from stratagem.data.splitting import independent
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifying.state import ALWAYS
from stratagem.modules.rag import RAG, Calibration
from stratagem.optimizers.metrics.retrieval import labelled_answers
from stratagem.optimizers.outcome import Outcome
from stratagem.optimizers.proposers.retrieval import (
    MAX_ROWS,
    RetrievalProposer,
    Target,
    rows_for,
    search_all,
    tunable_rags,
)
from stratagem.optimizers.race import BATCH, Candidate
from stratagem.optimizers.risk_control import Rated, certify
from stratagem.optimizers.study import Proposer, Study
from stratagem.runtime.authoring.retriever import Retrieval
from stratagem.runtime.core.record import Result

np = require("numpy")

_MIN_UNANSWERABLE = 5
_SIMULATED_WEIGHT = 0.15  # Of a search without its answer, against 1 for a real row.
_PENALTY = 0.1  # On the squared distance of the slopes from their prior.
_ANSWER_PRIOR = (0.0, 1.0, 1.0, -1.0, -1.0)
_FOLDS, _FLAT = 10, 0.05
_SHARE_FOR_A_CASCADE = 0.3  # Of the whole budget.
_SHARE_FOR_A_PROMISE = 4  # Against the shares of the other proposers.


class _Row(NamedTuple):
    """The features of one example. A row that only had a search has no `answer` and no `score`."""

    example: dspy.Example
    retrieval: list[float]
    is_supported: bool
    is_answerable: bool
    weight: float = 1.0
    answer: Sequence[float] = ()
    score: float = 0.0


@dataclass(eq=False, kw_only=True)
class ConfidenceProposer(Proposer):
    """Fits `run.confidence` and `run.unsure` of each `RAG`.

    Whether the documents answer a question is learnt from searches, with no calls. Whether an
    answer is right is learnt from the runs that the search has made anyway.

    Args:
        min_accuracy: The accuracy that a `RAG`'s sure answers must keep to on new data. Only then
            are calls spent on further rows.
    """

    min_accuracy: float | None = None
    share: float = field(default=0, init=False)
    _further: dict[Candidate, list[Outcome]] = field(default_factory=dict, init=False, repr=False)

    def warm_start(self, program: dspy.Module, earlier: dspy.Module) -> Iterable[dspy.Example]:
        """Keep a promised accuracy."""
        accuracy = self.min_accuracy or _promised(earlier)
        if accuracy and isinstance(program, RAG):
            program.calibration.value = Calibration(min_accuracy=accuracy)
        self.share = _SHARE_FOR_A_PROMISE if _promised(program) else 0
        return ()

    def applies(self, program: dspy.Module) -> bool:
        return bool(tunable_rags(program))

    def uses_teacher(self, program: dspy.Module, rows: object) -> bool:
        return False

    def prepare(self, study: Study, program: dspy.Module) -> None:
        self._further = {}
        # A certificate is made on the training set, so the confidence must not be fitted on it.
        is_certified = isinstance(program, Cascade) and program.certificate
        for rag in tunable_rags(program).values():
            rows = _searched(rag, study.split.validation if is_certified else study.trainset)
            if isinstance(program, Cascade) and rag is program.module:
                with study.share(_SHARE_FOR_A_CASCADE):
                    rows += _answered(rag, _run(study, rag, study.split.validation))
            if rows:
                rag.calibration.value = _fit(rows, _promised(rag) if rag is program else None)

    def propose(self, study: Study) -> None:
        if _promised(program := study.best.program):
            done = [each.example for each in study.best.outcomes]
            rows = [*study.split.validation, *study.trainset]
            spare = independent(rows, without=[*done, *program.read.demos])[:MAX_ROWS]
            self._further = {study.best: _run(study, program, spare)}

    def finalize(self, study: Study, program: dspy.Module) -> dict[str, Any]:
        if not (isinstance(program, RAG) and tunable_rags(program)):
            return {}
        outcomes = [*study.best.outcomes, *self._further.get(study.best, ())]
        outcomes += [] if study.split.test_was_given else study.tested
        answered = _answered(program, list({id(o.example): o for o in outcomes}.values()))
        rows = [*_searched(program, study.split.all_training_rows), *answered]
        if not rows:
            return {}
        program.calibration.value = calibration = _fit(rows, accuracy := _promised(program))
        if not accuracy:
            return {}
        promise = certify(_cross_validated(rows, answered), accuracy)
        limits = {"min_answerable": 0.0, "threshold": promise.threshold or ALWAYS}
        program.calibration.value = calibration.model_copy(update=limits)
        return {"promise": promise}


def with_retrieval(
    proposers: Sequence[Proposer], student: Any, min_accuracy: float | None = None
) -> list[Proposer]:
    """Return the proposers with those for a `RAG`, each in its place.

    A cascade is tuned on its module's confidence, so that is fitted first. Otherwise it comes last.
    """
    confidence = ConfidenceProposer(min_accuracy=min_accuracy)
    later = [confidence, *proposers] if isinstance(student, Cascade) else [*proposers, confidence]
    return [RetrievalProposer(), *later]


def _promised(program: dspy.Module) -> float | None:
    calibration = program.calibration.value if isinstance(program, RAG) else None
    return calibration.min_accuracy if calibration else None


def _run(study: Study, rag: RAG, examples: Sequence[dspy.Example]) -> list[Outcome]:
    """Evaluate as many of the examples as the present share of the budget covers."""
    outcomes: list[Outcome] = []
    while len(outcomes) < len(examples) and study.has_budget(for_candidate=False):
        outcomes += study.evaluate(rag, examples[len(outcomes) :][:BATCH])
    return outcomes


def _is_answerable(rag: RAG, example: dspy.Example) -> bool:
    return labelled_answers(example, rag.signature.output_fields) != []


def _searched(rag: RAG, examples: Sequence[dspy.Example]) -> list[_Row]:
    """Return rows that say whether a search found what the answer needs.

    With few unanswerable examples, more are simulated by leaving out the passages that are needed.
    """
    examples, k = rows_for(rag, examples)[:MAX_ROWS], rag.retriever.k.value
    simulates = sum(not _is_answerable(rag, each) for each in examples) < _MIN_UNANSWERABLE
    rows = []
    for example, found in zip(examples, search_all(rag, examples, k=2 * k + 2), strict=True):
        target, is_answerable = (
            Target.of(rag, example, found.passages),
            _is_answerable(rag, example),
        )
        shown = rag.retriever.windowed(replace(found, passages=found.passages[:k]))
        is_supported = is_answerable and target.is_found_in(shown.passages)
        rows.append(_Row(example, rag.features(shown)[0], is_supported, is_answerable))
        if target and is_answerable and simulates:
            others = tuple(each for each in found.passages if not target.is_part_of(each))
            features, _ = rag.features(rag.retriever.windowed(replace(found, passages=others[:k])))
            rows.append(_Row(example, features, False, False, _SIMULATED_WEIGHT))
    return rows


def _answered(rag: RAG, outcomes: Iterable[Outcome]) -> list[_Row]:
    """An answer to an unanswerable question is wrong, whatever the metric gave for being unsure."""
    rows = []
    for outcome in outcomes:
        if isinstance(out := outcome.prediction, Result) and outcome.score is not None:
            found = next(step for step in out.run.steps if isinstance(step, Retrieval))
            retrieval, answer = rag.features(found, out.run.outputs)
            is_answerable = _is_answerable(rag, outcome.example)
            score = min(max(outcome.score, 0), 1) * is_answerable
            rows.append(_Row(outcome.example, retrieval, False, is_answerable, 1, answer, score))
    return [row for row in rows if row.answer]


def _fit(rows: list[_Row], min_accuracy: float | None = None) -> Calibration:
    searched = [row for row in rows if not row.answer and row.retrieval]
    answered = [row for row in rows if row.answer]
    fitted = Calibration(min_accuracy=min_accuracy)
    # Rows of one kind would only move the intercept, until every question seemed to be like them.
    if len({row.is_supported for row in searched}) == 2:
        data = [(row.retrieval, row.is_supported, row.weight, 1.0) for row in searched]
        fitted = fitted.model_copy(update={"retrieval": _logistic(data, fitted.retrieval)})
    if answered:
        scored = [
            (row.answer, row.score, 1.0, fitted.confidence(row.retrieval)) for row in answered
        ]
        fitted = fitted.model_copy(update={"answer": _logistic(scored, _ANSWER_PRIOR)})
    return fitted.model_copy(update={"min_answerable": _min_answerable(fitted, searched)})


def _logistic(data: Sequence[tuple[Any, ...]], prior: Sequence[float]) -> tuple[float, ...]:
    """Fit a logistic regression that shrinks to `prior`, so that a few rows will do.

    A slope that is positive in the prior can't turn negative.

    Args:
        data: For each row its features, its target, its weight, and a factor on its probability.
    """
    from scipy import optimize, special

    features, targets, weights, factors = (
        np.array(each, float) for each in zip(*data, strict=True)
    )

    def loss(coefficients: Any) -> float:
        chance = factors * special.expit(coefficients[0] + features @ coefficients[1:])
        chance = chance.clip(1e-9, 1 - 1e-9)
        likelihood = targets * np.log(chance) + (1 - targets) * np.log1p(-chance)
        distance = np.square(coefficients - prior)
        return float(_PENALTY * (distance[0] / 10 + distance[1:].sum()) - weights @ likelihood)

    bounds = [(None, None), *((0 if each > 0 else None, None) for each in prior[1:])]
    return tuple(optimize.minimize(loss, prior, bounds=bounds).x.round(3).tolist())


def _min_answerable(fitted: Calibration, rows: list[_Row]) -> float:
    """Return the probability that best tells answerable rows from the others (Youden's index)."""
    yes, no = (
        np.array([fitted.confidence(row.retrieval) for row in rows if row.is_answerable == side])
        for side in (True, False)
    )
    if not (yes.size and no.size):
        return fitted.min_answerable
    grid = np.linspace(0.01, 0.99, 99)
    index = np.array([(no < each).mean() - (yes < each).mean() for each in grid])
    # The optimum is flat, and its middle varies less between samples than its peak.
    return round(float(np.median(grid[index >= index.max() - _FLAT])), 3)


def _cross_validated(rows: list[_Row], answered: list[_Row]) -> list[Rated]:
    """Rate each answer by a calibration that was fitted without its example."""
    rated = []
    for fold in filter(None, (answered[start::_FOLDS] for start in range(_FOLDS))):
        held_out = {id(row.example) for row in fold}
        fitted = _fit([row for row in rows if id(row.example) not in held_out])
        rated += [Rated(fitted.confidence(r.retrieval, r.answer), r.score >= 1) for r in fold]
    return rated
