"""Searching for the demos that make a program score best."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import dspy

from stratagem.data.splitting import Split, split
from stratagem.optimizers.demo_space import DemoPool, DemoSet, demo_study
from stratagem.optimizers.demos import gather_pools, given_demos
from stratagem.optimizers.progress import progress_bar
from stratagem.optimizers.racing import Candidate, Race
from stratagem.optimizers.report import SearchReport, attach, metric_name
from stratagem.optimizers.running import (
    Metric,
    Outcome,
    Runner,
    caveats,
    check_metric,
    checked_examples,
    concurrency_for,
    models_of,
)
from stratagem.optimizers.statistics import compare, summarize
from stratagem.runtime.budget import Budget, check_budget, spending
from stratagem.runtime.errors import BudgetExceededError, InputError, check_count
from stratagem.runtime.ledger import Ledger
from stratagem.runtime.loops import run_sync
from stratagem.runtime.tools.tool import side_effects_of
from stratagem.runtime.worked import as_worked

logger = logging.getLogger(__name__)

DEFAULT_CALLS = 300
_FEWEST_CALLS = 25
_FEWEST_RUNS = 20
_GROWTH = 5  # How many times the tokens a prompt is expected to take once it has demos.
_TEST_SHARE = 0.2  # Of the budget, for each of the two programs that are tested.
_SELECTION_SHARE = 0.13  # For one candidate that runs on all the selection examples.
_BOOTSTRAP_SHARE = 0.2
_MOST_CANDIDATES = 40


class DemoSearch:
    """Chooses each role's demos: which, how many, and whether fixed or nearest to the input.

    Optuna proposes sets, and each races the best so far, starting from the program as given.

    Args:
        metric: `metric(example, prediction)`, as in DSPy. Higher is better.
        budget: For everything, the final measurement included. By default, 300 calls.
        max_demos: The most that one prompt shows.
        concurrency: Examples in flight. By default 8, and never more than the model takes.
        progress: Whether to draw a bar on stderr.

    Attributes:
        report: What the last `compile` found. `save` stores it with the program.
    """

    def __init__(
        self,
        metric: Metric,
        *,
        budget: Budget | None = None,
        seed: int = 0,
        max_demos: int = 24,
        concurrency: int | None = None,
        progress: bool = False,
    ) -> None:
        check_metric(metric)
        check_budget(budget)
        check_count("seed", seed, least=0)
        check_count("max_demos", max_demos)
        if budget and budget.calls is not None and budget.calls < _FEWEST_CALLS:
            raise InputError(
                f"A search needs at least {_FEWEST_CALLS} calls, not {budget.calls}. "
                "A few hundred work well."
            )
        self.metric = metric
        self.budget = budget or Budget(calls=DEFAULT_CALLS)
        self.seed = seed
        self.max_demos = max_demos
        self.concurrency = concurrency
        self.progress = progress
        self.report: SearchReport | None = None

    def compile(
        self,
        student: dspy.Module,
        *,
        trainset: Iterable[dspy.Example],
        valset: Iterable[dspy.Example] | None = None,
        testset: Iterable[dspy.Example] | None = None,
        demos: Iterable[Any] = (),
    ) -> Any:
        """Return a copy of `student` with the best demos found.

        Demos come from `trainset`, the choice is made on `valset`, and the report's scores are
        measured on `testset`. A set that isn't given is split off `trainset`.
        `demos` are `Worked` examples or earlier runs for a tool pattern to choose from as well.
        """
        runner = Runner(self.metric, concurrency_for(student, self.concurrency))
        roles = [role for _, role in student.named_sub_modules(type_=dspy.Predict)]
        if not student.predictors():
            raise InputError("The program has no predictor that can take demos. Add a role.")
        if writers := side_effects_of(student):
            logger.warning("The search will really call %s, many times.", ", ".join(writers))
        student, worked = student.deepcopy(), as_worked(demos)
        given = given_demos(student, worked)
        parts = split(
            checked_examples(trainset, "trainset"),
            None if valset is None else checked_examples(valset, "valset"),
            None if testset is None else checked_examples(testset, "testset"),
            seed=self.seed,
            shown=[*(demo for role in roles for demo in role.demos), *(w.inputs for w in worked)],
        )
        with (
            spending(self.budget) as ledger,
            progress_bar(self.progress, self.budget.calls) as show,
        ):
            search = _Search(self, given, runner, ledger, show)
            program, self.report = run_sync(
                search.run(student, parts, valset is None, testset is None)
            )
        attach(program, self.report)
        return program


class _Search:
    """The state of one `compile`."""

    def __init__(
        self,
        options: DemoSearch,
        given: dict[str, list[dspy.Example]],
        runner: Runner,
        ledger: Ledger,
        show: Callable[[str, int], None],
    ) -> None:
        self._options = options
        self._given = given
        self._runner = runner
        self._ledger = ledger
        self._doing = "Starting"
        self._notes: list[str] = []
        self._outcomes: list[Outcome] = []
        self._candidates = 1
        runner.on_outcome = lambda: show(self._doing, ledger.usage.calls)

    async def run(
        self, student: dspy.Module, parts: Split, own_selection: bool, own_test: bool
    ) -> tuple[dspy.Module, SearchReport]:
        start = Candidate(student, "the program as given")
        start.outcomes = await self._measure(student, parts.selection[:2], "Starting")
        runs = self._runs_afforded(start)
        selection = parts.selection[: max(round(runs * _SELECTION_SHARE), 2)]
        test = parts.test[: round(runs * _TEST_SHARE)]
        spare = (
            parts.selection[len(selection) :] * own_selection + parts.test[len(test) :] * own_test
        )
        parts = Split(parts.pool + spare, selection, test)

        before = await self._measure(student, test, "Testing the program as given")
        start.outcomes += await self._runner.run(student, selection[len(start.outcomes) :])
        logger.info("The program as given scores %.0f%% in selection.", 100 * start.mean)
        race = Race(self._runner, self._ledger, selection, start, kept_back=len(test))
        if not _is_perfect(start):
            await self._race(race, await self._pools(student, parts, race, runs))

        self._explain_the_end(race, start)
        winner, after = race.leader, before
        if winner is not start:
            after = await self._measure(winner.program, test, "Testing the winner")
        return winner.program, self._report(winner, parts, before, after)

    def _runs_afforded(self, start: Candidate) -> int:
        """How often the budget pays for running the program, to judge by its first runs."""
        runs, step = 0, 1 << 20
        while step:
            usage, seconds = start.forecast(runs + step, self._runner.concurrency)
            cost = (usage.cost or 0) * _GROWTH
            usage = replace(usage, prompt_tokens=usage.tokens * _GROWTH, cost=cost)
            runs += step * self._ledger.affords(usage, seconds)
            step //= 2
        if runs < _FEWEST_RUNS:
            raise BudgetExceededError(
                f"The budget pays for about {runs} more runs of the program, and a search needs "
                f"at least {_FEWEST_RUNS}. Raise it; a few hundred runs work well."
            )
        return runs

    async def _pools(
        self, student: dspy.Module, parts: Split, race: Race, runs: int
    ) -> list[DemoPool]:
        self._doing = "Collecting demos"
        last = self._runner.finished + runs * _BOOTSTRAP_SHARE
        pools, without = await gather_pools(
            student,
            parts.pool,
            self._given,
            runner=self._runner,
            most=self._options.max_demos,
            may_run=lambda: self._runner.finished < last and race.has_room(),
        )
        if without:
            self._notes.append(
                f"No run that passed the metric gave a demo for {', '.join(without)}. Check the "
                "metric, label all of the role's fields, or give a tool pattern "
                "worked examples."
            )
        return pools

    async def _race(self, race: Race, pools: list[DemoPool]) -> None:
        student, tried = race.leader.program, dict[object, float]()
        with demo_study(pools, self._options.seed) as study:
            for _ in range(1, _MOST_CANDIDATES if pools else 0):
                if _is_perfect(race.leader) or not race.has_room():
                    break
                trial = study.ask()
                sets = {p.role: p.propose(trial) for p in pools}
                identity = tuple(demos.identity for demos in sets.values())
                if identity not in tried:
                    challenger = _candidate(student, sets)
                    self._candidates += 1
                    self._doing = f"Candidate {self._candidates}, best {race.leader.mean:.0%}"
                    tried[identity] = await race.challenge(challenger)
                    self._outcomes += challenger.outcomes
                    logger.info(
                        "Candidate %d, %s, scores %.0f%% on %d: %s.",
                        *(self._candidates, challenger.summary),
                        *(100 * challenger.mean, len(challenger.outcomes)),
                        "the best so far" if race.leader is challenger else "dropped",
                    )
                study.tell(trial, tried[identity])

    def _explain_the_end(self, race: Race, start: Candidate) -> None:
        if _is_perfect(start):
            self._notes.append(
                f"The program as given got all {len(race.examples)} selection examples right, so "
                "no demos could do better there. Add more or harder examples."
            )
        elif race.leader is start and (
            race.too_dear or not (self._candidates > 1 or race.has_room())
        ):
            self._notes.append(
                "The budget ran out before a set of demos was seen through. Raise it."
            )

    async def _measure(
        self, program: dspy.Module, examples: Sequence[dspy.Example], doing: str
    ) -> list[Outcome]:
        self._doing = doing
        outcomes = await self._runner.run(program, examples)
        self._outcomes += outcomes
        if all(outcome.score is None for outcome in outcomes):
            raise next(outcome.error for outcome in outcomes if outcome.error)
        return outcomes

    def _report(
        self, winner: Candidate, parts: Split, before: list[Outcome], after: list[Outcome]
    ) -> SearchReport:
        old, new = zip(
            *[
                (first.score, second.score)
                for first, second in zip(before, after, strict=True)
                if first.score is not None and second.score is not None
            ],
            strict=True,
        )
        models = models_of(winner.program)
        return SearchReport(
            metric=metric_name(self._options.metric),
            models=sorted({lm.model for lm in models}),
            embedded=all(getattr(lm, "embedded", False) for lm in models),
            seed=self._options.seed,
            before=summarize(old),
            after=summarize(new),
            gain=compare(old, new),
            chosen=winner.summary,
            candidates=self._candidates,
            examples={
                "demos": len(parts.pool),
                "selection": len(parts.selection),
                "test": len(old),
            },
            tokens_per_input=(_tokens_each(before), _tokens_each(after)),
            usage=self._ledger.usage,
            notes=self._notes + caveats(self._outcomes),
        )


def _candidate(student: dspy.Module, sets: dict[str, DemoSet]) -> Candidate:
    program = student.deepcopy()
    roles = dict(program.named_predictors())
    for name, demos in sets.items():
        demos.give_to(roles[name])
    words = [
        f"{demos} for {name}" if len(roles) > 1 else str(demos) for name, demos in sets.items()
    ]
    return Candidate(program, " and ".join(words))


def _is_perfect(candidate: Candidate) -> bool:
    return all(outcome.score == 1 for outcome in candidate.outcomes)


def _tokens_each(outcomes: list[Outcome]) -> float:
    measured = [outcome.uncached.tokens for outcome in outcomes if outcome.score is not None]
    return round(sum(measured) / len(measured), 1)
