"""The course of a search for chains: more of a question's phrases in each round."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.optimizers.proposers.tool_traces.exploring import explore, number_in
from stratagem.optimizers.proposers.tool_traces.matching import Matcher
from stratagem.optimizers.proposers.tool_traces.permutation_test import significant_chains
from stratagem.optimizers.proposers.tool_traces.phrases import Phrases, marked_phrases
from stratagem.optimizers.proposers.tool_traces.probing import Prober
from stratagem.optimizers.proposers.tool_traces.terms import Chain, Phrase
from stratagem.optimizers.study import Study
from stratagem.runtime.core.loops import run_sync
from stratagem.runtime.core.media import holds_media
from stratagem.runtime.core.text import text_of
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox

logger = logging.getLogger(__name__)

_WIDTHS = (2, 4, 8, 16, 32, 64)  # The number of phrases per question in each round.
CALLS_PER_PHRASE = 25
EARLY_STOPPING_WIDTH = 8  # From this width on, a round without progress ends the search.
_MAX_TRAINING_EXAMPLES, _MAX_VALIDATION_EXAMPLES = 40, 20
MAX_QUESTION_NUMBERS = 4


@dataclass(frozen=True)
class FoundChains:
    """The chains found for the training examples, those of the most common shape first.

    Attributes:
        operators: The tool that computes each arithmetic operator.
        share: The fraction of the searched examples that a chain explains.
    """

    chains: list[tuple[dspy.Example, Chain]]
    operators: dict[str, Tool]
    share: float


def find_chains(
    study: Study, task: type[dspy.Signature], tools: Toolbox, cap: int, results: dict[str, Any]
) -> FoundChains:
    """Search for chains. Validation examples help to test their shapes, but give no demos.

    Args:
        cap: The maximum number of tool calls.
        results: The compile's cache of tool results, which is updated in place.
    """
    train = _usable(study.trainset, task)[:_MAX_TRAINING_EXAMPLES]
    examples = train + _usable(study.split.validation, task)[:_MAX_VALIDATION_EXAMPLES]
    usable = [tool for tool in tools if not (study.is_private and tool._parameters.provided)]
    prober = Prober(Toolbox(usable), cap, results)

    async def search() -> dict[int, Chain]:
        async with study.deadline():
            await prober.find_operators()
            if not prober.tools:
                return {}
            logger.info("Trying at most %d calls of the read-only tools.", cap)
            return await _search_rounds(prober, task, examples, study.seed)

    chains = run_sync(search()) if train and cap else {}
    shapes = Counter(chain.shape for chain in chains.values())
    if prober.calls:
        study.note("tool_traces", _summary(prober.calls, cap, shapes, len(examples)))
    own = [(train[at], chain) for at, chain in chains.items() if at < len(train)]
    own.sort(key=lambda pair: -shapes[pair[1].shape])
    return FoundChains(own, prober.operators, len(chains) / max(len(examples), 1))


async def _search_rounds(
    prober: Prober, task: type[dspy.Signature], examples: list[dspy.Example], seed: int
) -> dict[int, Chain]:
    questions = [_question(task, example) for example in examples]
    answers = [[example[name] for name in task.output_fields] for example in examples]
    phrases, matchers, chains = Phrases(questions), dict[int, Matcher](), dict[int, Chain]()
    for width in _WIDTHS:
        for at, question in enumerate(questions):
            if at in chains:
                continue
            tried = phrases.ranked(question)[:width]
            tried += _whole_inputs(task, examples[at], tried) if width > _WIDTHS[0] else []
            reached = await explore(prober, question, tried, max_calls=width * CALLS_PER_PHRASE)
            numbers = [p for p in marked_phrases(question) if number_in(p.value) is not None]
            matchers[at] = Matcher(question, reached, numbers[:MAX_QUESTION_NUMBERS])
            for term in reached:
                phrases.observe_result(text_of(term.value))
        before, chains = len(chains), significant_chains(matchers, answers, seed)
        for term in (term for chain in chains.values() for term in chain.walk()):
            if isinstance(term, Phrase):
                phrases.observe_argument(term)
        has_stalled = width >= EARLY_STOPPING_WIDTH and 0 < len(chains) <= before
        if len(chains) == len(examples) or has_stalled or prober.is_exhausted:
            break
    return chains


def _usable(examples: list[dspy.Example], task: type[dspy.Signature]) -> list[dspy.Example]:
    """Return the examples that have the task's fields. A nested pattern's task may have none."""
    required = [name for name, field in task.fields.items() if field.is_required()]
    return [each for each in examples if all(n in each for n in [*required, *task.output_fields])]


def _texts(task: type[dspy.Signature], example: dspy.Example) -> list[str]:
    values = (example.get(name) for name in task.input_fields)
    return [text_of(value) for value in values if value is not None and not holds_media(value)]


def _question(task: type[dspy.Signature], example: dspy.Example) -> str:
    return "\n".join(_texts(task, example))


def _whole_inputs(
    task: type[dspy.Signature], example: dspy.Example, tried: list[Phrase]
) -> list[Phrase]:
    """Return each whole input as a phrase, since a search tool takes the question verbatim."""
    known = {phrase.value for phrase in tried}
    return [Phrase(text, 0, "", "") for text in _texts(task, example) if text not in known]


def _summary(calls: int, cap: int, shapes: Counter[str], examples: int) -> str:
    spent = f"Looking for chains of tool calls took {calls:,} tool calls, of at most {cap:,}."
    advice = " Raise max_tool_calls to look further." if calls >= cap else ""
    if not shapes:
        return f"{spent} No chain explained more examples than chance.{advice}"
    kinds = "one shape" if len(shapes) == 1 else f"{len(shapes)} shapes"
    return f"{spent} Chains of {kinds} explain {shapes.total()} of {examples} examples.{advice}"
