"""The metric that a command scores with."""

import re
from collections.abc import Sequence
from statistics import median
from typing import Annotated, Any, get_origin

import dspy
import typer

from stratagem.cli.output import tell
from stratagem.cli.user_code import function_in_file
from stratagem.optimizers import metrics
from stratagem.optimizers.metrics.lm_judge import Judge
from stratagem.optimizers.metrics.partial_credit import Fields
from stratagem.optimizers.report import report_of
from stratagem.runtime.core.citations import Quote
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.text import text_of, words
from stratagem.runtime.core.values import bare_type, is_record_type

MetricName = Annotated[
    str | None,
    typer.Option(
        "--metric",
        help="exact-match, token-f1, numeric, multiple-choice, set-f1, answer-match, answer-f1, "
        "fields, or your own as FILE.py:NAME. By default, one that fits the outputs.",
    ),
]

_PLAIN = (
    "exact_match",
    "multiple_choice",
    "numeric",
    "set_f1",
    "token_f1",
    "answer_match",
    "answer_f1",
)
_BY_FIELD = re.compile(r"fields(?:\((.*)\))?")
_FIELDS_METRIC = re.compile(rf"\s*(\w+)\s*=\s*({'|'.join(_PLAIN)})\s*")
MAX_SHORT_ANSWER_WORDS = 5


def metric_named(name: str) -> Any:
    if ".py:" in name:
        return function_in_file(name)
    if metric := _built_in(name):
        return metric
    choices = ", ".join(_PLAIN).replace("_", "-")
    raise InputError(
        f"There is no metric {name!r}. Choose from {choices}, fields, and "
        "'fields(total=numeric)', or give FILE.py:NAME."
    )


def _built_in(name: str) -> Any:
    if (known := name.replace("-", "_")) in _PLAIN:
        return getattr(metrics, known)
    if not (by_field := _BY_FIELD.fullmatch(known)):
        return None
    pairs = [_FIELDS_METRIC.fullmatch(pair) for pair in (by_field[1] or "").split(",") if pair]
    own = {pair[1]: getattr(metrics, pair[2]) for pair in pairs if pair}
    return metrics.fields(**own) if all(pairs) else None


def fitting_metric(
    task: type[dspy.Signature], examples: Sequence[dspy.Example], *, is_rag: bool = False
) -> str:
    """Name a metric that fits the outputs' types, and for text the length of its labels."""
    chosen = {
        name: _for_output(field.annotation, [each[name] for each in examples if name in each])
        for name, field in task.output_fields.items()
    }
    if is_rag and all(bare_type(f.annotation) in (str, Quote) for f in task.output_fields.values()):
        name = "answer-f1"  # It knows of rows that have no answer.
    elif len(chosen) == 1:
        (name,) = chosen.values()
    else:
        own = [f"{field}={each}" for field, each in chosen.items() if each == "token-f1"]
        name = f"fields({', '.join(own)})" if own else "fields"
    tell(f"Scoring by {name}. Choose another with --metric.")
    return name


def _for_output(annotation: Any, labels: list[Any]) -> str:
    kind = bare_type(annotation)
    container = get_origin(kind) or kind
    if container in (list, set, frozenset):
        return "set-f1"
    if isinstance(container, type) and issubclass(container, dspy.Type):
        return "exact-match"
    if container is dict or is_record_type(kind):
        return "fields"
    if annotation in (int, float):
        return "numeric"
    is_long = median([len(words(text_of(each))) for each in labels] or [0]) > MAX_SHORT_ANSWER_WORDS
    return "token-f1" if kind is str and is_long else "exact-match"


def metric_of(program: dspy.Module, examples: Sequence[dspy.Example]) -> str:
    """Return the name of the metric that it was compiled for, or else of one that fits."""
    if (report := report_of(program)) is None:
        return fitting_metric(program.signature, examples)
    if not _built_in(report.metric):
        raise InputError(f"The program was compiled for {report.metric!r}. Name it with --metric.")
    return report.metric


def judges_models(metric: Any) -> list[dspy.LM]:
    """Return the models of their own that the judges in a metric have."""
    if isinstance(metric, Fields):
        return [lm for each in metric.metrics.values() for lm in judges_models(each)]
    roles = metric.program.predictors() if isinstance(metric, Judge) else []
    return [role.lm for role in roles if role.lm]
