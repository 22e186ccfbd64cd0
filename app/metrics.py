"""Metrics in DSPy's convention: `metric(example, prediction, trace=None)`.

Each compares every labelled output with its label. To change an option, use
`functools.partial(numeric, rel_tol=0.01)`.
"""

from stratagem.optimizers.metrics import (
    answer_f1,
    answer_match,
    exact_match,
    fields,
    judge,
    multiple_choice,
    numeric,
    set_f1,
    source_recall,
    token_f1,
)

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
