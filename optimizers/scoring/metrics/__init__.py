"""The metrics that `stratagem.metrics` offers."""

from stratagem.optimizers.scoring.metrics.answers import (
    exact_match,
    multiple_choice,
    numeric,
    token_f1,
)
from stratagem.optimizers.scoring.metrics.judging import judge
from stratagem.optimizers.scoring.metrics.records import fields, set_f1

__all__ = ["exact_match", "fields", "judge", "multiple_choice", "numeric", "set_f1", "token_f1"]
