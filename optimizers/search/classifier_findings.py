"""What the search of a classifier has to show at its end, or when it is cut short."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stratagem.data.splitting import Labelling, Split
from stratagem.modules.classifying.labels import Labels
from stratagem.optimizers.classifying import reporting
from stratagem.optimizers.classifying.tuning import Tuning
from stratagem.optimizers.racing.planner import Progress
from stratagem.optimizers.racing.runs import Runs
from stratagem.optimizers.scoring.label_report import LabelReport, Rival
from stratagem.optimizers.scoring.report import Point, SearchReport, attach
from stratagem.optimizers.scoring.running import Outcome, caveats, models_of
from stratagem.optimizers.scoring.statistics import Score, compare, summarize
from stratagem.optimizers.search.findings import (
    Findings,
    FrontPoint,
    Origin,
    about,
    for_a_file,
    per_thousand,
)
from stratagem.optimizers.storage.spending import Spending
from stratagem.runtime.core.record import Usage

_FEWEST_REPLIES_TO_JUDGE = 10

_Pairs = list[tuple[Outcome, Outcome]]


async def scored_answers(tuning: Tuning, runs: Runs) -> _Pairs:
    """The metric's outcomes for the regression alone and for the classifier, on the same rows."""
    answers = tuning.answers
    alone = await reporting.scored(tuning, runs, [(a.row, a.alone.chosen) for a in answers])
    chosen = await reporting.scored(tuning, runs, [(a.row, a.judgement.chosen) for a in answers])
    return list(zip(alone, chosen, strict=True))


def classifier_findings(
    tuning: Tuning, scored: _Pairs | None, spending: Spending, origin: Origin, parts: Split
) -> Findings:
    """`scored` is None if the search was cut off."""
    program, summary = tuning.classifier, reporting.in_words(tuning)
    pairs = [pair for pair in scored or () if all(each.score is not None for each in pair)]
    old, new = [before.score or 0 for before, _ in pairs], [after.score or 0 for _, after in pairs]
    rivals = list(_rivals(tuning, old, new)) if pairs else []
    points = [Point(summary=r.name, score=r.score, tokens=r.tokens, calls=r.calls) for r in rivals]
    nothing = Point(summary=summary, score=Score(mean=0, n=0, interval=None), tokens=0, calls=0)
    winner = points[-1] if points else nothing
    front = [winner.model_copy(update={"summary": summary})] if points else []
    outcomes = [*tuning.consultant.outcomes, *(o for _, o in scored or () if o.score is None)]
    examples = [row.example for row in (*tuning.rows, *tuning.test)]
    notes = list(_notes(tuning)) if scored is not None else []
    notes += parts.notes
    spent = sum((outcome.uncached for outcome in tuning.consultant.outcomes), Usage())
    dollars = winner.tokens * (spent.cost or 0) / max(spent.tokens, 1)
    report = SearchReport(
        **about(program, origin, spending),
        finished=scored is not None,
        before=summarize(old) if pairs else None,
        after=summarize(new) if pairs else None,
        gain=compare(old, new) if pairs else None,
        no_model=summarize(old) if pairs else None,
        chosen=summary,
        candidates=1 + tuning.forms_tried * bool(tuning.sample),
        examples={"demos": len(parts.pool), "selection": len(tuning.rows), "test": len(pairs)},
        tokens_per_input=(0, winner.tokens),
        calls_per_input=(0, winner.calls),
        dollars_per_thousand=per_thousand(0, dollars),
        front=front,
        modules=[],
        promise=tuning.promise,
        classifier=_label_report(tuning, rivals) if pairs else None,
        notes=for_a_file([*notes, *_caveats(outcomes)]),
    )
    attach(program, report)
    return Findings(
        program=program,
        report=report,
        front=[FrontPoint(program, **dict(point)) for point in front],
        candidates=points,
        winner=winner,
        progress=[Progress(report.usage.calls, winner.score.mean)],
        tested=[after for _, after in pairs],
        label_of=Labelling(examples, list(program.signature.output_fields)),
    )


def _rivals(tuning: Tuning, old: list[float], new: list[float]) -> Iterator[Rival]:
    yield Rival(name="no model", score=summarize(old), calls=0, tokens=0)
    if sample := tuning.sample:
        score = summarize([row.outcome.score or 0 for row in sample if row.outcome])
        calls, tokens = reporting.costs(sample, len(sample))
        yield Rival(name="the model alone", score=score, calls=calls, tokens=tokens)
    asked = [answer.row for answer in tuning.answers if answer.was_asked]
    calls, tokens = reporting.costs(asked, len(tuning.answers))
    yield Rival(name="chosen", score=summarize(new), calls=calls, tokens=tokens)


def _label_report(tuning: Tuning, rivals: list[Rival]) -> LabelReport:
    return LabelReport(
        folds=None if tuning.test else tuning.folds,
        rivals=rivals,
        coverage=reporting.coverage(tuning.answers),
        labels=reporting.label_scores(tuning.answers, tuning.learner.labels),
        suspects=reporting.suspects(tuning),
        untrained=tuning.untrained,
    )


def _notes(tuning: Tuning) -> Iterator[str]:
    labels, fitted = tuning.learner.labels, len(tuning.classifier.predict.demos)
    if not tuning.policy.ask_below:
        yield _why_no_model(tuning)
    if unknown := [
        name for name in tuning.classifier.descriptions if labels.position(name) is None
    ]:
        yield f"No row has these labels, so their descriptions are not used: {', '.join(unknown)}."
    if tuning.test:
        yield f"It is fitted on all {fitted:,} training rows, and on none of the test."
    else:
        yield f"After the estimate, it was fitted on all {fitted:,} rows."
    if len(tuning.answers) < len(tuning.test):
        yield f"Only {len(tuning.answers)} test rows were scored. Raise the budget for the rest."
    if any(not _is_in_order(labels, row.example) for row in tuning.rows):
        order = "their declared" if labels.output.declared else "alphabetical"
        yield (
            f"The program lists labels in {order} order, and some rows list them in another, which "
            "exact_match counts as wrong. Sort the rows' labels, or compare sets in your metric."
        )


def _why_no_model(tuning: Tuning) -> str:
    if not models_of(tuning.classifier):
        return "No model was set, so none was tried. The program runs without one."
    uncapped = replace(tuning.learner, most_asked=1.0)
    if tuning.learner.most_asked < 1 and uncapped.with_model(tuning.alone, tuning.rows).ask_below:
        return "The model would help, but max_tokens_per_input leaves no room for a call. Raise it."
    replies = sum(row.opinion is not None for row in tuning.rows)
    if replies < _FEWEST_REPLIES_TO_JUDGE and not tuning.is_regression_enough:
        return (
            f"The program makes no calls, since {replies} usable replies are too few to tell "
            "whether the model helps."
        )
    if tuning.untrained:
        return (
            "The program makes no calls, since the model was not shown to help on the labels that "
            "have rows. Whether it would help on the others is not known."
        )
    return (
        f"No model is needed. Asked about {replies} rows, it was not shown to gain more than "
        "the margin over the regression, so the program makes no calls."
    )


def _is_in_order(labels: Labels, example: Any) -> bool:
    if not isinstance(example.get(labels.output.name), list):
        return True
    positions = [labels.position(label) for label in labels.output.labels_in(example)]
    return tuple(positions) == labels.positions_in(example)


def _caveats(outcomes: list[Outcome]) -> Iterator[str]:
    """A reply that can't be used is no wrong answer here, since the regression then answers."""
    if unusable := [each for each in outcomes if each.error and each.score is not None]:
        yield (
            f"{len(unusable)} of the model's replies could not be used, and the regression "
            f"answered. The first: {unusable[0].error}"
        )
    yield from caveats([each for each in outcomes if each.score is None or not each.error])
