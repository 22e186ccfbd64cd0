"""The search for chains of tool calls, and the demos that it gives a tool pattern."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.optimizers.proposers.demo_sets import Demo, DemoSet, occurrence_numbers
from stratagem.optimizers.proposers.demo_sources import demos_from_worked, find_tool_pattern
from stratagem.optimizers.proposers.tool_traces.finding import FoundChains, find_chains
from stratagem.optimizers.proposers.tool_traces.wording import PartNeededError, Wording, Writer
from stratagem.optimizers.study import Study
from stratagem.runtime.authoring.interpreter import Interpreter
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.planning import MODEL_TOOL, PlanningPattern
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.tools.toolbox import Toolbox

MIN_DEMOS, MAX_DEMOS = 4, 8
SUFFICIENT_COVERAGE = 0.5  # If chains explain this fraction of the examples, none is bootstrapped.


@dataclass(frozen=True)
class ChainDemos:
    """The found chains in one wording.

    Attributes:
        worked: The examples, round-robin by shape, so that any prefix covers the most shapes.
        by_shape: The same examples, the longest shape first.
    """

    wording: Wording
    worked: list[Worked]
    by_shape: list[list[Worked]]
    are_enough: bool

    def one_of_each(self, max_demos: int) -> list[Worked]:
        """Return an example of each shape, the longest first, as small models imitate the last."""
        count = min(max(len(self.by_shape), MIN_DEMOS), MAX_DEMOS, max_demos)
        return sorted(self.worked[:count], key=lambda each: -len(each.steps))

    def sets_for(self, program: dspy.Module, max_demos: int) -> dict[str, DemoSet]:
        """Return a demo set for each role, all from the same examples."""
        demos = demos_from_worked(program, self.one_of_each(max_demos))
        free = dict(program.named_predictors())
        return {
            role: DemoSet([Demo("", demo) for demo in own[:max_demos]])
            for role, own in demos.items()
            if role in free
        }


def chain_demos(
    study: Study, program: dspy.Module, cap: int, results: dict[str, Any]
) -> list[ChainDemos]:
    """Return the found chains in each wording that differs. The arguments are `find_chains`'s."""
    pattern = find_tool_pattern(program)
    tools = getattr(pattern, "tools", None)
    if pattern is None or not isinstance(tools, Toolbox):
        return []
    found = find_chains(study, pattern.signature, tools, cap, results)
    worded = _demos_by_wording(pattern, tools, found)
    kept = len(worded[0].worked) if worded else 0
    if kept < len(found.chains):
        advice = ""
        if isinstance(pattern, PlanningPattern) and not pattern.llm:
            advice = " Set model_tool=True, so that a plan can pass on a part of a result."
        study.note(
            "unusable_traces",
            f"{type(pattern).__name__} can use only {kept} of the {len(found.chains)} chains for "
            f"demos.{advice}",
        )
    return worded


def _demos_by_wording(pattern: Pattern, tools: Toolbox, found: FoundChains) -> list[ChainDemos]:
    plans_ahead = isinstance(pattern, PlanningPattern)
    model_tool = MODEL_TOOL if plans_ahead and pattern.llm else None
    writes_code = any(isinstance(each, Interpreter) for each in vars(pattern).values())
    operators = {} if writes_code else found.operators
    writer = Writer(pattern.signature, tools, operators, plans_ahead, model_tool, writes_code)
    worded: list[ChainDemos] = []
    for wording in Wording:
        by_shape = defaultdict[str, list[Worked]](list)
        for example, chain in found.chains:
            with suppress(PartNeededError, InputError):
                worked = writer.worked(example, chain, wording)
                list(pattern.demos_from(worked))  # Raises InputError if the example doesn't fit.
                by_shape[chain.shape].append(worked)
        listed = [worked for own in by_shape.values() for worked in own]
        turns = occurrence_numbers(shape for shape, own in by_shape.items() for _ in own)
        interleaved = [listed[at] for at in sorted(range(len(listed)), key=turns.__getitem__)]
        share = found.share * len(listed) / max(len(found.chains), 1)
        if interleaved and all(interleaved != other.worked for other in worded):
            groups = sorted(by_shape.values(), key=lambda own: -len(own[0].steps))
            worded.append(ChainDemos(wording, interleaved, groups, share >= SUFFICIENT_COVERAGE))
    return worded
