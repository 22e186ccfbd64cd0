"""Finding the terms that give an example's answer."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from stratagem.optimizers.proposers.tool_traces.exploring import number_in
from stratagem.optimizers.proposers.tool_traces.phrases import MINUS
from stratagem.optimizers.proposers.tool_traces.probing import OPERATORS
from stratagem.optimizers.proposers.tool_traces.terms import (
    Arithmetic,
    Call,
    Chain,
    Part,
    Phrase,
    Term,
)
from stratagem.runtime.core.text import answer_key, text_of, words

MAX_OPERANDS = 80
MAX_TERMS_PER_OUTPUT = 6
_DECIMALS = 2  # Monetary answers are rounded.
_SMALL = 0.1  # Below it, two significant digits are kept.
_YES_OR_NO = {
    answer_key(word): answer_key(truth)
    for truth, said in {True: ("yes", "true", "是"), False: ("no", "false", "否", "不是")}.items()
    for word in said
}


class Matcher:
    """Finds the chains that lead to an answer, among the terms reached for one question.

    Args:
        numbers: The numbers in the question, which arithmetic may use.
    """

    def __init__(self, question: str, reached: Sequence[Term], numbers: Sequence[Phrase]) -> None:
        self._question = _spaced(question)
        reached = [term for term in reached if not _repeats_the_question(term)]
        self._by_key = defaultdict[Any, list[Term]](list)
        for term in reached:
            self._by_key[_key(term.value)].append(term)
        self._texts = [(t, _spaced(t.value)) for t in reached if isinstance(t.value, str)]
        results = [term for term in reached if number_in(term.value)][:MAX_OPERANDS]
        given = [phrase for phrase in numbers if number_in(phrase.value)]
        # As in "3 kettles and 2 toasters", where each price is first multiplied by its count.
        products = [_combined("*", count, result) for count in given for result in results]
        self._operands = [*results, *given, *products[:MAX_OPERANDS]]
        self._arithmetic = defaultdict[Any, list[tuple[str, Term, Term]]](list)
        values = [number_in(term.value) for term in self._operands]
        for (i, left), (j, right) in itertools.permutations(enumerate(self._operands), 2):
            if not (isinstance(left, Phrase) and isinstance(right, Phrase)):
                for sign, function in OPERATORS.items():
                    if i < j or sign in "-/":
                        self._arithmetic[_key(function(values[i], values[j]))].append(
                            (sign, left, right)
                        )

    def chains_to(self, outputs: Sequence[Any]) -> dict[str, Chain]:
        """Return the first chain of each shape that gives these outputs."""
        candidates = [
            sorted(self._terms_for(output), key=lambda term: term.size) for output in outputs
        ]
        if len(candidates) > 1:
            candidates = [own[:MAX_TERMS_PER_OUTPUT] for own in candidates]
        chains: dict[str, Chain] = {}
        for ends in itertools.product(*candidates):
            chain = Chain(None, ends)
            chains.setdefault(chain.shape, chain)
        return chains

    def _terms_for(self, output: Any) -> Iterator[Term]:
        key, answer = _key(output), _spaced(text_of(output))
        yield from self._by_key.get(key, ())
        yield from (_combined(*each) for each in self._arithmetic.get(key, ()))
        if not answer.strip():
            return
        for term, text in self._texts:
            if text != answer and answer in text and answer not in self._question:
                call, path = (term.call, term.path) if isinstance(term, Part) else (term, ())
                if isinstance(call, Call) and Part.IN_TEXT not in path:
                    yield Part(output, call, (*path, Part.IN_TEXT))
        if isinstance(output, str):  # A full-sentence answer contains the value.
            for terms in self._by_key.values():
                text = _spaced(text_of(terms[0].value))
                if (
                    text.strip()
                    and text != answer
                    and text in answer
                    and text not in self._question
                ):
                    yield from terms


def _combined(sign: str, left: Term, right: Term) -> Arithmetic:
    if sign in "+*" and right.position < left.position:
        left, right = right, left
    value = float(f"{OPERATORS[sign](number_in(left.value), number_in(right.value)):.15g}")
    return Arithmetic(int(value) if value.is_integer() else value, sign, left, right)


def _repeats_the_question(term: Term) -> bool:
    """True if the value is its own input, as a record's name is in "Is Ann or Bob older?"."""
    return any(isinstance(p, Phrase) and _key(p.value) == _key(term.value) for p in term.walk())


def _key(value: Any) -> Any:
    if (number := number_in(value)) is None:
        key = answer_key(value)
        return _YES_OR_NO.get(key, key)
    return round(number, _DECIMALS) if abs(number) >= _SMALL else float(f"{number:.2g}")


def _spaced(text: str) -> str:
    """Normalize a text so that substring tests match only whole words and equal signs."""
    return f" {' '.join(words(re.sub(MINUS, ' minus', text)))} "
