"""Searching for the demos that make a program score best."""

from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import dspy

from stratagem.data.splitting import Split, split, stratified
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifier import Classifier
from stratagem.optimizers.classifying.cascades import choose_threshold
from stratagem.optimizers.classifying.parts import (
    promised_accuracy,
    require_accuracy,
    with_demos_of,
)
from stratagem.optimizers.classifying.tuning import Options, Tuning
from stratagem.optimizers.proposing.demos.from_chains import DEFAULT_TOOL_CALLS
from stratagem.optimizers.proposing.demos.racing import search_demos
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.search.base import Search
from stratagem.optimizers.search.classifier_findings import classifier_findings, scored_answers
from stratagem.optimizers.search.earlier_program import with_corrections
from stratagem.optimizers.storage.trial import Trial
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.loops import run_sync

_FOR_A_CASCADES_DEMOS = 0.4  # Of what is left. The rest is for its threshold and the test.


@dataclass(eq=False, repr=False, kw_only=True)
class DemoSearch(Search):
    """Chooses each role's demos: which, how many, in what order, and fixed or nearest.

    It takes the options of every search, and these.

    A `Classifier` keeps all the examples. For it, the search learns by cross-validation where to
    ask the model, and how to weigh its replies.

    Args:
        max_demos: The most that one prompt shows.
        max_tool_calls: For a tool pattern without worked examples, the most calls of its tools
            without side effects in looking for chains that lead to the answers. 0 makes none.
        min_accuracy: For a `Classifier` or a `Cascade`, the accuracy that its sure answers must
            keep to on new data, such as 0.95. By default, the one that the student or `start` was
            compiled with.
    """

    max_demos: int = 24
    max_tool_calls: int = DEFAULT_TOOL_CALLS
    min_accuracy: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_demos", self.max_demos)
        check_count("max_tool_calls", self.max_tool_calls, least=0)
        accuracy = self.min_accuracy
        if accuracy is not None and not (isinstance(accuracy, float) and 0 < accuracy < 1):
            raise InputError(
                f"min_accuracy must be above 0 and below 1, such as 0.95, not {accuracy!r}."
            )

    @property
    def _classifier_options(self) -> Options:
        shared = super()._classifier_options
        return replace(shared, max_demos=self.max_demos, min_accuracy=self.min_accuracy)

    def _student(self, student: Any, worked: list[Worked]) -> dspy.Module:
        if self.min_accuracy and not isinstance(student, Classifier | Cascade):
            raise InputError(
                f"min_accuracy is for a Classifier or a Cascade, not for {type(student).__name__}."
            )
        given = super()._student(student, worked)
        if isinstance(given, Classifier | Cascade) and (accuracy := promised_accuracy(given)):
            require_accuracy(given := given.deepcopy(), accuracy)  # A copy has no report.
        return given

    def _split(
        self,
        program: dspy.Module,
        trainset: list[dspy.Example],
        valset: list[dspy.Example] | None,
        testset: list[dspy.Example] | None,
        *,
        shown: list[Any],
    ) -> Split:
        cheap = program.module if isinstance(program, Cascade) else None
        if isinstance(cheap, Classifier) and not cheap._compiled:  # It is fitted anew on these.
            trainset, cheap.predict.demos = with_demos_of(cheap, trainset), []
        if not _is_classifier(program):
            parts = super()._split(program, trainset, valset, testset, shown=shown)
            return with_corrections(parts, program)
        examples = with_demos_of(program, [*trainset, *(valset or ())])
        outputs, accuracy = list(program.signature.output_fields), promised_accuracy(program)
        parts = split(examples, None, testset, seed=self.seed, declared=outputs, outputs=outputs)
        program.predict.demos, program.regression.value, program.policy.value = [], None, None
        if accuracy:
            require_accuracy(program, accuracy)
        pool = stratified(parts.all_training_rows, self.seed, outputs)
        test = parts.test if parts.test_was_given else []
        return replace(parts, pool=pool, selection=[], test=test, duplicates=())

    def _search(
        self, session: Session, program: dspy.Module, given: dspy.Module, worked: list[Worked]
    ) -> list[Trial]:
        if not _is_classifier(program):
            return super()._search(session, program, given, worked)
        parts, runs, spending = session.parts, session.runs, session.spending
        tuning = Tuning(program, parts.pool, parts.test, runs, spending, self._classifier_options)
        scored = None
        try:
            run_sync(tuning.run())
            scored = run_sync(scored_answers(tuning, runs))
        finally:
            self._findings = classifier_findings(tuning, scored, spending, self._origin, parts)
        return [Trial(p.summary, p.score.n, p.score.mean) for p in self._findings.candidates]

    async def _explore(self, session: Session, worked: list[Worked]) -> None:
        start, used = session.race.candidates[0], session.share_used
        chooses = isinstance(start.program, Cascade) and not start.program.certificate
        until = used + (1 - used) * _FOR_A_CASCADES_DEMOS if chooses else 1.0
        limits = {"most": self.max_demos, "tool_calls": self.max_tool_calls}
        await search_demos(self, session, start, worked, until=until, **limits)
        if chooses:
            await choose_threshold(session)


def _is_classifier(program: dspy.Module) -> TypeGuard[Classifier]:
    """A subclass with a loop of its own must really be run to be scored, so it is raced."""
    return isinstance(program, Classifier) and type(program).solve is Classifier.solve
