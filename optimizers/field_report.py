"""Each field's score and most common mistakes, where the metric is `fields`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import pydantic

from stratagem.optimizers.grades import FieldScore
from stratagem.optimizers.outcome import Outcome
from stratagem.optimizers.statistics import Score, summarize
from stratagem.runtime.core.text import shorten

MAX_QUOTE_LENGTH = 40


class Mistake(pydantic.BaseModel, frozen=True):
    """How often a field was missing, invented or wrong, and the most common case of that."""

    kind: str
    count: int
    expected: str | None
    given: str | None
    _is_private: bool = False

    @pydantic.field_serializer("expected", "given", when_used="json")
    def _redact(self, text: str | None) -> str | None:
        """Keep held-out examples out of saved programs. A loaded report is saved as it was."""
        return None if self._is_private else text

    def __str__(self) -> str:
        case = " for ".join(repr(text) for text in (self.given, self.expected) if text is not None)
        return f"{self.count} {self.kind}" + (f", such as {case}" if case else "")


class FieldReport(pydantic.BaseModel, frozen=True):
    """A field's score and mistakes, over the answers in which it was expected or given."""

    name: str
    score: Score
    mistakes: list[Mistake]


def field_reports(outcomes: Sequence[Outcome]) -> list[FieldReport]:
    """Return a report for each field, ordered by the total score lost, largest first."""
    by_name = defaultdict(list)
    for outcome in outcomes:
        for field in outcome.fields:
            by_name[field.name].append(field)
    reports = [
        FieldReport(name=name, score=summarize([f.score for f in own]), mistakes=_mistakes(own))
        for name, own in by_name.items()
    ]
    return sorted(reports, key=lambda each: (each.score.mean - 1) * each.score.n)


def field_lines(reports: Sequence[FieldReport]) -> Iterator[str]:
    if reports:
        yield "Each field, where it was expected or given:"
    for report in reports:
        yield "; ".join([f"  {report.name}: {report.score}", *map(str, report.mistakes)])


def _mistakes(fields: list[FieldScore]) -> list[Mistake]:
    mistakes = []
    for kind, count in Counter(each.mistake for each in fields if each.mistake).most_common():
        cases = Counter((each.expected, each.given) for each in fields if each.mistake == kind)
        expected, given = (
            text and shorten(text, MAX_QUOTE_LENGTH) for text in cases.most_common(1)[0][0]
        )
        mistakes.append(Mistake(kind=kind, count=count, expected=expected, given=given))
        mistakes[-1]._is_private = True  # type: ignore[misc]
    return mistakes
