"""One search in progress: what an optimizer proposes its candidates to."""

import logging
from dataclasses import replace
from typing import Any

import dspy

from stratagem.data.splitting import Split
from stratagem.optimizers.racing.candidate import Candidate
from stratagem.optimizers.racing.execution import Purpose
from stratagem.optimizers.racing.planner import Planner
from stratagem.optimizers.racing.race import Race, Rules
from stratagem.optimizers.racing.runs import Runs
from stratagem.optimizers.scoring.certifying import Promise
from stratagem.optimizers.scoring.report import ModuleEffect
from stratagem.optimizers.scoring.running import Outcome
from stratagem.optimizers.storage.fingerprints import program_fingerprint
from stratagem.optimizers.storage.spending import Forecast, Spending
from stratagem.runtime.core.errors import BudgetExceededError

logger = logging.getLogger(__name__)

_FEWEST_RUNS = 20
_GROWTH = 5  # How many times the tokens a prompt is expected to take once it has demos.
_TEST_SHARE = 0.2  # Of the budget, for each of the two programs that are tested.
_SELECTION_SHARE = 0.13  # For one candidate that runs on all the selection examples.
_BEYOND_LUCK = 16  # Examples that a perfect start must get right.
_MOST_FOR_A_START = 0.3  # Of the budget, for those.


class Session:
    """Fits the selection and the test to the budget, and holds the race that runs on them.

    A proposer needs only this: `enter` for its candidates, `is_open` and `share_used` to pace
    itself, `race` for the standing, and `runs` for any work of its own.

    Attributes:
        parts: The examples, with selection and test cut to the budget once it has begun.
        all_parts: The examples before that cut.
        before: The outcomes of the program as given on the test, as `after` has the winner's.
        notes: For the report, as are the `modules` and the `promise`.
        lasting_notes: Those that still hold when the search goes on with a raised budget.
        frozen: The paths of the parts that were tuned before the race, and stay as they are in it.
        may_find_chains: False for a search that began before chains of tool calls were looked for.
        may_widen: False for one that began before races were wide.
        tunes_instructions: Whether the report is to show them.
        tool_results: Of the calls that were made in looking for chains, so that each is made once.
    """

    race: Race
    planner: Planner

    def __init__(self, runs: Runs, spending: Spending, parts: Split) -> None:
        self.runs = runs
        self.spending = spending
        self.parts = self.all_parts = parts
        self.has_begun = False
        self.notes: list[str] = []
        self.lasting_notes: list[str] = []
        self.modules: list[ModuleEffect] = []
        self.promise: Promise | None = None
        self.frozen: list[str] = []
        self.may_find_chains = False
        self.may_widen = True
        self.tunes_instructions = False
        self.tool_results: dict[str, Any] = {}
        self.before: list[Outcome] = []
        self.after: list[Outcome] = []
        self._entered: dict[str, Candidate] = {}

    @property
    def share_used(self) -> float:
        return self.spending.share_used

    async def begin(self, program: dspy.Module, rules: Rules) -> None:
        """Fit the sets to the budget, and measure the program as given on both."""
        start = self._entered[program_fingerprint(program)] = Candidate(
            program, "the program as given"
        )
        self.planner = Planner(self.runs, self.spending, start)
        start.outcomes = _measured(await self.runs.run(program, self.parts.selection[:2]))
        if (runs := self.planner.runs_afforded(start, growth=_GROWTH)) < _FEWEST_RUNS:
            raise BudgetExceededError(
                f"The budget pays for about {runs} more runs of the program, and a search needs "
                f"at least {_FEWEST_RUNS}. Raise it; a few hundred runs work well."
            )
        self.parts = replace(self.parts, selection=self.parts.selection[:2], test=[])
        await self._measure_start(start, runs)
        self.race = Race(self.planner, self.parts.selection, start, rules, may_widen=self.may_widen)
        self.planner.note_standing(leader=start, winner=start)
        self.has_begun = True
        logger.info("The program as given scores %.0f%% in selection.", 100 * start.mean)

    async def go_on(self) -> None:
        """After the budget has been raised, grow the sets as far as what is left allows."""
        race, planner = self.race, self.planner
        self.notes, self.modules, self.after = [], [], []
        race.ran_out_of_budget = False
        start, winner = race.candidates[0], race.winner
        runs = min(
            planner.runs_afforded(start, growth=_GROWTH), planner.runs_afforded(winner, growth=1)
        )
        await self._measure_start(start, runs)
        winner.outcomes += await self.runs.run(
            winner.program, self.parts.selection[len(winner.outcomes) :]
        )
        race.examples = self.parts.selection
        planner.winner = race.winner
        planner.keep_back_test_of(winner)

    async def _measure_start(self, start: Candidate, runs: int) -> None:
        """On as many examples as suit a budget of so many runs, and no fewer than before."""
        selection, test = self.all_parts.selection, self.all_parts.test
        selection = selection[: max(round(runs * _SELECTION_SHARE), len(self.parts.selection))]
        test = test[: max(round(runs * _TEST_SHARE), len(self.parts.test))]
        self.parts = replace(self.all_parts, selection=selection, test=test)
        self.planner.test_size = len(test)
        self.runs.doing = "Measuring the program as given"
        self.before = _measured(await self.runs.run(start.program, test, purpose=Purpose.TEST))
        start.outcomes += await self.runs.run(start.program, selection[len(start.outcomes) :])
        # A perfect score ends the search, so it must not be the luck of a few examples.
        enough = min(_BEYOND_LUCK, round(runs * _MOST_FOR_A_START))
        for example in self.all_parts.selection[len(selection) : enough]:
            if not start.is_perfect:
                break
            start.outcomes += await self.runs.run(start.program, [example])
            selection.append(example)

    def is_open(self, until: float) -> bool:
        """Whether a newcomer is welcome in a phase that ends at this share of the budget."""
        return self.share_used < until and self.race.has_room()

    async def enter(self, program: dspy.Module, summary: str, *, promote: bool = True) -> Candidate:
        """Race a program, unless it has entered before."""
        (candidate,) = await self.enter_all([(program, summary)], promote=promote)
        return candidate

    async def enter_all(
        self, programs: list[tuple[dspy.Module, str]], *, promote: bool = True
    ) -> list[Candidate]:
        """The same for several at once, each with its summary. They are `race.width` at most."""
        candidates, newcomers = [], list[Candidate]()
        for program, summary in programs:
            if (fingerprint := program_fingerprint(program)) not in self._entered:
                number = len(self.race.candidates) + len(newcomers) + 1
                newcomers.append(Candidate(program, summary, number=number))
                self._entered[fingerprint] = newcomers[-1]
            candidates.append(self._entered[fingerprint])
        # Several at once are sets of demos, which differ in tokens but hardly in calls.
        probe = len(newcomers) == 1 or not self.spending.counts_only_calls
        await self.race.enter(*newcomers, promote=promote, probe=probe)
        for each in newcomers:
            logger.info(
                "Candidate %d, %s, scores %.0f%% on %d%s.",
                *(each.number, each.summary, 100 * each.mean, len(each.outcomes)),
                ": the best so far" if each is self.race.leader else "",
            )
        return candidates

    def add_measured(self, program: dspy.Module, summary: str, outcomes: list[Outcome]) -> None:
        """Add a candidate whose outcomes on all the examples are known without running it."""
        race = self.race
        race.candidates.append(Candidate(program, summary, outcomes, len(race.candidates) + 1))
        self.planner.note_standing(leader=race.leader, winner=race.winner)

    def freeze(self, path: str, part: dspy.Module) -> None:
        part._compiled = True  # DSPy's mark for a module that optimizers pass over.
        self.frozen.append(path)

    def affords(self, candidate: Candidate, runs: int) -> bool:
        return self.planner.affords(candidate, runs)

    async def end(self) -> None:
        """Measure the winner on the held-out examples."""
        self.runs.doing, self.spending.kept_back = "Measuring the winner", Forecast()
        winner = self.race.winner.program
        self.after = await self.runs.run(winner, self.parts.test, purpose=Purpose.TEST)


def _measured(outcomes: list[Outcome]) -> list[Outcome]:
    if all(outcome.score is None for outcome in outcomes):
        raise next(outcome.error for outcome in outcomes if outcome.error)
    return outcomes
