"""Metrics for short answers. Of several fields, all must match."""

import math
import re
import unicodedata
from collections import Counter
from decimal import Decimal
from typing import Any

import dspy

from stratagem.optimizers.scoring.grades import GOOD_ENOUGH
from stratagem.optimizers.scoring.metrics.comparing import pairs, same
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.text import as_text, fold, plain_answer, words

_ARTICLES = frozenset({"a", "an", "the"})
_NUMBER = re.compile(
    r"(?P<minus>(?<![0-9a-z)])-)?[$€£¥]?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>e[+-]?\d+)?(?:/(?P<divisor>\d+(?:\.\d+)?))?(?P<unit> ?[万亿])?"
)
# Not a part of a word, of a range or of a version, and without the leading zeros of an id.
_NUMBER_AMONG_WORDS = re.compile(
    r"((?:(?<![0-9a-z)])-)?(?<![0-9a-z.])(?!0[0-9])(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]{1,24})"
    r"(?:\.[0-9]+)?)(?![0-9a-z]|\.[0-9])"
)
_UNITS = {"": 1, "万": 1e4, "亿": 1e8}
_STATED_OPTION = re.compile(
    r"(?:(?i:answer)|答案|选)(?:\s|[:*]|(?i:is|option)|是|为|择|项)*"
    r"\(?(?![AI] [a-z])([A-Z])(?![A-Za-z])"
)
_BARE_OPTION = re.compile(r"\W*([A-Za-z])\W*$|([A-Z])[.):、]")
_LISTED_OPTION = re.compile(r"^\s*\(?([A-Z])[).、]\s*(.+)$", re.MULTILINE)


def exact_match(example: dspy.Example, prediction: dspy.Prediction, *_: Any, **__: Any) -> bool:
    """Whether the values are equal as their types compare.

    Text may differ in case, character width, spacing and a closing full stop. Numbers go by their
    value, times by the moment, and sets in any order. A label may be text where the answer is a
    number or a date.
    """
    return all(same(gold, given) for gold, given in pairs(example, prediction).values())


def token_f1(
    example: dspy.Example, prediction: dspy.Prediction, trace: Any = None, *extra: Any, **named: Any
) -> float:
    """F1 over words, without punctuation and English articles. A Chinese character is a word.

    A number is a word too, by its value and sign.
    With a trace alone, which is how DSPy asks whether a run may become a demo, F1 under 0.8 is 0.
    """
    values = pairs(example, prediction).values()
    score = sum(_f1(as_text(gold), as_text(given)) for gold, given in values) / len(values)
    return 0.0 if trace is not None and not (extra or named) and score < GOOD_ENOUGH else score


def numeric(
    example: dspy.Example,
    prediction: dspy.Prediction,
    *_: Any,
    rel_tol: float = 1e-14,
    abs_tol: float = 1e-6,
    **__: Any,
) -> bool:
    """Whether the numbers are the same within a tolerance. Of a text, the last number counts.

    It reads `$1,200.50`, `1/2`, `1e3` and `3.5万`, but not numbers in words or decimal commas. To
    change a tolerance, use `functools.partial(numeric, rel_tol=0.01)`.
    """
    for gold, given in pairs(example, prediction).values():
        if (expected := _number(gold)) is None:
            raise InputError(f"The label {gold!r} is not a number. Use another metric.")
        found = _number(given)
        if found is None or not math.isclose(expected, found, rel_tol=rel_tol, abs_tol=abs_tol):
            return False
    return True


def multiple_choice(example: dspy.Example, prediction: dspy.Prediction, *_: Any, **__: Any) -> bool:
    """The same option: `B`, `(B)`, `The answer is B`, `答案是B`, or its text in the question."""
    question = unicodedata.normalize("NFKC", "\n".join(map(as_text, example.inputs().values())))
    listed = {plain_answer(text): letter for letter, text in _LISTED_OPTION.findall(question)}
    return all(
        _option(gold, listed) == _option(given, listed)
        for gold, given in pairs(example, prediction).values()
    )


def _tokens(text: str) -> list[str]:
    """Its words, among which a number is one, by its value."""
    tokens = []
    for piece, part in enumerate(_NUMBER_AMONG_WORDS.split(fold(text).replace("−", "-"))):
        is_number = piece % 2
        tokens += [f"{Decimal(part.replace(',', '')).normalize():f}"] if is_number else words(part)
    return [token for token in tokens if token not in _ARTICLES] or tokens


def _f1(gold: str, given: str) -> float:
    expected, found = Counter(_tokens(gold)), Counter(_tokens(given))
    if not expected or not found:
        return float(plain_answer(gold) == plain_answer(given))
    return 2 * (expected & found).total() / (expected.total() + found.total())


def _number(value: Any) -> float | None:
    matches = list(_NUMBER.finditer(fold(as_text(value)).replace("−", "-").replace("⁄", "/")))
    if not matches:
        return None
    parts = matches[-1].groupdict("")
    number = float(parts["minus"] + parts["digits"].replace(",", "") + parts["exponent"])
    divisor = float(parts["divisor"] or 1)
    return number / divisor * _UNITS[parts["unit"].strip()] if divisor else None


def _option(value: Any, listed: dict[str, str]) -> str:
    """The option's letter, or the plain text if it names none or several."""
    text = unicodedata.normalize("NFKC", as_text(value)).strip()
    if stated := _STATED_OPTION.findall(text):
        return str(stated[-1])
    if bare := _BARE_OPTION.match(text):
        return (bare[1] or bare[2]).upper()
    if len(bracketed := set(re.findall(r"\(([A-Z])\)", text))) == 1:
        return str(bracketed.pop())
    return listed.get(plain_answer(text), plain_answer(text))
