"""One search in progress: what an optimizer proposes its candidates to."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import dspy

from stratagem.data.splitting import Split
from stratagem.optimizers.racing import Candidate, Race, Rules
from stratagem.optimizers.report import ModuleEffect
from stratagem.optimizers.running import Metric, Outcome, concurrency_for
from stratagem.optimizers.search.account import Account
from stratagem.optimizers.search.bench import Bench
from stratagem.optimizers.search.fingerprints import program_mark
from stratagem.runtime.common.errors import BudgetExceededError
from stratagem.runtime.common.record import Usage

logger = logging.getLogger(__name__)

_FEWEST_RUNS = 20
_GROWTH = 5  # How many times the tokens a prompt is expected to take once it has demos.
_HEADROOM = 1.1  # For repairs, and for longer inputs than those seen.
_TEST_SHARE = 0.2  # Of the budget, for each of the two programs that are tested.
_SELECTION_SHARE = 0.13  # For one candidate that runs on all the selection examples.
_BEYOND_LUCK, _MOST_FOR_A_START = 16, 0.3  # In examples, and as a share of the budget.


class Session:
    """Runs and pays for the candidates, as the race's track.

    Attributes:
        parts: The examples, with selection and test cut to the budget once it has begun.
        progress: The calls used and the leader's mean, after each stretch of the race.
        before: The outcomes of the program as given on the test, as `after` has the winner's.
    """

    race: Race

    def __init__(
        self,
        metric: Metric,
        account: Account,
        parts: Split,
        *,
        concurrency: int | None,
        show: Callable[[str, int], None],
    ) -> None:
        self.account = account
        self.parts = self._all = parts
        self.bench = Bench(metric, account, concurrency, lambda: self._show(show))
        self.doing = "Starting"
        self.notes: list[str] = []
        self.modules: list[ModuleEffect] = []
        self.progress: list[tuple[int, float]] = []
        self.before: list[Outcome] = []
        self.after: list[Outcome] = []
        self._concurrency = concurrency
        self._entered: dict[str, Candidate] = {}

    async def begin(self, program: dspy.Module, rules: Rules) -> None:
        """Fit the sets to the budget, and measure the program as given on both."""
        start = self._entered[program_mark(program)] = Candidate(program, "the program as given")
        start.outcomes = _measured(await self.bench.run(program, self.parts.selection[:2]))
        if (runs := self._runs_afforded(start)) < _FEWEST_RUNS:
            raise BudgetExceededError(
                f"The budget pays for about {runs} more runs of the program, and a search needs "
                f"at least {_FEWEST_RUNS}. Raise it; a few hundred runs work well."
            )
        self.parts = Split(self.parts.pool, self.parts.selection[:2], [])
        await self._measure_start(start, runs)
        self.race = Race(self, self.parts.selection, start, rules)
        self.progress.append((self.account.used.calls, start.mean))
        self._keep_back(start)
        logger.info("The program as given scores %.0f%% in selection.", 100 * start.mean)

    async def go_on(self) -> None:
        """After the budget has been raised, grow the sets as far as what is left allows."""
        race, self.notes, self.modules, self.after = self.race, [], [], []
        start, winner, race.too_dear = race.candidates[0], race.winner, False
        runs = min(self._runs_afforded(start), self._runs_afforded(winner, growth=1))
        await self._measure_start(start, runs)
        winner.outcomes += await self.bench.run(
            winner.program, self.parts.selection[len(winner.outcomes) :]
        )
        race.examples = self.parts.selection
        self._keep_back(winner)

    async def _measure_start(self, start: Candidate, runs: int) -> None:
        """On as many examples as suit a budget of so many runs, and no fewer than before."""
        pool, selection, test = self._all.pool, self._all.selection, self._all.test
        selection = selection[: max(round(runs * _SELECTION_SHARE), len(self.parts.selection))]
        test = test[: max(round(runs * _TEST_SHARE), len(self.parts.test))]
        self.parts, self.doing = Split(pool, selection, test), "Measuring the program as given"
        self.before = _measured(await self.bench.run(start.program, test, purpose="test"))
        start.outcomes += await self.bench.run(start.program, selection[len(start.outcomes) :])
        # A perfect score ends the search, so it must not be the luck of a few examples.
        enough = min(_BEYOND_LUCK, round(runs * _MOST_FOR_A_START))
        for example in self._all.selection[len(selection) : enough]:
            if not start.is_perfect:
                break
            start.outcomes += await self.bench.run(start.program, [example])
            selection.append(example)

    def is_open(self, until: float) -> bool:
        """Whether a newcomer is welcome in a phase that ends at this share of the budget."""
        return self.account.share_used < until and self.race.has_room()

    async def enter(self, program: dspy.Module, summary: str, *, promote: bool = True) -> Candidate:
        """Race a program, unless it has entered before."""
        if (mark := program_mark(program)) in self._entered:
            return self._entered[mark]
        candidate = self._entered[mark] = Candidate(program, summary)
        await self.race.enter(candidate, promote=promote)
        logger.info(
            "Candidate %d, %s, scores %.0f%% on %d%s.",
            *(len(self.race.candidates), summary, 100 * candidate.mean, len(candidate.outcomes)),
            ": the best so far" * (candidate is self.race.leader),
        )
        return candidate

    async def advance(self, candidate: Candidate, examples: Sequence[dspy.Example]) -> None:
        self.doing = f"Candidate {self.race.candidates.index(candidate) + 1}"
        self._keep_back(candidate)
        candidate.outcomes += await self.bench.run(candidate.program, examples)
        self.progress.append((self.account.used.calls, self.race.leader.mean))
        self._keep_back(self.race.winner)

    def affords(self, candidate: Candidate, runs: int) -> bool:
        (usage, seconds), (test, more) = self.forecast(candidate, runs), self._test(candidate)
        return self.account.affords(usage + test, seconds + more)

    def forecast(self, candidate: Candidate, runs: int) -> tuple[Usage, float]:
        """The usage and the seconds that so many more runs will take."""
        seen = candidate.measured or self.race.candidates[0].measured
        spent, scale = sum((o.usage for o in seen), Usage()), runs / len(seen) * _HEADROOM
        usage = Usage(
            calls=math.ceil(spent.calls * scale),
            prompt_tokens=math.ceil(spent.tokens * scale),
            cost=(spent.cost or 0) * scale,
        )
        at_once = concurrency_for(candidate.program, self._concurrency)
        return usage, sum(outcome.seconds for outcome in seen) * scale / at_once

    async def end(self) -> None:
        """Measure the winner on the held-out examples."""
        self.doing, self.account.kept_back = "Measuring the winner", (Usage(), 0.0)
        self.after = await self.bench.run(self.race.winner.program, self.parts.test, purpose="test")

    def _test(self, candidate: Candidate) -> tuple[Usage, float]:
        """What the test will take, if this candidate or the present winner comes first."""
        usages, seconds = zip(
            *(self.forecast(each, len(self.parts.test)) for each in (candidate, self.race.winner)),
            strict=True,
        )
        return Usage(
            calls=max(usage.calls for usage in usages),
            prompt_tokens=max(usage.tokens for usage in usages),
            cost=max(usage.cost for usage in usages),
        ), max(seconds)

    def _keep_back(self, candidate: Candidate) -> None:
        """Without the headroom, so that work which was found affordable isn't refused."""
        usage, seconds = self._test(candidate)
        bare = Usage(
            calls=int(usage.calls / _HEADROOM),
            prompt_tokens=int(usage.tokens / _HEADROOM),
            cost=(usage.cost or 0) / _HEADROOM,
        )
        self.account.kept_back = bare, seconds

    def _runs_afforded(self, candidate: Candidate, growth: int = _GROWTH) -> int:
        """How often the budget pays for running the program, to judge by its first runs."""
        runs, step = 0, 1 << 20
        while step:
            usage, seconds = self.forecast(candidate, runs + step)
            cost = (usage.cost or 0) * growth
            usage = replace(usage, prompt_tokens=usage.tokens * growth, cost=cost)
            runs += step * self.account.affords(usage, seconds)
            step //= 2
        return runs

    def _show(self, show: Callable[[str, int], None]) -> None:
        best = f", best {self.progress[-1][1]:.0%}" if self.progress else ""
        used = self.account.used
        show(f"{self.doing}{best}, {used.tokens:,} tokens", used.calls)


def _measured(outcomes: list[Outcome]) -> list[Outcome]:
    if all(outcome.score is None for outcome in outcomes):
        raise next(outcome.error for outcome in outcomes if outcome.error)
    return outcomes
