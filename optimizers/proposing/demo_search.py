"""Searching for the demos that make a program score best."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import dspy

from stratagem.data.splitting import Labelling, Split, split, stratified
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifier import Classifier
from stratagem.optimizers.classifying.cascades import choose_threshold
from stratagem.optimizers.classifying.parts import with_demos_of
from stratagem.optimizers.classifying.tuning import Options, Tuning
from stratagem.optimizers.proposing.demos.from_errors import completed, improved
from stratagem.optimizers.proposing.demos.sources import gather_pools, good_enough_for
from stratagem.optimizers.proposing.demos.space import DemoSet
from stratagem.optimizers.racing.candidate import Candidate
from stratagem.optimizers.racing.race import Race
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.racing.studies import study
from stratagem.optimizers.scoring.running import Outcome
from stratagem.optimizers.search.base import Search
from stratagem.optimizers.search.classifier_findings import classifier_findings, scored_answers
from stratagem.optimizers.storage.trial import Trial
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.common.checks import check_count
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.loops import run_sync

_OPENING = 4  # Candidates in the likeliest forms, before Optuna has a say.
_BEFORE_LEARNING_FROM_ERRORS = 2
_MOST_PROPOSALS = 60
_MOST_UNAFFORDABLE = (
    4  # Sets that the budget can't see through. The opening's last is the smallest.
)
_BOOTSTRAP_SHARE = 0.3
_FOR_A_CASCADES_DEMOS = 0.4  # Of what is left. The rest is for its threshold and the test.
_AFTER_AN_OVERFLOW = 0.8  # The share of an overflowing set's size that later sets may have.
_AFTER_A_PERFECT_SCORE = 6  # Proposals in which to look for a cheaper set that is as good.

_Sets = dict[str, DemoSet]


@dataclass(eq=False, repr=False, kw_only=True)
class DemoSearch(Search):
    """Chooses each role's demos: which, how many, in what order, and fixed or nearest.

    It takes the options of every search, which the manual lists, and these.

    A `Classifier` keeps all the examples. For it, the search learns by cross-validation where to
    ask the model, and how to weigh its replies.

    Args:
        max_demos: The most that one prompt shows.
        min_accuracy: For a `Classifier` or a `Cascade`, the accuracy that its sure answers must
            keep to on new data, such as 0.95.
    """

    max_demos: int = 24
    min_accuracy: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_demos", self.max_demos)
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
        return super()._student(student, worked)

    def _split(
        self,
        program: dspy.Module,
        trainset: list[dspy.Example],
        valset: list[dspy.Example] | None,
        testset: list[dspy.Example] | None,
        *,
        shown: list[Any],
    ) -> Split:
        if not _is_classifier(program):
            return super()._split(program, trainset, valset, testset, shown=shown)
        examples = with_demos_of(program, [*trainset, *(valset or ())])
        declared = list(program.signature.output_fields)
        parts = split(examples, None, testset, seed=self.seed, declared=declared)
        test = parts.test if parts.test_was_given else []
        rows = [*parts.pool, *parts.selection, *([] if test else parts.test)]
        program.predict.demos, program.regression.value, program.policy.value = [], None, None
        return replace(parts, pool=stratified(rows, self.seed, declared), selection=[], test=test)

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
            self._findings = classifier_findings(tuning, scored, spending, self._origin)
        return [Trial(p.summary, p.score.n, p.score.mean) for p in self._findings.candidates]

    async def _explore(self, session: Session, worked: list[Worked]) -> None:
        start, used = session.race.candidates[0], session.share_used
        chooses = isinstance(start.program, Cascade) and not self.min_accuracy
        until = used + (1 - used) * _FOR_A_CASCADES_DEMOS if chooses else 1.0
        await search_demos(self, session, start, worked, most=self.max_demos, until=until)
        if chooses:
            await choose_threshold(session)


def _is_classifier(program: dspy.Module) -> TypeGuard[Classifier]:
    """A subclass with a loop of its own must really be run to be scored, so it is raced."""
    return isinstance(program, Classifier) and type(program).solve is Classifier.solve


async def search_demos(
    search: Search,
    session: Session,
    base: Candidate,
    worked: list[Worked],
    *,
    most: int,
    until: float,
) -> None:
    """Race the base with other demos, until this share of the budget is used."""
    race, used = session.race, session.share_used
    has_demos = any(role.demos for role in base.program.predictors())
    if race.is_unbeatable and not has_demos:
        return
    good_enough = good_enough_for(base.outcomes)
    pools, without = await gather_pools(
        session,
        base.program,
        worked,
        teacher=search.teacher,
        most=most,
        good_enough=good_enough,
        until=used + (until - used) * _BOOTSTRAP_SHARE,
    )
    prefix = "" if base is race.candidates[0] else f"{base.summary} with "
    if without:
        where = f" in {base.summary}" if prefix else ""
        session.notes.append(
            f"No run that scored {good_enough} or more gave a demo for {', '.join(without)}"
            f"{where}. Check the metric, name a stronger teacher, "
            "label all of the role's fields, or give a tool pattern worked examples."
        )
    family: dict[Candidate, _Sets] = {base: {pool.role: pool.own for pool in pools}}
    label_of, attempts = Labelling(session.parts.pool, session.parts.declared), Counter[Candidate]()
    longest = math.inf  # The size of demos that may still fit the context window.

    async def estimate(sets: _Sets) -> float:
        nonlocal longest
        while _size(sets) > longest:
            sets = {name: demos.shortened() for name, demos in sets.items()}
        leader = race.leader
        if race.is_unbeatable and leader in family and _size(sets) >= _size(family[leader]):
            return 0.0  # It could at best tie, at a higher price.
        candidate = await session.enter(_with(base.program, sets), prefix + _in_words(sets))
        if race.is_too_long(candidate):
            longest = _size(sets) * _AFTER_AN_OVERFLOW
            return await estimate(sets) if longest and session.is_open(until) else 0.0
        family.setdefault(candidate, sets)
        return race.estimate(candidate)

    if has_demos and pools and session.is_open(until):
        await estimate({pool.role: completed(pool) for pool in pools})
    opening = [
        {k: v for p in pools for k, v in p.opening(turn).items()} for turn in range(_OPENING)
    ]
    patience = _AFTER_A_PERFECT_SCORE
    with study(search.seed, opening) as proposals:
        for turn in range(_MOST_PROPOSALS if pools else 0):
            if race.is_unbeatable:
                patience -= 1
            probed = [each for each in family if len(each.outcomes) == 1]
            unaffordable = sum(not session.affords(each, race.left(each)) for each in probed)
            if patience < 0 or unaffordable >= _MOST_UNAFFORDABLE or not session.is_open(until):
                break
            best, failures = _best_fixed_set(race, family, good_enough)
            if failures and turn >= _BEFORE_LEARNING_FROM_ERRORS and turn % 2 == 0:
                sets, attempt = family[best], attempts[best]
                attempts[best] += 1
                await estimate(
                    {p.role: improved(p, sets[p.role], failures, label_of, attempt) for p in pools}
                )
            else:
                trial = proposals.ask()
                proposals.tell(trial, await estimate({p.role: p.propose(trial) for p in pools}))


def _best_fixed_set(
    race: Race, family: dict[Candidate, _Sets], good_enough: float
) -> tuple[Candidate, list[Outcome]]:
    """The best of those that have fixed demos, and its failures."""
    fixed = [
        each
        for each, sets in family.items()
        if len(each.outcomes) > 1 and any(one.demos and not one.nearest for one in sets.values())
    ]
    best = max(fixed or family, key=lambda each: (len(each.outcomes), race.estimate(each)))
    return best, [o for o in best.measured if fixed and (o.score or 0) < good_enough]


def _with(program: dspy.Module, sets: _Sets) -> dspy.Module:
    copy = program.deepcopy()
    roles = dict(copy.named_predictors())
    for name, demos in sets.items():
        demos.give_to(roles[name])
    return copy


def _in_words(sets: _Sets) -> str:
    if len(sets) == 1:
        return str(*sets.values())
    return " and ".join(f"{demos} for {name}" for name, demos in sets.items())


def _size(sets: _Sets) -> float:
    return sum(demos.size for demos in sets.values())
