"""What a search found, in a form that can be printed and stored."""

import math
import operator
import textwrap
import weakref
from collections.abc import Iterator

import dspy
import pydantic
from dspy.predict.parameter import Parameter

from stratagem.optimizers.field_report import FieldReport, field_lines
from stratagem.optimizers.label_report import LabelReport
from stratagem.optimizers.risk_control import Promise
from stratagem.optimizers.statistics import Gain, Score
from stratagem.runtime.core.display import pairs_table, tag, view
from stratagem.runtime.core.errors import Note
from stratagem.runtime.core.parts import parts_of
from stratagem.runtime.core.record import Usage


class Point(pydantic.BaseModel, frozen=True):
    """A candidate's score on the validation set, and what it takes for each input."""

    summary: str
    score: Score
    tokens: float
    calls: float
    dollars_per_thousand: float | None = pydantic.Field(default=None, exclude_if=operator.not_)


class StageEffect(pydantic.BaseModel, frozen=True):
    """What one stage of a pipeline contributes, as estimated on the validation set.

    Attributes:
        tuned: Whether the winner keeps any tuning of it.
        gain: The score that is lost without its tuning. None if it had none, or wasn't ablated.
        on_teacher: The score that it would gain on the teacher's model, if that was tried.
    """

    role: str
    tuned: bool
    gain: float | None
    on_teacher: float | None

    def __str__(self) -> str:
        if self.gain is None:
            said = "tuned, with an effect that could not be told" if self.tuned else "not tuned"
        else:
            said = (
                f"tuning gained {self.gain:+.2f}"
                if self.tuned
                else "tuning gained nothing, and was taken back"
            )
        more = "" if self.on_teacher is None else f"; {self.on_teacher:+.2f} on the teacher's model"
        return f"{self.role}: {said}{more}"


class ModuleEffect(pydantic.BaseModel, frozen=True):
    """How a reasoning module fared on the validation set.

    Attributes:
        subsets: How many of those raced had it.
        effect: Their mean score less that of the others. None if all had it.
    """

    name: str
    in_best: bool
    subsets: int
    effect: float | None

    @property
    def earned_its_place(self) -> bool:
        return self.in_best and (self.effect or 0) > 0

    def __str__(self) -> str:
        return f"{self.name} ({'always in' if self.effect is None else f'{self.effect:+.2f}'})"


class InstructionChange(pydantic.BaseModel, frozen=True):
    """A role's instruction in the baseline, and in the winner."""

    role: str
    before: str
    after: str

    def __str__(self) -> str:
        before, after = (textwrap.indent(text, "    ") for text in (self.before, self.after))
        if before == after:
            return f"The instruction of {self.role} was kept:\n{before}"
        return f"The instruction of {self.role}\n  before:\n{before}\n  after:\n{after}"


class SearchReport(pydantic.BaseModel, frozen=True):
    """Scores are on held-out examples, which were neither demos nor used to choose.

    Attributes:
        embedded: Whether the models ran in the process, not on a server.
        finished: False for the best so far of an interrupted search, which has no scores, and
            for a search in which too many calls failed.
        chosen: The winning candidate, in words.
        examples: The sizes of the training ("demos"), validation ("selection") and test sets.
        tokens_per_input: What a call of the program takes, before and after.
        front: The Pareto front of score against cost.
        no_model: What logistic regression on the same rows scores, where the answers are labels.
            For a `Classifier` it is also `before`. For any other program it is plain accuracy.
        promise: What came of `min_accuracy`.
        classifier: What the search of a `Classifier` found besides.
        fields: The winner's score in each field, where the metric is `fields`.
        instructions: Each role's, where they were searched.
        dollars_per_thousand: What a thousand inputs cost, before and after, if that is known.
        usage: All that the search spent, over all its workers and restarts.
        adapter: The adapter that wrote the prompts. A file holds it beside the report.
        stages: Each stage's part in the gain, for a pipeline of several.
        sections: The proposers' own parts of the report, by the proposer's name.
    """

    optimizer: str
    metric: str
    models: list[str]
    embedded: bool
    seed: int
    finished: bool
    before: Score | None
    after: Score | None
    gain: Gain | None
    chosen: str
    candidates: int
    examples: dict[str, int]
    tokens_per_input: tuple[float, float]
    calls_per_input: tuple[float, float]
    front: list[Point]
    modules: list[ModuleEffect]
    usage: Usage
    notes: list[Note]
    no_model: Score | None = None
    promise: Promise | None = None
    classifier: LabelReport | None = None
    fields: list[FieldReport] = []
    instructions: list[InstructionChange] = []
    dollars_per_thousand: tuple[float, float] | None = None
    adapter: str | None = pydantic.Field(default=None, exclude=True)
    stages: list[StageEffect] = pydantic.Field(default=[], exclude_if=operator.not_)
    sections: dict[str, str] = pydantic.Field(default={}, exclude_if=operator.not_)

    def __repr__(self) -> str:
        return f"SearchReport({self.optimizer}: {self.after or 'no held-out score'})"

    def _repr_html_(self) -> str:
        scores = [(k, str(getattr(self, k))) for k in ("before", "after", "gain") if self.after]
        table = pairs_table([*scores, ("chose", self.chosen), *(("note", n) for n in self.notes)])
        whole = tag("details", tag("summary", "The whole report"), tag("pre", str(self)))
        return view(tag("strong", f"{self.optimizer}, held-out {self.metric}"), table, whole)

    def __str__(self) -> str:
        lines = self._classifier_lines(self.classifier) if self.classifier else self._lines()
        promise = [str(self.promise)] if self.promise else []
        return "\n".join([*lines, *promise, *self.sections.values(), *self.notes])

    def _classifier_lines(self, found: LabelReport) -> Iterator[str]:
        how = f"by {found.folds}-fold cross-validation" if found.folds else "on the test set"
        yield ", with ".join([f"Held-out {self.metric} {how}", *self.models])
        yield from filter(None, [found.scope])
        yield from found.rival_lines()
        if self.calls_per_input[1]:
            yield f"Gain over no model: {self.gain}"
        yield f"Chose {self.chosen}."
        yield from self._costs()
        yield from found.detail_lines()

    def _costs(self) -> Iterator[str]:
        if self.dollars_per_thousand:
            before, after = map(in_dollars, self.dollars_per_thousand)
            yield f"A thousand inputs cost {before} before, and {after} after."
        usage = self.usage
        dollars = f", {in_dollars(usage.cost)}" if usage.cost else ""
        yield f"The search took {usage.calls:,} calls and {usage.tokens:,} tokens{dollars}."
        if hits := usage.cache_hits:
            yield f"{hits:,} replies were replayed from the response cache, at no cost."

    def _lines(self) -> Iterator[str]:
        counts = self.examples
        if self.after:
            yield f"Held-out {self.metric} on {', '.join(self.models)}"
            yield from (f"  {name:<8}{getattr(self, name)}" for name in ("before", "after", "gain"))
            if self.no_model:
                yield f"With no model, logistic regression gets {self.no_model} right."
                if self.no_model.mean > self.after.mean:
                    yield "That is more than this program scores. Try the pattern Classifier."
        elif self.finished:
            yield "The budget ran out before the test, so there is no test score. Increase it."
        else:
            yield "The search was interrupted, so there is no test score. Run it again to resume."
        yield f"Chose {self.chosen}. Candidates raced: {self.candidates}."
        reused = f" ({n} by leave-one-out)" if (n := counts.get("leave_one_out")) else ""
        yield (
            f"Examples: {counts.get('demos')} for training, {counts.get('selection')} for "
            f"validation{reused}, {counts.get('test')} for testing."
        )
        yield "Tokens for each input: {:,.0f} before, {:,.0f} after.".format(*self.tokens_per_input)
        yield "Calls for each input: {:g} before, {:g} after.".format(*self.calls_per_input)
        yield from self._costs()
        yield from field_lines(self.fields)
        yield from map(str, self.instructions)
        if self.stages:
            yield "Each stage, estimated on the validation set:"
            yield from (f"  {stage}" for stage in self.stages)
        if len(self.front) > 1:
            yield "Pareto front, on the validation set, whose scores are optimistically biased:"
            for number, point in enumerate(self.front, 1):
                dollars = point.dollars_per_thousand
                cost = (
                    f"{in_dollars(dollars)} a thousand"
                    if dollars
                    else f"{point.tokens:,.0f} tokens"
                )
                yield f"  {number}. {cost}, {point.score}: {point.summary}"
        if self.modules:
            earned = [str(each) for each in self.modules if each.earned_its_place]
            rest = [
                str(each) for each in self.modules if each.in_best and not each.earned_its_place
            ]
            yield f"Modules that earned their place in validation: {', '.join(earned) or 'none'}."
            if rest:
                yield f"In the best structure raced, with no gain shown: {', '.join(rest)}."


def in_dollars(amount: float) -> str:
    """Format an amount with at least two significant digits."""
    digits = 1 - math.floor(math.log10(amount)) if 0 < amount < 1 else 2
    return f"${amount:,.{digits}f}"


# Kept beside the program, not on it: a copy that is tuned further must not inherit the score.
_reports: weakref.WeakKeyDictionary[dspy.Module, tuple[SearchReport, object]] = (
    weakref.WeakKeyDictionary()
)


def attach(program: dspy.Module, report: SearchReport) -> None:
    _reports[program] = report, _prompts(program)


def report_of(program: dspy.Module) -> SearchReport | None:
    """The program's report, unless its prompts or options have changed since."""
    report, prompts = _reports.get(program, (None, None))
    return report if report and prompts == _prompts(program) else None


def _prompts(program: dspy.Module) -> object:
    return [
        (
            part.signature.dump_state(),
            dict(part.config),
            [
                getattr(part, name, None)
                for name in ("nearest", "covering", "shortlist", "reply_form")
            ],
            list(map(dict, part.demos)),
        )
        if isinstance(part, dspy.Predict)
        else part.dump_state()
        for part in parts_of(program, Parameter).values()
    ]
