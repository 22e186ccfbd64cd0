"""Demos for a tool pattern out of the chains of calls that were found for it."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.optimizers.proposers.demo_sets import Demo, DemoSet, occurrence_numbers
from stratagem.optimizers.proposers.demo_sources import demos_from_worked, find_tool_pattern
from stratagem.optimizers.proposers.tool_traces.finding import Found, find_chains
from stratagem.optimizers.proposers.tool_traces.wording import PartNeededError, Wording, Writer
from stratagem.optimizers.study import Study
from stratagem.runtime.authoring.interpreter import Interpreter
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.planning import MODEL_TOOL, PlanningPattern
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.tools.toolbox import Toolbox

_FEWEST_SHOWN, _MOST_SHOWN = 4, 8
_ENOUGH_EXPLAINED = 0.5  # Of the examples. With more, no model calls are spent on finding demos.


@dataclass(frozen=True)
class ChainDemos:
    """The found chains in one wording.

    Attributes:
        worked: The shapes take turns, so that any leading part shows as many of them as it can.
        by_shape: The same examples, the longest shape first.
    """

    wording: Wording
    worked: list[Worked]
    by_shape: list[list[Worked]]
    are_enough: bool

    def one_of_each(self, most: int) -> list[Worked]:
        """The longest first, since a small model imitates the last."""
        count = min(max(len(self.by_shape), _FEWEST_SHOWN), _MOST_SHOWN, most)
        return sorted(self.worked[:count], key=lambda each: -len(each.steps))

    def sets_for(self, program: dspy.Module, most: int) -> dict[str, DemoSet]:
        """Every role is shown the same examples."""
        demos = demos_from_worked(program, self.one_of_each(most))
        free = dict(program.named_predictors())
        return {
            role: DemoSet([Demo("", demo) for demo in own[:most]])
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
    worded = worded_for(pattern, tools, found)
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


def worded_for(pattern: Pattern, tools: Toolbox, found: Found) -> list[ChainDemos]:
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
                list(pattern.demos_from(worked))  # It refuses one that doesn't fit.
                by_shape[chain.shape].append(worked)
        listed = [worked for own in by_shape.values() for worked in own]
        turns = occurrence_numbers(shape for shape, own in by_shape.items() for _ in own)
        in_turns = [listed[at] for at in sorted(range(len(listed)), key=turns.__getitem__)]
        share = found.share * len(listed) / max(len(found.chains), 1)
        if in_turns and all(in_turns != other.worked for other in worded):
            groups = sorted(by_shape.values(), key=lambda own: -len(own[0].steps))
            worded.append(ChainDemos(wording, in_turns, groups, share >= _ENOUGH_EXPLAINED))
    return worded
