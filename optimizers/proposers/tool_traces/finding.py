"""The course of a search for chains: more of a question's phrases in each round."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.optimizers.proposers.tool_traces.exploring import explore, number_in
from stratagem.optimizers.proposers.tool_traces.matching import Matcher
from stratagem.optimizers.proposers.tool_traces.permutation_test import trusted_chains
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

_WIDTHS = (2, 4, 8, 16, 32, 64)  # How many of a question's phrases each round tries.
_CALLS_A_PHRASE = 25
_WIDTH_WORTH_TRYING = 8  # Beyond it, a round must have explained more for the next to be made.
_MAX_TRAINING_EXAMPLES, _MAX_VALIDATION_EXAMPLES = 40, 20
_MOST_NUMBERS = 4


@dataclass(frozen=True)
class Found:
    """The chains of the examples for demos, those of the commonest shape first.

    Attributes:
        operators: For each operator that a tool can work out, that tool.
        share: Of the examples that were looked at, those that a chain explains.
    """

    chains: list[tuple[dspy.Example, Chain]]
    operators: dict[str, Tool]
    share: float


def find_chains(
    study: Study, task: type[dspy.Signature], tools: Toolbox, cap: int, results: dict[str, Any]
) -> Found:
    """Search for chains. Validation examples help to test their shapes, but give no demos.

    Args:
        cap: The most tool calls.
        results: Those of earlier searches in the same compile, by call. It is added to.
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
            return await _chains(prober, task, examples, study.seed)

    chains = run_sync(search()) if train and cap else {}
    shapes = Counter(chain.shape for chain in chains.values())
    if prober.calls:
        study.note("tool_traces", _in_words(prober.calls, cap, shapes, len(examples)))
    own = [(train[at], chain) for at, chain in chains.items() if at < len(train)]
    own.sort(key=lambda pair: -shapes[pair[1].shape])
    return Found(own, prober.operators, len(chains) / max(len(examples), 1))


async def _chains(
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
            reached = await explore(prober, question, tried, most_calls=width * _CALLS_A_PHRASE)
            numbers = [p for p in marked_phrases(question) if number_in(p.value) is not None]
            matchers[at] = Matcher(question, reached, numbers[:_MOST_NUMBERS])
            for term in reached:
                phrases.note_result(text_of(term.value))
        before, chains = len(chains), trusted_chains(matchers, answers, seed)
        for term in (term for chain in chains.values() for term in chain.walk()):
            if isinstance(term, Phrase):
                phrases.note_argument(term)
        has_stalled = width >= _WIDTH_WORTH_TRYING and 0 < len(chains) <= before
        if len(chains) == len(examples) or has_stalled or prober.is_spent:
            break
    return chains


def _usable(examples: list[dspy.Example], task: type[dspy.Signature]) -> list[dspy.Example]:
    """A pattern inside a larger program may have a task of its own, which no example shows."""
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
    """An input may be an argument as it stands, as a question is for a search tool."""
    known = {phrase.value for phrase in tried}
    return [Phrase(text, 0, "", "") for text in _texts(task, example) if text not in known]


def _in_words(calls: int, cap: int, shapes: Counter[str], examples: int) -> str:
    spent = f"Looking for chains of tool calls took {calls:,} tool calls, of at most {cap:,}."
    advice = " Raise max_tool_calls to look further." if calls >= cap else ""
    if not shapes:
        return f"{spent} No chain explained more examples than luck would.{advice}"
    kinds = "one shape" if len(shapes) == 1 else f"{len(shapes)} shapes"
    return f"{spent} Chains of {kinds} explain {shapes.total()} of {examples} examples.{advice}"
