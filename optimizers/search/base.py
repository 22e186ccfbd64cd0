"""What the searches have in common: their options, and the course of `compile`."""

import logging
import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import dspy

from stratagem.data.splitting import Split, split
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifier import Classifier
from stratagem.optimizers.classifying.parts import tune_parts
from stratagem.optimizers.classifying.tuning import Options
from stratagem.optimizers.racing.execution import Executor
from stratagem.optimizers.racing.race import Race, Rules
from stratagem.optimizers.racing.runs import Runs
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.demos import given_demos, taker_of_worked_examples
from stratagem.optimizers.scoring.metric_names import metric_name
from stratagem.optimizers.scoring.progress import progress_bar
from stratagem.optimizers.scoring.report import SearchReport
from stratagem.optimizers.scoring.running import (
    Metric,
    check_metric,
    check_side_effects,
    checked_examples,
    models_of,
)
from stratagem.optimizers.search.earlier_program import carry_over, with_earlier_labels
from stratagem.optimizers.search.estimating import Estimate, estimate
from stratagem.optimizers.search.findings import Findings, FrontPoint, Origin, findings_of
from stratagem.optimizers.search.preparing import prepare, without_memory
from stratagem.optimizers.search.starvation import with_starvation_told
from stratagem.optimizers.storage.fingerprints import (
    code_fingerprint,
    embedder_fingerprint,
    function_fingerprint,
    model_fingerprint,
    program_fingerprint,
)
from stratagem.optimizers.storage.spending import Spending
from stratagem.optimizers.storage.trial import Trial
from stratagem.optimizers.storage.vectors import SearchVectors
from stratagem.runtime.authoring.worked import Worked, as_worked
from stratagem.runtime.budget import Budget, check_budget, spending
from stratagem.runtime.cluster.opening import check_executor, open_cluster
from stratagem.runtime.core.checks import check_count, check_number
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import BudgetExceededError, InputError
from stratagem.runtime.core.loops import run_sync
from stratagem.runtime.core.media import check_can_be_saved
from stratagem.runtime.core.parts import parts_of, roles_of
from stratagem.runtime.core.task import label_set
from stratagem.runtime.core.text import digest, text_of
from stratagem.runtime.tools.tool import Tool, tools_within

logger = logging.getLogger(__name__)

_FEWEST_CALLS = 25
_NO_BEARING = frozenset(
    {
        "budget",
        "concurrency",
        "executor",
        "progress",
        "storage",
        "_findings",
        "allow_side_effects",
        "provided_are_test_data",
    }
)
# Options that the first release lacked. At their defaults, they must not change a fingerprint.
_ADDED_LATER = frozenset({"embedder", "max_tool_calls", "min_accuracy"})


@dataclass(eq=False, repr=False)
class Search:
    """Proposes programs, races them on the same examples, and tests the winner on others.

    Args:
        metric: `metric(example, prediction)`, as in DSPy. Higher is better.
        budget: For the whole search, over all its workers and restarts, the test included. By
            default it is 300 calls, 500 for instructions, and 1000 for patterns.
        seed: For the split and the proposals. With the same replies it gives the same program at
            any concurrency, unless a limit on seconds decides.
        margin: Of the candidates this close to the best mean, the cheapest to run wins. That is
            in dollars where prices are known, and otherwise in tokens.
        max_tokens_per_input: The most tokens that the winner may take, on average.
        max_calls_per_input: The most calls that the winner may take, on average.
        teacher: A stronger model to make demos, instructions and reasoning structures.
        storage: A file, or a postgresql:// URL for several workers. By default, the user's cache.
        concurrency: Examples in flight. By default 8, and never more than the model takes.
        progress: Whether to draw a bar on stderr. Each candidate is also logged, to `stratagem`.
        executor: A Dask client, whose workers then run the examples.
        allow_side_effects: Whether to run a program whose tools declare side effects.
        provided_are_test_data: Whether what tools return for provided values may become demos.
    """

    default_calls: ClassVar[int] = 300
    _rewrites: ClassVar[bool] = False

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
    executor: Any = None
    allow_side_effects: bool = False
    provided_are_test_data: bool = False
    _findings: Findings | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        check_metric(self.metric)
        check_budget(self.budget)
        check_executor(self.executor)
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
        program, parts = self._prepared(given, start, worked, trainset, valset, testset)
        budget = self.budget or Budget(calls=self.default_calls)
        embedders = self._embedders(program, parts)
        fingerprint = self._fingerprint(program, parts, worked, [name for _, name in embedders])
        with (
            open_cluster(self.executor) as cluster,
            open_store(self.storage, fingerprint) as store,
            using(current().but(stored_vectors=SearchVectors(store, dict(embedders)))),
            spending(budget) as ledger,
            progress_bar(self.progress, budget.calls) as show,
        ):
            spent = Spending(budget, ledger, store)
            executor = Executor(self.metric, store, spent, cluster)
            runs = Runs(executor, store, spent, concurrency=self.concurrency, show=show)
            session = Session(runs, spent, parts)
            has_tools = taker_of_worked_examples(program) or getattr(self, "tools", None)
            session.may_find_chains = bool(has_tools) and store.began_with("chains")
            session.may_widen = store.began_with("wide races")
            store.publish(self._search(session, program, given, worked))
            self._findings = self._findings and with_starvation_told(self._findings, session)
        return self.best

    def _prepared(
        self,
        given: dspy.Module,
        start: dspy.Module | None,
        worked: list[Worked],
        trainset: Iterable[dspy.Example],
        valset: Iterable[dspy.Example] | None,
        testset: Iterable[dspy.Example] | None,
    ) -> tuple[dspy.Module, Split]:
        """The copy that the search starts from, and its examples. Nothing is sent for this."""
        program = without_memory(given)
        if start is not None:
            carry_over(start, program)
        check_side_effects(self._tools(program), self.allow_side_effects)
        _warn_of(self._tools(program))
        parts = self._split(
            program,
            checked_examples(trainset, "trainset"),
            None if valset is None else checked_examples(valset, "valset"),
            None if testset is None else checked_examples(testset, "testset"),
            shown=[each.inputs for each in worked],
        )
        if start is not None and not parts_of(program, Classifier):
            parts = with_earlier_labels(parts, program)
        _check_demos_can_be_saved(program, parts.pool)
        return program, parts

    def _plan(
        self,
        student: Any,
        trainset: Iterable[dspy.Example],
        testset: Iterable[dspy.Example] | None = None,
        start: dspy.Module | None = None,
    ) -> tuple[Split, Estimate]:
        """The split that `compile` would make, and what it would spend."""
        given = self._student(student, [])
        program, parts = self._prepared(given, start, [], trainset, None, testset)
        calls = (self.budget and self.budget.calls) or self.default_calls
        most = getattr(self, "max_demos", 0)
        return parts, estimate(program, parts, calls=calls, max_demos=most, rewrites=self._rewrites)

    def _split(
        self,
        program: dspy.Module,
        trainset: list[dspy.Example],
        valset: list[dspy.Example] | None,
        testset: list[dspy.Example] | None,
        *,
        shown: list[Any],
    ) -> Split:
        """`shown` has the inputs of worked examples."""
        demos = [demo for role in roles_of(program).values() for demo in role.demos]
        declared = _declared_labels(program)
        return split(
            trainset, valset, testset, seed=self.seed, shown=[*demos, *shown], declared=declared
        )

    def _search(
        self, session: Session, program: dspy.Module, given: dspy.Module, worked: list[Worked]
    ) -> list[Trial]:
        """Leave the findings in `_findings`, also if the search is cut off."""
        finished = False
        try:
            run_sync(self._run(session, program, worked))
            self._check_winner(session.race)
            finished = True
        finally:
            if session.has_begun:
                self._findings = findings_of(session, self._origin, given, finished=finished)
        return _trials(session.race)

    @property
    def _origin(self) -> Origin:
        return Origin(type(self).__name__, metric_name(self.metric), self.seed)

    @property
    def _classifier_options(self) -> Options:
        return Options(self.seed, self.margin, self.max_tokens_per_input)

    def _student(self, student: Any, worked: list[Worked]) -> dspy.Module:
        """Refuse what this search can't work on, before anything is paid."""
        models_of(student)
        if not (student.predictors() or isinstance(student, Cascade)):  # It has its threshold.
            raise InputError("The program has no predictor to tune. Add a role.")
        given_demos(student, worked, strict=True)
        return student

    def _tools(self, program: dspy.Module) -> list[Tool]:
        return tools_within(program)

    async def _explore(self, session: Session, worked: list[Worked]) -> None:
        """Propose candidates until the session has no room for more."""
        raise NotImplementedError

    async def _run(self, session: Session, program: dspy.Module, worked: list[Worked]) -> None:
        rules = Rules(self.margin, self.max_tokens_per_input, self.max_calls_per_input)
        for _ in session.spending.stages():
            if not session.has_begun:
                await prepare(session, program, self.teacher)
                await tune_parts(session, program, self._classifier_options)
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

    def _embedders(self, program: dspy.Module, parts: Split) -> list[tuple[int, str]]:
        """The id and the fingerprint of each role's embedder, and of the search's own."""
        first_input = text_of(next(iter(parts.pool[0].inputs().values())))
        owners = [*roles_of(program).values(), self]
        used = [embedder for owner in owners if (embedder := getattr(owner, "embedder", None))]
        distinct = {id(embedder): embedder for embedder in used}
        names = {key: embedder_fingerprint(each, first_input) for key, each in distinct.items()}
        return [(id(embedder), names[id(embedder)]) for embedder in used]

    def _fingerprint(
        self, program: dspy.Module, parts: Split, worked: list[Worked], embedders: list[str]
    ) -> str:
        """Searches with the same fingerprint are one search, on one budget."""
        options = {
            name: function_fingerprint(value)
            for name, value in vars(self).items()
            if name not in _NO_BEARING
            and not (name in _ADDED_LATER and value == getattr(type(self), name))
        }
        examples = [list(map(dict, part)) for part in (parts.pool, parts.selection, parts.test)]
        teacher = self.teacher and model_fingerprint(self.teacher)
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


def _check_demos_can_be_saved(program: dspy.Module, examples: list[dspy.Example]) -> None:
    fields = {name for role in program.predictors() for name in role.signature.fields}
    for example in examples:
        for name in fields & set(example.keys()):
            check_can_be_saved(example[name])


def _declared_labels(program: dspy.Module) -> set[str]:
    """The outputs whose type lists their labels."""
    outputs = [role.signature.output_fields for role in roles_of(program).values()]
    return {name for fields in outputs for name, field in fields.items() if label_set(field)}


def _trials(race: Race) -> list[Trial]:
    return [
        Trial(each.summary, len(each.measured), race.estimate(each)) for each in race.candidates
    ]


def _warn_of(tools: list[Tool]) -> None:
    if undeclared := {t.name: None for t in tools if not (t.read_only or t.side_effects)}:
        logger.warning(
            "The search for tool traces leaves %s alone. Declare each tool that changes nothing "
            "with @stratagem.read_only, and the search can find demos for it.",
            ", ".join(undeclared),
        )
    if guarded := {tool.name: None for tool in tools if tool.approval}:
        logger.warning(
            "Calls to %s that need approval are refused in a search. To have them made, compile "
            "with a harmless stand-in.",
            ", ".join(guarded),
        )
