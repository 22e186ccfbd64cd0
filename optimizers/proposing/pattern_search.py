"""Searching for the pattern that suits a task best, after AutoPDL (Spiess et al., 2504.04365)."""

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import dspy

from stratagem.data.splitting import Split
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifier import Classifier
from stratagem.modules.code_act import CodeAct
from stratagem.modules.few_shot import FewShot
from stratagem.modules.react import ReAct
from stratagem.optimizers.classifying.closed_labels import closed_classifier
from stratagem.optimizers.classifying.reporting import in_words
from stratagem.optimizers.classifying.tuning import Options, Tuning
from stratagem.optimizers.proposing.demos.from_chains import DEFAULT_TOOL_CALLS, chain_demos
from stratagem.optimizers.proposing.demos.racing import search_demos
from stratagem.optimizers.proposing.structure_search import search_structures
from stratagem.optimizers.racing.candidate import Candidate
from stratagem.optimizers.racing.race import front
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.search.base import Search
from stratagem.optimizers.search.preparing import discoverers, prepare
from stratagem.runtime.authoring.judging import Evaluator
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.registry import pattern_named, pattern_names
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.errors import (
    BudgetExceededError,
    InputError,
    ModelError,
    StorageError,
)
from stratagem.runtime.core.task import signature_of
from stratagem.runtime.core.text import digest
from stratagem.runtime.retrieval.vectors import Embedder
from stratagem.runtime.tools.python import python
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox

logger = logging.getLogger(__name__)

_SURVIVORS = 2
# Where each phase ends, as a share of what is left when the search begins.
_CLASSIFIER, _OPENING, _SCREENING, _PROMOTING, _TUNING = 0.12, 0.25, 0.55, 0.6, 0.85


@dataclass(frozen=True)
class _Entrant:
    program: Pattern
    words: str
    sort_key: tuple[Any, ...]


@dataclass(eq=False, repr=False, kw_only=True)
class PatternSearch(Search):
    """Races the patterns that fit a task, and tunes those that survive.

    `compile` takes a signature, or a program to beat. Besides the options of every search, it
    takes these.

    Args:
        tools: For the patterns that take them, as is `evaluator`.
        patterns: Names or classes. By default every named pattern, your own included, but
            `CodeAct` only if `python` is among the tools.
        max_demos: The most that one prompt shows.
        max_tool_calls: As for `DemoSearch`. The chains that are found serve every tool pattern.
        embedder: For the `Classifier`, which is tried where the answers are labels.
    """

    default_calls: ClassVar[int] = 1000

    tools: Iterable[Any] = ()
    evaluator: Callable[..., Any] | None = None
    patterns: Sequence[str | type[Pattern]] | None = None
    max_demos: int = 24
    max_tool_calls: int = DEFAULT_TOOL_CALLS
    embedder: Embedder | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_demos", self.max_demos)
        check_count("max_tool_calls", self.max_tool_calls, least=0)
        self.tools = Toolbox(self.tools)
        if self.evaluator is not None:
            Evaluator(self.evaluator)
        if self.patterns is not None:
            self._classes()

    def _student(self, student: Any, worked: list[Worked]) -> dspy.Module:
        if not isinstance(student, dspy.Module):
            student = FewShot(student)
        if worked:
            ReAct(signature_of(student), tools=self.tools, demos=worked)
        return super()._student(student, [])

    def _tools(self, program: dspy.Module) -> list[Tool]:
        return [*super()._tools(program), *self.tools]

    def _fingerprint(self, program: dspy.Module, parts: Split, *rest: Any) -> str:
        """Of the patterns that the first release lacked, only one that is tried is counted."""
        tried = [kind for kind in self._classes() if kind not in (Cascade, Classifier)]
        tried += [Classifier] if self._classifier(program, parts) else []
        names = [kind.pattern_name or kind.__name__ for kind in tried]
        shared = super()._fingerprint(program, parts, *rest)
        return "-".join([shared, digest(names, [tool.name for tool in self.tools])[:8]])

    @property
    def _classifier_options(self) -> Options:
        return replace(super()._classifier_options, max_demos=self.max_demos)

    def _classifier(self, program: dspy.Module, parts: Split) -> Classifier | None:
        if Classifier not in self._classes() or isinstance(program, Classifier):
            return None
        return closed_classifier(program, parts, self.embedder)

    async def _try_classifier(self, session: Session, *, until: float) -> None:
        """It is tuned on the examples for demos, and then raced like any other."""
        start, pool = session.race.candidates[0].program, session.parts.pool
        if (classifier := self._classifier(start, session.all_parts)) is None:
            return
        try:
            tuning = Tuning(
                classifier, pool, [], session.runs, session.spending, self._classifier_options
            )
        except InputError as error:
            session.notes.append(f"classifier failed, and was left out: {error}")
            return
        await tuning.run(until)
        await session.race.complete(
            await session.enter(classifier, f"classifier, {in_words(tuning)}")
        )

    async def _explore(self, session: Session, worked: list[Worked]) -> None:
        race, used = session.race, session.share_used
        start = race.candidates[0]

        def phase(share: float) -> float:
            return used + (1 - used) * share

        def is_settled() -> bool:
            return race.is_unbeatable and race.leader.calls <= 1

        # These two go first: they gain the most for the fewest calls.
        await self._try_classifier(session, until=phase(_CLASSIFIER))
        await self._tune(session, start, worked, until=phase(_OPENING))
        entrants = self._entrants(signature_of(start.program), worked)
        kinds = {start: type(start.program)}
        while entrants and session.is_open(phase(_SCREENING)) and not is_settled():
            entrant = entrants.pop(0)
            if not worked:
                await self._give_chains(session, entrant.program)
            if candidate := await self._screen(session, entrant.program, entrant.words):
                kinds.setdefault(candidate, type(entrant.program))
        if entrants and not is_settled():
            left_out = ", ".join(entrant.words for entrant in entrants)
            session.notes.append(f"The budget left no room to try {left_out}.")
        while session.share_used < phase(_PROMOTING) and await race.promote():
            pass

        ranked = sorted(kinds, key=lambda each: (-round(race.estimate(each), 9), each.price))
        best_of_kind = {kinds[each]: each for each in reversed(ranked) if race.rules.allow(each)}
        others = [
            each
            for each in ranked
            if each in best_of_kind.values()
            and each is not start
            and session.affords(each, len(race.examples))
        ]
        survivors = [*others[:_SURVIVORS], start]
        for left, base in zip(range(len(survivors), 0, -1), survivors, strict=True):
            now = session.share_used
            await self._tune(session, base, worked, until=now + (phase(_TUNING) - now) / left)
        await race.finish()
        measured = [each for each in race.candidates if len(each.measured) > 1]
        for point in front(measured, {each: race.estimate(each) for each in measured}):
            await race.complete(point)

    async def _tune(
        self, session: Session, base: Candidate, worked: list[Worked], *, until: float
    ) -> None:
        for path in discoverers(base.program):
            halfway = (session.share_used + until) / 2
            base = await search_structures(self, session, base, path, until=halfway)
        if session.is_open(until) and not isinstance(base.program, Classifier):
            limits = {"most": self.max_demos, "tool_calls": self.max_tool_calls}
            await search_demos(self, session, base, worked, until=until, **limits)

    async def _give_chains(self, session: Session, program: Pattern) -> None:
        """Without demos, a small model gets nothing right with tools, and is dropped for that."""
        worded = await chain_demos(session, program, cap=self.max_tool_calls, seed=self.seed)
        roles = dict(program.named_predictors())
        for name, demos in (worded[0].sets_for(program, self.max_demos) if worded else {}).items():
            demos.give_to(roles[name])

    async def _screen(self, session: Session, program: Pattern, words: str) -> Candidate | None:
        """A pattern that crashes on this task is out, and takes no other with it."""
        try:
            await prepare(session, program, self.teacher)
            candidate = await session.enter(program, words, promote=False)
        except (BudgetExceededError, ModelError, StorageError):
            raise
        except Exception as error:
            session.notes.append(f"{words} failed, and was left out: {error}")
            return None
        if len(candidate.outcomes) == 1:
            session.notes.append(f"{words} takes more than the budget could see through.")
            return None
        return candidate

    def _entrants(self, task: Any, worked: list[Worked]) -> list[_Entrant]:
        """Each pattern's first setting before any second, the user's own and the small first."""
        supplies: dict[str, Any] = {
            "tools": list(self.tools),
            "evaluator": self.evaluator,
            "demos": worked,
        }
        found = []
        for kind in self._classes():
            name = kind.pattern_name or kind.__name__
            taken = inspect.signature(kind.__init__).parameters
            given = {k: v for k, v in supplies.items() if v and k in taken}
            if "tools" not in given:
                given.pop("demos", None)
            for turn, settings in enumerate(kind.search_settings):
                try:
                    program = kind(task, **settings, **given)
                except (InputError, TypeError) as error:
                    logger.debug("%s doesn't fit: %s", name, error)
                    continue
                words = ", ".join(f"{key}={value}" for key, value in settings.items())
                built_in = kind.__module__.startswith("stratagem.")
                without_tools = bool(self.tools) and "tools" not in given
                rank = turn, built_in, without_tools, len(program.predictors()), name
                found.append(_Entrant(program, f"{name} ({words})" if words else name, rank))
        return sorted(found, key=lambda entrant: entrant.sort_key)

    def _classes(self) -> list[type[Pattern]]:
        listed = self.patterns
        if listed is None:  # A model's code is run only where the user has asked for that.
            may_run_code = any(tool._function is python for tool in self.tools)
            listed = [n for n in pattern_names() if may_run_code or n != CodeAct.pattern_name]
        if not isinstance(listed, list | tuple) or not all(
            isinstance(each, str) or (isinstance(each, type) and issubclass(each, Pattern))
            for each in listed
        ):
            raise InputError(f"patterns must list names or Pattern classes, not {listed!r}.")
        return [pattern_named(each) if isinstance(each, str) else each for each in listed]
