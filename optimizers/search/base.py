"""What the three searches have in common: their options, and the course of `compile`."""

import logging
import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import dspy

from stratagem.data.splitting import Split, split
from stratagem.optimizers.racing.execution import LocalExecutor
from stratagem.optimizers.racing.race import Race, Rules
from stratagem.optimizers.racing.runs import Runs
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.demos import given_demos
from stratagem.optimizers.scoring.progress import progress_bar
from stratagem.optimizers.scoring.report import SearchReport, metric_name
from stratagem.optimizers.scoring.running import Metric, check_metric, checked_examples, models_of
from stratagem.optimizers.search.earlier_program import carry_over
from stratagem.optimizers.search.findings import Findings, FrontPoint, Origin, findings_of
from stratagem.optimizers.search.preparing import prepare, without_memory
from stratagem.optimizers.storage.fingerprints import (
    code_fingerprint,
    digest,
    embedder_fingerprint,
    function_fingerprint,
    model_fingerprint,
    program_fingerprint,
)
from stratagem.optimizers.storage.spending import Spending
from stratagem.optimizers.storage.trial import Trial
from stratagem.runtime.authoring.worked import Worked, as_worked
from stratagem.runtime.budget.budget import Budget, check_budget
from stratagem.runtime.budget.spending import spending
from stratagem.runtime.common.checks import check_count, check_number
from stratagem.runtime.common.errors import BudgetExceededError, InputError
from stratagem.runtime.common.loops import run_sync
from stratagem.runtime.common.parts import roles_of
from stratagem.runtime.common.task import label_set
from stratagem.runtime.common.text import text_of
from stratagem.runtime.tools.tool import side_effects_of

logger = logging.getLogger(__name__)

_FEWEST_CALLS = 25
_NO_BEARING = frozenset({"budget", "concurrency", "progress", "storage", "_findings"})


@dataclass(eq=False, repr=False)
class Search:
    """Proposes programs, races them on the same examples, and tests the winner on others.

    Args:
        metric: `metric(example, prediction)`, as in DSPy. Higher is better.
        budget: For the whole search, over all its workers and restarts, the test included.
        seed: For the split and the proposals.
        margin: Of the candidates this close to the best mean, the cheapest to run wins.
        max_tokens_per_input: The most that the winner may take on average.
        max_calls_per_input: Likewise.
        teacher: A stronger model to make the demos and the reasoning structures.
        storage: A file, or a postgresql:// URL for several workers. By default, the user's cache.
        concurrency: Examples in flight. By default 8, and never more than the model takes.
        progress: Whether to draw a bar on stderr.
    """

    default_calls: ClassVar[int] = 300

    metric: Metric
    _: KW_ONLY
    budget: Budget | None = None
    seed: int = 0
    margin: float = 0.01
    max_tokens_per_input: int | None = None
    max_calls_per_input: int | None = None
    teacher: dspy.BaseLM | None = None
    storage: str | os.PathLike[str] | None = None
    concurrency: int | None = None
    progress: bool = False
    _findings: Findings | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        check_metric(self.metric)
        check_budget(self.budget)
        check_count("seed", self.seed, least=0)
        check_number("margin", self.margin, least=0)
        for name in ("max_tokens_per_input", "max_calls_per_input", "concurrency"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if self.teacher is not None and not isinstance(self.teacher, dspy.BaseLM):
            raise InputError(f"teacher must be a model, as connect returns, not {self.teacher!r}.")
        if self.budget and (calls := self.budget.calls) is not None and calls < _FEWEST_CALLS:
            raise InputError(
                f"A search needs at least {_FEWEST_CALLS} calls, not {calls}. "
                "A few hundred work well."
            )

    @property
    def report(self) -> SearchReport | None:
        """What the last `compile` found. `save` stores it with the program."""
        return self._findings.report if self._findings else None

    @property
    def best(self) -> Any:
        """The winner, or the best so far if the last `compile` was interrupted or failed."""
        return self._findings.program if self._findings else None

    @property
    def front(self) -> list[FrontPoint]:
        """The programs that no other matched for less, the cheapest first."""
        return self._findings.front if self._findings else []

    def compile(
        self,
        student: Any,
        *,
        trainset: Iterable[dspy.Example],
        valset: Iterable[dspy.Example] | None = None,
        testset: Iterable[dspy.Example] | None = None,
        demos: Iterable[Any] = (),
        start: dspy.Module | None = None,
    ) -> Any:
        """Return the best program found, and leave `student` as it is.

        Args:
            trainset: The source of demos, and of each of the next two sets that isn't given.
            valset: What candidates are chosen on.
            testset: What the report's scores are measured on.
            demos: `Worked` examples or earlier runs, for tool patterns to choose from as well.
            start: A program compiled earlier. The student takes over what still fits.
        """
        from stratagem.optimizers.storage.opening import open_store

        self._findings, worked = None, as_worked(demos)
        given = self._student(student, worked)
        program = without_memory(given)
        if start is not None:
            carry_over(start, program)
        if writers := self._writers(program):
            logger.warning("The search will really call %s, many times.", ", ".join(writers))
        roles = roles_of(program).values()
        parts = split(
            checked_examples(trainset, "trainset"),
            None if valset is None else checked_examples(valset, "valset"),
            None if testset is None else checked_examples(testset, "testset"),
            seed=self.seed,
            shown=[*(demo for role in roles for demo in role.demos), *(w.inputs for w in worked)],
            declared=_declared_labels(program),
        )
        budget = self.budget or Budget(calls=self.default_calls)
        with (
            open_store(self.storage, self._fingerprint(program, parts, worked)) as store,
            spending(budget) as ledger,
            progress_bar(self.progress, budget.calls) as show,
        ):
            spent = Spending(budget, ledger, store)
            executor = LocalExecutor(self.metric, store, spent)
            runs = Runs(executor, store, spent, concurrency=self.concurrency, show=show)
            session = Session(runs, spent, parts)
            finished = False
            try:
                run_sync(self._run(session, program, worked))
                store.publish(_trials(session.race))
                self._check_winner(session.race)
                finished = True
            finally:
                if session.has_begun:
                    origin = Origin(type(self).__name__, metric_name(self.metric), self.seed)
                    self._findings = findings_of(session, origin, given, finished=finished)
        return self.best

    def _student(self, student: Any, worked: list[Worked]) -> dspy.Module:
        """Refuse what this search can't work on, before anything is paid."""
        models_of(student)
        if not student.predictors():
            raise InputError("The program has no predictor to tune. Add a role.")
        given_demos(student, worked, strict=True)
        return student

    def _writers(self, program: dspy.Module) -> list[str]:
        return side_effects_of(program)

    async def _explore(self, session: Session, worked: list[Worked]) -> None:
        """Propose candidates until the session has no room for more."""
        raise NotImplementedError

    async def _run(self, session: Session, program: dspy.Module, worked: list[Worked]) -> None:
        rules = Rules(self.margin, self.max_tokens_per_input, self.max_calls_per_input)
        for _ in session.spending.stages():
            if not session.has_begun:
                await prepare(session, program, self.teacher)
                await session.begin(program, rules)
            else:
                await session.go_on()
            race = session.race
            try:
                await self._explore(session, worked)
                await race.finish()
            except BudgetExceededError:
                race.ran_out_of_budget = True
            await session.end()

    def _check_winner(self, race: Race) -> None:
        if not race.rules.allow(race.winner):
            least = min(race.finishers or race.candidates[:1], key=lambda each: each.price)
            raise InputError(
                "No candidate kept to the limit for each input. The cheapest took "
                f"{least.tokens:.0f} tokens and {least.calls:.3g} calls. Raise the limit."
            )

    def _fingerprint(self, program: dspy.Module, parts: Split, worked: list[Worked]) -> str:
        """Searches with the same fingerprint are one search, on one budget."""
        options = {
            k: function_fingerprint(v) for k, v in vars(self).items() if k not in _NO_BEARING
        }
        examples = [list(map(dict, part)) for part in (parts.pool, parts.selection, parts.test)]
        teacher = self.teacher and model_fingerprint(self.teacher)
        first_input = text_of(next(iter(parts.pool[0].inputs().values())))
        embedders = [
            embedder_fingerprint(embedder, first_input)
            for role in roles_of(program).values()
            if (embedder := getattr(role, "embedder", None))
        ]
        return digest(
            type(self).__name__,
            options,
            teacher,
            program_fingerprint(program),
            code_fingerprint(program),
            examples,
            worked,
            *embedders,
        )


def _declared_labels(program: dspy.Module) -> set[str]:
    """The outputs whose type lists their labels."""
    outputs = [role.signature.output_fields for role in roles_of(program).values()]
    return {name for fields in outputs for name, field in fields.items() if label_set(field)}


def _trials(race: Race) -> list[Trial]:
    return [
        Trial(each.summary, len(each.measured), race.estimate(each)) for each in race.candidates
    ]
