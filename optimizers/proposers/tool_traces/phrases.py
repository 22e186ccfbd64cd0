"""Ranking the phrases of a question as candidate tool arguments, in any language."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import regex

from stratagem.optimizers.proposers.tool_traces.terms import Phrase
from stratagem.runtime.core.text import UNSPACED, fold

_LETTERS = rf"[^\W{UNSPACED}]+"
MINUS = r"(?<![A-Za-z0-9])-(?=\d)"
# An id, a date or an address is one token, and so is a number with separators.
_TOKEN = regex.compile(
    rf"[{UNSPACED}]|#|(?:{MINUS})?"
    rf"(?:\d{{1,3}}(?:,\d{{3}})+(?:\.\d+)?\b|{_LETTERS}(?:[-.@/:+]{_LETTERS})*)"
)
_IS_UNSPACED = regex.compile(rf"[{UNSPACED}]")
_QUOTED = regex.compile(
    r"""["“「『《]([^"”」』》\n]{1,80})["”」』》]|\B['‘]([^'’\n]{1,80})['’]\B"""
)
MAX_WORDS, MAX_CHARACTERS = 4, 8  # The second is for scripts without spaces.
MAX_TEXT_LENGTH = 1000
# Each feature's weight in a phrase's score. Rarity relative to its neighbours adds up to 1.
_MARKED, _SEEN_IN_A_RESULT, _FAMILIAR_NEIGHBOUR, _ALTERED = 2.0, 3.0, 0.75, -0.25
_IN_ANOTHER_CASE = -0.5
MAX_SENTENCE_LENGTH = 300


class Phrases:
    """Ranks the phrases of a question, using the results and chains found so far.

    Args:
        questions: All the questions. Frequent words are template, and rare ones are content.
    """

    def __init__(self, questions: Sequence[str]) -> None:
        tokens = (_TOKEN.findall(text[:MAX_TEXT_LENGTH]) for text in questions)
        self._counts = Counter(word for own in tokens for word in set(map(fold, own)))
        self._total = len(questions)
        self._known: set[str] = set()
        self._neighbours: set[tuple[str, str]] = set()

    def observe_result(self, text: str) -> None:
        self._known.add(fold(text))

    def observe_argument(self, phrase: Phrase) -> None:
        """Remember the context of a phrase that started a successful chain."""
        self._neighbours |= {("before", phrase.before), ("after", phrase.after)}

    def ranked(self, text: str) -> list[Phrase]:
        """Return the distinct phrases of a text, the likeliest argument first."""
        scored = sorted(self._scored(text[:MAX_TEXT_LENGTH]), key=lambda pair: -pair[0])
        first: dict[str, Phrase] = {}
        for _, phrase in scored:
            first.setdefault(phrase.value, phrase)
        return list(first.values())

    def _scored(self, text: str) -> Iterator[tuple[float, Phrase]]:
        marked = marked_phrases(text)
        yield from ((_MARKED, phrase) for phrase in marked)
        marked_texts = {phrase.value for phrase in marked}
        for phrase in _token_ngrams(text):
            inside = [self._rarity(fold(word)) for word in _TOKEN.findall(phrase.value)]
            outside = max(self._rarity(phrase.before), self._rarity(phrase.after))
            sides = {("before", phrase.before), ("after", phrase.after)} & self._neighbours
            score = min(inside) - outside + _FAMILIAR_NEIGHBOUR * len(sides)
            if (other := _other_case(phrase.value)) != phrase.value:
                yield score + _IN_ANOTHER_CASE, replace(phrase, value=other)
            score += _MARKED * (phrase.value in marked_texts)
            yield score + _SEEN_IN_A_RESULT * (fold(phrase.value) in self._known), phrase
            if regex.search(r"\p{Ll}{3}s$", phrase.value):  # A tool knows kettle, not kettles.
                singular = replace(phrase, value=phrase.value[:-1])
                known = _SEEN_IN_A_RESULT * (fold(singular.value) in self._known)
                yield score + _ALTERED + known, singular

    def _rarity(self, word: str) -> float:
        """Return the word's IDF, scaled from 0 to 1. An empty word has 0."""
        count = max(self._counts[word], 1)
        return math.log((self._total + 1) / count) / math.log(self._total + 1) if word else 0.0


class Sentences:
    """Separates the values in a tool's text results from the template that they share."""

    def __init__(self) -> None:
        self._seen = defaultdict[str, set[str]](set)
        self._counts = defaultdict[str, Counter[str]](Counter)

    def values_in(self, sentence: str, source: str, arguments: Sequence[str]) -> list[str]:
        """Return the words outside the template. A source's first sentence gives none."""
        if len(sentence) > MAX_SENTENCE_LENGTH:
            return []
        for argument in arguments:
            sentence = sentence.replace(argument, "\n")
        seen, counts = self._seen[source], self._counts[source]
        if sentence not in seen:
            seen.add(sentence)
            counts.update(set(_TOKEN.findall(sentence)))
        marked = _TOKEN.sub(lambda m: "\n" if 2 * counts[m[0]] > len(seen) else m[0], sentence)
        runs = (list(_TOKEN.finditer(piece)) for piece in regex.split(r"[\n,;，；、]", marked))
        return [run[0].string[run[0].start() : run[-1].end()] for run in runs if run]


def _other_case(text: str) -> str:
    if text != text.lower():
        return text.lower()
    return text.upper() if regex.search(r"\d", text) else text.title()


def marked_phrases(text: str) -> list[Phrase]:
    """Return the phrases that are quoted, capitalized or contain a digit."""
    text = text[:MAX_TEXT_LENGTH]
    spans = [match.span(match.lastindex) for match in _QUOTED.finditer(text)]
    spans += [m.span() for m in _TOKEN.finditer(text) if regex.search(r"[\d@_]", m[0])]
    name = rf"\p{{Lu}}{_LETTERS}"
    starts_sentence = r"(?<!^|[.?!]\s+|\n)"
    names = rf"{starts_sentence}(?<![^\W{UNSPACED}]|-){name}(?: {name})*+(?![-.@]?\d)"
    spans += [match.span() for match in regex.finditer(names, text)]
    return [Phrase(text[start:end], start, "", "") for start, end in spans]


def _token_ngrams(text: str) -> Iterator[Phrase]:
    """Yield the token n-grams that cross no punctuation."""
    tokens = list(_TOKEN.finditer(text))

    def neighbour(left: int, right: int, own: int) -> str:
        if left < 0 or right == len(tokens):
            return ""
        between = text[tokens[left].end() : tokens[right].start()]
        return "" if between.strip(" ") else fold(tokens[own][0])

    for first, token in enumerate(tokens):
        max_length = MAX_CHARACTERS if _IS_UNSPACED.match(token[0]) else MAX_WORDS
        before = neighbour(first - 1, first, first - 1)
        for last in range(first, min(first + max_length, len(tokens))):
            after = neighbour(last, last + 1, last + 1)
            yield Phrase(text[token.start() : tokens[last].end()], token.start(), before, after)
            if not after:
                break
