"""The parts of a report that describe a cross-validated classifier."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import dspy

from stratagem.modules.classifying.ensemble import probability_of
from stratagem.modules.classifying.labels import Labels
from stratagem.optimizers.label_report import Coverage, LabelIssue, LabelReport, LabelScore, Rival
from stratagem.optimizers.outcome import Outcome, models_of
from stratagem.optimizers.proposers.classifier.rows import Row
from stratagem.optimizers.proposers.classifier.tuning import Answer, Tuning
from stratagem.optimizers.statistics import summarize
from stratagem.optimizers.study import Study
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.errors import Note
from stratagem.runtime.core.text import readable, text_of
from stratagem.runtime.run.run import Run

_SHARES_ANSWERED = (1.0, 0.9, 0.75, 0.5, 0.25)
_MAX_ISSUES = 20
_MAX_TEXT_LENGTH = 200
# A row has a label issue if another answer has this confidence, and is so many times as likely.
_ISSUE_CONFIDENCE, _ISSUE_ODDS = 0.7, 10
_MIN_REPLIES_TO_JUDGE = 10


class _Constant(Pattern):
    """Returns a known answer, so that a metric scores it within the search's budget."""

    def __init__(self, signature: Any, answer: Any) -> None:
        super().__init__(signature)
        self._outputs = dict.fromkeys(self.signature.output_fields, answer)
        self.answer = text_of(answer)  # For its fingerprint.

    async def solve(self, run: Run) -> dspy.Prediction:
        return dspy.Prediction(self._outputs)


def paired_outcomes(study: Study, tuning: Tuning) -> tuple[list[Outcome], list[Outcome]]:
    """Score the logistic regression alone and the whole classifier, on the same rows."""
    answers, failed = tuning.answers, [row.outcome for row in tuning.unmeasured if row.outcome]
    before = _scored(study, tuning, {each.row: each.alone.chosen for each in answers})
    after = _scored(study, tuning, {each.row: each.judgement.chosen for each in answers})
    for at, answer in enumerate(answers):
        if query := answer.row.outcome:
            usage = query.uncached if answer.was_queried else after[at].uncached
            after[at] = replace(after[at], run=query.run, uncached=usage)
    return [*before, *failed], [*after, *failed]


def _scored(study: Study, tuning: Tuning, choices: dict[Row, tuple[int, ...]]) -> list[Outcome]:
    by_answer, outcomes = defaultdict[tuple[int, ...], list[Row]](list), dict[Row, Outcome]()
    for row, chosen in choices.items():
        by_answer[chosen].append(row)
    for chosen, rows in by_answer.items():
        program = _Constant(tuning.classifier.signature, tuning.learner.labels.answer(chosen))
        scored = study.evaluate(program, [row.example for row in rows], mode="test")
        outcomes.update(zip(rows, scored, strict=True))
    return [outcomes[row] for row in choices]


def report_fields(tuning: Tuning, before: list[Outcome], after: list[Outcome]) -> dict[str, Any]:
    """Return the fields of the `SearchReport` that are particular to a classifier."""
    fields: dict[str, Any] = {"candidates": 1 + tuning.forms_tried * bool(tuning.sample)}
    if all(outcome.score is None for outcome in after):
        return fields
    rivals = [_rival("no model", before), _rival("chosen", after)]
    if sample := [row.outcome for row in tuning.sample if row.outcome]:
        rivals.insert(1, _rival("the model alone", sample))
    details = LabelReport(
        folds=None if tuning.test else tuning.folds,
        rivals=rivals,
        coverage=_coverage(tuning.answers),
        labels=_label_scores(tuning.answers, tuning.learner.labels),
        suspects=_label_issues(tuning),
        untrained=tuning.untrained,
    )
    return fields | {"no_model": rivals[0].score, "classifier": details}


def _rival(name: str, outcomes: list[Outcome]) -> Rival:
    usages = [outcome.uncached for outcome in outcomes if outcome.score is not None]
    return Rival(
        name=name,
        score=summarize([outcome.score for outcome in outcomes]),
        calls=round(statistics.fmean(usage.calls for usage in usages), 2),
        tokens=round(statistics.fmean(usage.tokens for usage in usages), 1),
    )


def in_words(tuning: Tuning) -> str:
    features = "embeddings" if tuning.classifier.predict.embedder else "character n-grams"
    regression, form = f"a logistic regression on {features}", tuning.form
    if not (threshold := tuning.policy.ask_below):
        return f"{regression} alone"
    when = "for every input" if threshold > 1 else f"below a confidence of {threshold:.2f}"
    shown = f"the {form.demos} nearest demos" if form.demos else "no demos"
    if form.shortlist < len(tuning.learner.labels):
        shown += f" and a shortlist of {form.shortlist} labels"
    return f"{regression}, with the model {when}, which is shown {shown}"


def _coverage(answers: Sequence[Answer]) -> list[Coverage]:
    confidences = sorted((answer.confidence for answer in answers), reverse=True)
    levels = [confidences[max(round(share * len(answers)), 1) - 1] for share in _SHARES_ANSWERED]
    points = []
    for least in dict.fromkeys(levels):
        kept = [answer for answer in answers if answer.confidence >= least]
        accuracy = summarize([float(each.judgement.chosen == each.row.target) for each in kept])
        share = round(len(kept) / len(answers), 3)
        points.append(Coverage(confidence=round(least, 3), share=share, accuracy=accuracy))
    return points


def _label_scores(answers: Sequence[Answer], labels: Labels) -> list[LabelScore]:
    had = Counter(label for answer in answers for label in answer.row.target)
    given = Counter(label for answer in answers for label in answer.judgement.chosen)
    right = Counter(at for a in answers for at in a.judgement.chosen if at in a.row.target)
    return [
        LabelScore(
            label=name,
            rows=had[at],
            precision=round(right[at] / given[at], 3) if given[at] else None,
            recall=round(right[at] / had[at], 3) if had[at] else None,
        )
        for at, name in enumerate(labels.names)
    ]


def _label_issues(tuning: Tuning) -> list[LabelIssue]:
    """Return the rows whose labels look wrong, the surest first. A label's only row is exempt."""
    labels, found = tuning.learner.labels, []
    counts = Counter(label for row in tuning.rows for label in row.target)
    for row in tuning.rows:
        judgement = tuning.learner.weighed(tuning.policy, row)
        own = probability_of(row.target, judgement.probabilities, multilabel=labels.is_multilabel)
        is_doubtful = judgement.confidence >= max(_ISSUE_CONFIDENCE, own * _ISSUE_ODDS)
        both_agree = tuning.learner.alone(tuning.policy, row).chosen == judgement.chosen
        if is_doubtful and both_agree and all(counts[label] > 1 for label in row.target):
            issue = LabelIssue(
                text=readable(row.example.inputs(), _MAX_TEXT_LENGTH),
                label=readable(labels.answer(row.target)),
                likelier=readable(labels.answer(judgement.chosen)),
                confidence=round(judgement.confidence, 3),
            )
            found.append(issue)
    return sorted(found, key=lambda issue: -issue.confidence)[:_MAX_ISSUES]


def notes_on(tuning: Tuning) -> Iterator[Note]:
    labels, fitted = tuning.learner.labels, len(tuning.classifier.predict.demos)
    if not tuning.policy.ask_below:
        yield _why_no_model(tuning)
    if unknown := [k for k in tuning.classifier.descriptions if labels.position(k) is None]:
        text = f"No row has these labels, so their descriptions are not used: {', '.join(unknown)}."
        yield Note("unused_descriptions", text)
    if tuning.test:
        yield Note(
            "refit", f"It is fitted on all {fitted:,} training rows, and on none of the test."
        )
    else:
        yield Note("refit", f"After the estimate, it was fitted on all {fitted:,} rows.")
    if (scored := len(tuning.answers)) + len(tuning.unmeasured) < len(tuning.test):
        text = f"Only {scored} test rows were scored. Increase the budget for the rest."
        yield Note("budget_spent", text)
    if any(not _is_in_order(labels, row.example) for row in tuning.rows):
        order = "their declared" if labels.output.declared else "alphabetical"
        yield Note(
            "label_order",
            f"The program lists labels in {order} order, and some rows list them in another, which "
            "exact_match counts as wrong. Sort the rows' labels, or compare sets in your metric.",
        )
    if unusable := [o for o in tuning.querier.outcomes if o.error and o.score is not None]:
        yield Note(
            "unusable_replies",
            f"{len(unusable)} of the model's replies could not be used, and the logistic "
            f"regression answered. The first: {unusable[0].error}",
        )


def _why_no_model(tuning: Tuning) -> Note:
    if not models_of(tuning.classifier):
        return Note(
            "no_model", "No model was set, so none was tried. The program runs without one."
        )
    uncapped = replace(tuning.learner, max_queried=1.0)
    if tuning.learner.max_queried < 1 and uncapped.with_model(tuning.alone, tuning.rows).ask_below:
        return Note(
            "token_limit",
            "The model would help, but max_tokens_per_input allows no call. Increase it.",
        )
    replies = sum(row.lm_prediction is not None for row in tuning.rows)
    if replies < _MIN_REPLIES_TO_JUDGE and not tuning.is_regression_enough:
        return Note(
            "too_few_replies",
            f"The program makes no calls, since {replies} usable replies are too few to tell "
            "whether the model helps.",
        )
    if tuning.untrained:
        return Note(
            "untrained_labels",
            "The program makes no calls, since the model was not shown to help on the labels that "
            "have rows. Whether it would help on the others is not known.",
        )
    return Note(
        "model_not_needed",
        f"No model is needed. Asked about {replies} rows, it was not shown to gain more than "
        "the margin over the logistic regression, so the program makes no calls.",
    )


def _is_in_order(labels: Labels, example: Any) -> bool:
    if not isinstance(example.get(labels.output.name), list):
        return True
    positions = [labels.position(label) for label in labels.output.labels_in(example)]
    return tuple(positions) == labels.positions_in(example)
