"""The names of metrics in reports."""

from typing import Any

from stratagem.optimizers.scoring import metrics
from stratagem.optimizers.scoring.metrics.judging import Judge
from stratagem.optimizers.scoring.metrics.records import Fields


def metric_name(metric: Any) -> str:
    """Return the metric's name, marked as custom unless it is an unmodified built-in one."""
    if isinstance(metric, Fields):
        own = ", ".join(f"{name}={metric_name(each)}" for name, each in metric.metrics.items())
        return f"fields({own})" if own else "fields"
    if isinstance(metric, Judge):
        return "judge"
    function = getattr(metric, "func", metric)
    name = getattr(function, "__name__", type(function).__name__)
    return name if metric is getattr(metrics, name, None) else f"{name} (custom)"
