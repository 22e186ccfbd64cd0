"""What a search is likely to spend, worked out from its prompts without sending any."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import dspy

from stratagem.data.splitting import Labelling, Split
from stratagem.runtime.core.media import with_media_named
from stratagem.runtime.core.text import text_of
from stratagem.runtime.lm.adapter.prompt import system_message
from stratagem.runtime.lm.usage import guess_tokens

_SAMPLE = 50
_AROUND_A_MESSAGE = 5  # The tokens of a chat template.
_OWN_FIELD = 50  # The tokens of a field that no example shows, such as reasoning.
_MOST_CANDIDATES = 60
_WITHOUT_DEMOS = 1 / 3  # The share of the runs that measure the program as given.
_USUAL_DEMOS, _DEMOS_A_LABEL = 6, 3
_NEAREST = 4
_CLASSIFIERS_SHARE = 0.6  # Of its rows, those that a classifier's model is asked about.
_TEACHERS_SHARE = 0.04  # Of the calls in a search for instructions.
_CASES_READ, _REWRITE = 4, 150


@dataclass(frozen=True)
class Estimate:
    """Of a whole search. The metric's own calls are taken to be like the program's."""

    calls: int
    prompt_tokens: int
    completion_tokens: int

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def dollars(self, prices: tuple[float, ...]) -> float:
        return (self.prompt_tokens * prices[0] + self.completion_tokens * prices[1]) / 1e6


def estimate(
    program: dspy.Module, parts: Split, *, calls: int, max_demos: int, rewrites: bool = False
) -> Estimate:
    """A search goes on while it has calls, unless it runs out of examples or of mistakes.

    Args:
        parts: For a classifier, whose rows are not split, all stand in `pool`.
        rewrites: Whether instructions are searched.
    """
    roles, rows = program.predictors(), parts.pool[:_SAMPLE]
    system = fmean(guess_tokens([system_message(role.signature)]) for role in roles)
    question = fmean(_tokens(role.signature.input_fields, rows) for role in roles)
    reply = fmean(_tokens(role.signature.output_fields, rows, as_json=True) for role in roles)
    exchange = question + reply + 2 * _AROUND_A_MESSAGE
    if parts.selection:
        runs = 2 * len(parts.test) + _MOST_CANDIDATES * len(parts.selection)
        calls = min(calls, runs * len(roles))
        demos = (1 - _WITHOUT_DEMOS) * min(_demos_in_a_prompt(parts, max_demos), len(parts.pool))
    else:
        calls = min(calls, round(_CLASSIFIERS_SHARE * len(parts.pool)) + len(parts.test))
        demos = min(_NEAREST, max_demos)
    prompt = system + question + 3 * _AROUND_A_MESSAGE + demos * exchange
    if rewrites:
        prompt += _TEACHERS_SHARE * (_CASES_READ * (exchange + reply) + _REWRITE) + _OWN_FIELD / 2
        reply += _TEACHERS_SHARE * _REWRITE
    return Estimate(calls, round(calls * prompt), round(calls * reply))


def _demos_in_a_prompt(parts: Split, most: int) -> float:
    """With labels, fixed sets and the nearest demos take turns."""
    labels = len(set(map(Labelling(parts.pool, parts.declared), parts.pool)))
    if 1 < labels <= most:
        return (min(_DEMOS_A_LABEL * labels, most) + _NEAREST) / 2
    return min(_USUAL_DEMOS, most)


def _tokens(names: Sequence[str], rows: list[dspy.Example], *, as_json: bool = False) -> float:
    known = [name for name in names if name in rows[0]]
    values = [{name: with_media_named(row.get(name), []) for name in known} for row in rows]
    texts = [text_of(each) if as_json else "".join(map(text_of, each.values())) for each in values]
    return guess_tokens(texts) / len(rows) + _OWN_FIELD * (len(names) - len(known))
