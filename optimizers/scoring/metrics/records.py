"""Partial credit for records and lists."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import dspy

from stratagem.optimizers.scoring.grades import FieldScore, Grade
from stratagem.optimizers.scoring.metrics.comparing import (
    COLLECTIONS,
    has_fields,
    paired_fields,
    pairs,
    same,
)
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.text import readable
from stratagem.runtime.common.values import comparison_key

_LONGEST_QUOTE = 200
_MOST_QUOTED = 10

_Pairs = Mapping[str, tuple[Any, Any]]


def fields(**metrics: Callable[..., Any]) -> "Fields":
    """A metric that scores each output field, and each field of a record, by a metric of its own.

        fields(total=numeric, customer=fields(name=token_f1))

    A field that isn't named is scored by `set_f1` if it is a list, and else by `exact_match`.
    The score is the mean where every field has a value. A field that is rightly absent earns
    nothing, and one that is missing or invented weighs half, so that over slots it is their F1.
    """
    for name, metric in metrics.items():
        if not callable(metric):
            raise InputError(f"The metric for {name} must be a function, not {metric!r}.")
    return Fields(metrics)


class Fields:
    """What `fields` returns."""

    def __init__(self, metrics: Mapping[str, Callable[..., Any]]) -> None:
        self.metrics = metrics

    def __call__(
        self, example: dspy.Example, prediction: dspy.Prediction, *_: Any, **__: Any
    ) -> Grade:
        scores = list(self._scores(pairs(example, prediction), example, prefix=""))
        feedback = "\n".join(_in_words(each) for each in scores if each.mistake)
        return Grade(score=_f1(scores), feedback=feedback, fields=scores)

    def _scores(self, values: _Pairs, example: dspy.Example, prefix: str) -> Iterator[FieldScore]:
        for name, (gold, given) in values.items():
            metric, present = (
                self.metrics.get(name),
                [v for v in (gold, given) if not _is_absent(v)],
            )
            if not present:
                continue
            if all(map(has_fields, present)) and (metric is None or isinstance(metric, Fields)):
                inner = metric or Fields({})
                yield from inner._scores(paired_fields(gold, given), example, f"{prefix}{name}.")
                continue
            if len(present) == 1:
                score = 0.0
            elif isinstance(metric, Fields) and isinstance(gold, COLLECTIONS):
                score = _matched(gold, given, metric, example)[0]
            elif metric:
                score = _by_metric(metric, name, gold, given, example)
            else:
                score = _likeness(gold, given, Fields({}), example)
            yield FieldScore(prefix + name, score, _quoted(gold), _quoted(given))
        if unknown := self.metrics.keys() - values.keys():
            self._check_may_be_absent(min(unknown), values, prefix)

    @staticmethod
    def _check_may_be_absent(name: str, values: _Pairs, prefix: str) -> None:
        """A dict may lack any key, but a misspelt output must not pass unnoticed."""
        if not prefix:
            raise InputError(
                f"fields() names {name!r}, but the labelled outputs are {', '.join(values)}. "
                "For a field of a record, write fields(record=fields(name=...))."
            )


def set_f1(example: dspy.Example, prediction: dspy.Prediction, *_: Any, **__: Any) -> Grade:
    """F1 over the items of lists, in any order. An item that is repeated counts each time.

    Records are paired in the best way, and earn credit field by field. To score such a pair in
    your own way, give the list a nested `fields(...)`.
    """
    scores, feedback = [], []
    for name, (gold, given) in pairs(example, prediction).items():
        score, missing, extra = _matched(gold, given, Fields({}), example)
        scores.append(score)
        for verb, items in (("lacks", missing), ("should not have", extra)):
            feedback += [f"{name} {verb} {_quoted(item)}" for item in items[:_MOST_QUOTED]]
    return Grade(score=sum(scores) / len(scores), feedback="\n".join(feedback))


def _matched(
    gold: Any, given: Any, metric: Fields, example: dspy.Example
) -> tuple[float, list[Any], list[Any]]:
    """The F1 of the best pairing, and the items of each side that have no equal in the other."""
    from scipy.optimize import linear_sum_assignment

    expected, found = _items(gold), _items(given)
    if not (total := len(expected) + len(found)):
        return 1.0, [], []
    equal = Counter(map(comparison_key, expected)) & Counter(map(comparison_key, found))
    missing, extra = _without(expected, equal), _without(found, equal)
    credit = float(equal.total())
    if missing and extra:
        table = [[_likeness(a, b, metric, example) for b in extra] for a in missing]
        paired = list(zip(*linear_sum_assignment(table, maximize=True), strict=True))
        credit += sum(table[row][column] for row, column in paired)
        whole = {row: column for row, column in paired if table[row][column] >= 1}
        missing = [item for row, item in enumerate(missing) if row not in whole]
        extra = [item for column, item in enumerate(extra) if column not in whole.values()]
    return 2 * credit / total, missing, extra


def _items(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=comparison_key)
    return list(value) if isinstance(value, COLLECTIONS) else [] if _is_absent(value) else [value]


def _without(items: list[Any], keys: Counter[str]) -> list[Any]:
    left, kept = keys.copy(), []
    for item in items:
        left[key := comparison_key(item)] -= 1
        if left[key] < 0:
            kept.append(item)
    return kept


def _likeness(gold: Any, given: Any, metric: Fields, example: dspy.Example) -> float:
    if has_fields(gold) and has_fields(given):
        return _f1(list(metric._scores(paired_fields(gold, given), example, prefix=".")))
    is_in_order = isinstance(gold, tuple) or isinstance(given, tuple)
    if isinstance(gold, COLLECTIONS) and isinstance(given, COLLECTIONS) and not is_in_order:
        return _matched(gold, given, metric, example)[0]
    return float(same(gold, given))


def _by_metric(
    metric: Callable[..., Any], name: str, gold: Any, given: Any, example: dspy.Example
) -> float:
    """The metric sees the example's inputs, and this field as if it were the only output."""
    inputs = {key: value for key, value in example.inputs().items() if key != name}
    alone = dspy.Example(inputs | {name: gold}).with_inputs(*inputs)
    return float(metric(alone, dspy.Prediction({name: given})))


def _f1(scores: list[FieldScore]) -> float:
    values = sum((each.expected is not None) + (each.given is not None) for each in scores)
    return 2 * sum(each.score for each in scores) / values if values else 1.0


def _is_absent(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, (*COLLECTIONS, Mapping)) and not value)


def _quoted(value: Any) -> str | None:
    return None if _is_absent(value) else readable(value, _LONGEST_QUOTE)


def _in_words(field: FieldScore) -> str:
    if field.expected is None:
        return f"{field.name} should be left empty, not {field.given!r}."
    instead = "left empty" if field.given is None else repr(field.given)
    return f"{field.name} should be {field.expected!r}, not {instead}."
