"""What a classifier's tuning found, as parts of a report."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dspy

from stratagem.modules.classifying.ensemble import chance_of
from stratagem.modules.classifying.labels import Labels
from stratagem.optimizers.classifying.rows import Row
from stratagem.optimizers.classifying.tuning import Answer, Tuning
from stratagem.optimizers.racing.execution import Purpose
from stratagem.optimizers.racing.runs import Runs
from stratagem.optimizers.scoring.label_report import Coverage, LabelScore, Suspect
from stratagem.optimizers.scoring.running import Outcome
from stratagem.optimizers.scoring.statistics import summarize
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.text import readable, text_of
from stratagem.runtime.run.run import Run

_SHARES_ANSWERED = (1.0, 0.9, 0.75, 0.5, 0.25)
_MOST_SUSPECTS = 20
_LONGEST_TEXT = 200
# A row is a suspect if another answer has this confidence, and is so many times as likely.
_SUSPECT_CONFIDENCE, _SUSPECT_ODDS = 0.7, 10


class _Given(Pattern):
    """Gives an answer that is known already, so that a metric runs within the search's budget."""

    def __init__(self, signature: Any, answer: Any) -> None:
        super().__init__(signature)
        self._outputs = dict.fromkeys(self.signature.output_fields, answer)

    def settings(self) -> dict[str, Any]:
        return {"outputs": text_of(self._outputs)}

    async def solve(self, run: Run) -> dspy.Prediction:
        return dspy.Prediction(self._outputs)


async def scored(
    tuning: Tuning, runs: Runs, choices: Sequence[tuple[Row, tuple[int, ...]]]
) -> list[Outcome]:
    """The metric's outcome for each row with these labels as its answer."""
    by_answer, outcomes = defaultdict[tuple[int, ...], list[Row]](list), dict[Row, Outcome]()
    for row, chosen in choices:
        by_answer[chosen].append(row)
    for chosen, rows in by_answer.items():
        program = _Given(tuning.classifier.signature, tuning.learner.labels.answer(chosen))
        found = await runs.run(program, [row.example for row in rows], purpose=Purpose.TEST)
        outcomes.update(zip(rows, found, strict=True))
    return [
        replace(outcomes[row], prompts=row.outcome.prompts if row.outcome else [])
        for row, _ in choices
    ]


def in_words(tuning: Tuning) -> str:
    features = "embeddings" if tuning.classifier.predict.embedder else "character n-grams"
    regression, form = f"a regression on {features}", tuning.form
    if not (threshold := tuning.policy.ask_below):
        return f"{regression} alone"
    when = "for every input" if threshold > 1 else f"below a confidence of {threshold:.2f}"
    shown = f"the {form.demos} nearest demos" if form.demos else "no demos"
    if form.shortlist < len(tuning.learner.labels):
        shown += f" and a shortlist of {form.shortlist} labels"
    return f"{regression}, with the model {when}, which is shown {shown}"


def coverage(answers: Sequence[Answer]) -> list[Coverage]:
    confidences = sorted((answer.confidence for answer in answers), reverse=True)
    levels = [confidences[max(round(share * len(answers)), 1) - 1] for share in _SHARES_ANSWERED]
    points = []
    for least in dict.fromkeys(levels):
        kept = [answer for answer in answers if answer.confidence >= least]
        accuracy = summarize([float(each.judgement.chosen == each.row.target) for each in kept])
        share = round(len(kept) / len(answers), 3)
        points.append(Coverage(confidence=round(least, 3), share=share, accuracy=accuracy))
    return points


def label_scores(answers: Sequence[Answer], labels: Labels) -> list[LabelScore]:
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


def suspects(tuning: Tuning) -> list[Suspect]:
    """The surest first. The only row of a label is none, since no other row can speak for it."""
    labels, found = tuning.learner.labels, []
    counts = Counter(label for row in tuning.rows for label in row.target)
    for row in tuning.rows:
        judgement = tuning.learner.weighed(tuning.policy, row)
        own = chance_of(row.target, judgement.probabilities, several=labels.are_several)
        is_doubtful = judgement.confidence >= max(_SUSPECT_CONFIDENCE, own * _SUSPECT_ODDS)
        both_agree = tuning.learner.alone(tuning.policy, row).chosen == judgement.chosen
        if is_doubtful and both_agree and all(counts[label] > 1 for label in row.target):
            suspect = Suspect(
                text=readable(row.example.inputs(), _LONGEST_TEXT),
                label=readable(labels.answer(row.target)),
                likelier=readable(labels.answer(judgement.chosen)),
                confidence=round(judgement.confidence, 3),
            )
            found.append(suspect)
    return sorted(found, key=lambda suspect: -suspect.confidence)[:_MOST_SUSPECTS]


def costs(rows: Sequence[Row], among: int) -> tuple[float, float]:
    """The calls and the tokens for each of so many inputs, if the model is asked about these."""
    usages = [row.outcome.uncached for row in rows if row.outcome]
    share = len(usages) / among
    calls = statistics.fmean([usage.calls for usage in usages] or [0])
    tokens = statistics.fmean([usage.tokens for usage in usages] or [0])
    return round(calls * share, 2), round(tokens * share, 1)
