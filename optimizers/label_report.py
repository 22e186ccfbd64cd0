"""A classifier's report: baselines, coverage, per-label scores and likely label issues."""

from collections.abc import Iterator

import pydantic

from stratagem.optimizers.statistics import Score

MAX_PRINTED = 5


class Rival(pydantic.BaseModel, frozen=True):
    """A method of classifying, with its score and its cost per input."""

    name: str
    score: Score
    calls: float
    tokens: float


class Coverage(pydantic.BaseModel, frozen=True):
    """The fraction of the answers that reach a confidence, and their accuracy."""

    confidence: float
    share: float
    accuracy: Score


class LabelScore(pydantic.BaseModel, frozen=True):
    """One label's scores. `precision` is None if it was never predicted, `recall` if absent."""

    label: str
    rows: int
    precision: float | None
    recall: float | None


class LabelIssue(pydantic.BaseModel, frozen=True):
    """A training row for which the other rows suggest another label."""

    text: str
    label: str
    likelier: str
    confidence: float


class LabelReport(pydantic.BaseModel, frozen=True):
    """A classifier's scores. `folds` is the number of CV folds, or None for a test set.

    Attributes:
        untrained: The declared labels that no training row has.
    """

    folds: int | None
    rivals: list[Rival]
    coverage: list[Coverage]
    labels: list[LabelScore]
    suspects: list[LabelIssue]
    untrained: list[str] = []

    @property
    def scope(self) -> str | None:
        """A warning about the labels that the scores don't cover, or None."""
        unscored = [each.label for each in self.labels if not each.rows]
        sentences = []
        if unscored:
            sentences.append(
                f"The scores cover only {len(self.labels) - len(unscored)} of the "
                f"{len(self.labels)} labels, and say nothing of inputs that belong to: "
                f"{', '.join(unscored)}."
            )
        if self.untrained:
            which = "these" if self.untrained == unscored else ", ".join(self.untrained)
            sentences.append(
                f"No training row has {which}, so expect their inputs to get a wrong label. An "
                "answer with one of them is marked unsure. Add rows for them."
            )
        return " ".join(sentences) or None

    def rival_lines(self) -> Iterator[str]:
        for rival in self.rivals:
            calls = "1 call" if rival.calls == 1 else f"{rival.calls:g} calls"
            yield f"  {rival.name:<17}{rival.score}, {calls} an input"

    def detail_lines(self) -> Iterator[str]:
        yield "Accuracy against the share answered:"
        for point in self.coverage:
            answered = f"{point.share:>4.0%}, from a confidence of {point.confidence:.2f}"
            yield f"  {answered}: {point.accuracy}"
        missed = sorted(
            (each for each in self.labels if each.recall is not None and each.recall < 1),
            key=lambda each: each.recall or 0,
        )
        if missed:
            yield "The labels that are missed most:"
        for each in missed[:MAX_PRINTED]:
            precision = (
                "never given" if each.precision is None else f"precision {each.precision:.0%}"
            )
            yield f"  {each.label}: recall {each.recall:.0%} of {each.rows}, {precision}"
        if self.suspects:
            yield "Training rows whose labels look wrong:"
        for row in self.suspects[:MAX_PRINTED]:
            likelier = f"{row.likelier} ({row.confidence:.0%})"
            yield f"  {row.text!r} is labelled {row.label}, and looks like {likelier}"
