"""The metrics that `stratagem.metrics` offers, and their names in reports."""

from typing import Any

from stratagem.optimizers.metrics.answers import (
    exact_match,
    multiple_choice,
    numeric,
    token_f1,
)
from stratagem.optimizers.metrics.lm_judge import Judge, judge
from stratagem.optimizers.metrics.partial_credit import Fields, fields, set_f1
from stratagem.optimizers.metrics.retrieval import answer_f1, answer_match, source_recall

__all__ = [
    "answer_f1",
    "answer_match",
    "exact_match",
    "fields",
    "judge",
    "multiple_choice",
    "numeric",
    "set_f1",
    "source_recall",
    "token_f1",
]


def metric_name(metric: Any) -> str:
    """Return the metric's name, marked as custom unless it is an unmodified built-in one."""
    if isinstance(metric, Fields):
        own = ", ".join(f"{name}={metric_name(each)}" for name, each in metric.metrics.items())
        return f"fields({own})" if own else "fields"
    if isinstance(metric, Judge):
        return "judge"
    function = getattr(metric, "func", metric)
    name = getattr(function, "__name__", type(function).__name__)
    return name if metric is globals().get(name) else f"{name} (custom)"
