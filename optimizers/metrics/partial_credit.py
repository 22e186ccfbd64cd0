"""Partial credit for records and lists."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import dspy

from stratagem.optimizers.grades import FieldScore, Grade
from stratagem.optimizers.metrics.comparison import (
    COLLECTIONS,
    has_fields,
    paired_fields,
    pairs,
    same,
)
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.text import readable
from stratagem.runtime.core.values import comparison_key, fields_of, is_record

MAX_QUOTE_LENGTH = 200
MAX_QUOTED_ITEMS = 10

_Pairs = Mapping[str, tuple[Any, Any]]


def fields(**metrics: Callable[..., Any]) -> "Fields":
    """Create a metric that scores each output, and each field of a record, separately.

        fields(total=numeric, customer=fields(name=token_f1))

    A field that isn't named is scored by `set_f1` if it is a list, and otherwise by `exact_match`.
    If every field has a value, the score is their mean. A field that is correctly empty is left
    out, and a missing or invented one has half the weight, so optional fields get their F1 score.
    """
    for name, metric in metrics.items():
        if not callable(metric):
            raise InputError(f"The metric for {name} must be a function, not {metric!r}.")
    return Fields(metrics)


class Fields:
    """The metric that `fields` creates."""

    def __init__(self, metrics: Mapping[str, Callable[..., Any]]) -> None:
        self.metrics = metrics

    def __call__(
        self, example: dspy.Example, prediction: dspy.Prediction, *_: Any, **__: Any
    ) -> Grade:
        values = pairs(example, prediction)
        self._check_names(values, "the labelled outputs")
        scores = list(self._scores(values, example, prefix=""))
        feedback = "\n".join(_feedback(each) for each in scores if each.mistake)
        return Grade(score=_f1(scores), feedback=feedback, fields=scores)

    def _scores(self, values: _Pairs, example: dspy.Example, prefix: str) -> Iterator[FieldScore]:
        for name, (gold, given) in values.items():
            metric, present = (
                self.metrics.get(name),
                [v for v in (gold, given) if not _is_absent(v)],
            )
            if not present:
                continue
            if isinstance(metric, Fields):
                metric._check_records(present)
            if all(map(has_fields, present)) and (metric is None or isinstance(metric, Fields)):
                inner = metric or Fields({})
                yield from inner._scores(paired_fields(gold, given), example, f"{prefix}{name}.")
                continue
            if len(present) == 1:
                score = 0.0
            elif isinstance(metric, Fields) and isinstance(gold, COLLECTIONS):
                score = _match_items(gold, given, metric, example)[0]
            elif metric:
                score = _by_metric(metric, name, gold, given, example)
            else:
                score = _similarity(gold, given, Fields({}), example)
            yield FieldScore(prefix + name, score, _quoted(gold), _quoted(given))

    def _check_records(self, values: list[Any]) -> None:
        """Refuse a misspelt field of a record. A dict may lack any key."""
        if record := next((item for v in values for item in _items(v) if is_record(item)), None):
            self._check_names(fields_of(record), "the record's fields")

    def _check_names(self, values: Mapping[str, Any], description: str) -> None:
        if unknown := self.metrics.keys() - values.keys():
            raise InputError(
                f"fields() names {min(unknown)!r}, but {description} are {', '.join(values)}. "
                "For a field of a record, write fields(record=fields(name=...))."
            )


def set_f1(example: dspy.Example, prediction: dspy.Prediction, *_: Any, **__: Any) -> Grade:
    """Return the F1 score over the items of lists, in any order. Duplicates count each time.

    Records are paired by optimal assignment, and get credit field by field. To change how a pair
    is scored, give the list a nested `fields(...)`.
    """
    scores, feedback = [], []
    for name, (gold, given) in pairs(example, prediction).items():
        score, missing, extra = _match_items(gold, given, Fields({}), example)
        scores.append(score)
        for verb, items in (("lacks", missing), ("should not have", extra)):
            feedback += [f"{name} {verb} {_quoted(item)}" for item in items[:MAX_QUOTED_ITEMS]]
    return Grade(score=sum(scores) / len(scores), feedback="\n".join(feedback))


def _match_items(
    gold: Any, given: Any, metric: Fields, example: dspy.Example
) -> tuple[float, list[Any], list[Any]]:
    """Return the F1 score of the optimal assignment, and the missing and the extra items."""
    from scipy.optimize import linear_sum_assignment

    expected, found = _items(gold), _items(given)
    if not (total := len(expected) + len(found)):
        return 1.0, [], []
    equal = Counter(map(comparison_key, expected)) & Counter(map(comparison_key, found))
    missing, extra = _without(expected, equal), _without(found, equal)
    credit = float(equal.total())
    if missing and extra:
        table = [[_similarity(a, b, metric, example) for b in extra] for a in missing]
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


def _similarity(gold: Any, given: Any, metric: Fields, example: dspy.Example) -> float:
    if has_fields(gold) and has_fields(given):
        return _f1(list(metric._scores(paired_fields(gold, given), example, prefix="")))
    is_in_order = isinstance(gold, tuple) or isinstance(given, tuple)
    if isinstance(gold, COLLECTIONS) and isinstance(given, COLLECTIONS) and not is_in_order:
        return _match_items(gold, given, metric, example)[0]
    return float(same(gold, given))


def _by_metric(
    metric: Callable[..., Any], name: str, gold: Any, given: Any, example: dspy.Example
) -> float:
    """Call a metric with the example's inputs, and with this field as the only output."""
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
    return None if _is_absent(value) else readable(value, MAX_QUOTE_LENGTH)


def _feedback(field: FieldScore) -> str:
    if field.expected is None:
        return f"{field.name} should be left empty, not {field.given!r}."
    instead = "left empty" if field.given is None else repr(field.given)
    return f"{field.name} should be {field.expected!r}, not {instead}."
