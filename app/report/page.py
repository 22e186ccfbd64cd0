"""The page: what it shows, and writing it. The template escapes every text."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from stratagem.data.splitting import Labelling
from stratagem.optimizers.ab_test import Comparison, side_summary
from stratagem.optimizers.evaluation import Evaluation
from stratagem.optimizers.findings import Findings
from stratagem.optimizers.optimizer import Optimizer
from stratagem.optimizers.outcome import Outcome
from stratagem.optimizers.report import in_dollars
from stratagem.report.examples import NO_ANSWER, ExampleList
from stratagem.runtime.core.display import STYLE, Html
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.files import check_report_path, replacing
from stratagem.runtime.core.record import ModelStep
from stratagem.runtime.core.recorder import task_outputs
from stratagem.runtime.core.text import fold

MAX_MATRIX_LABELS = 120


def write_report(search: Optimizer | Evaluation | Comparison, path: str | os.PathLike[str]) -> None:
    """Write a search's last `compile`, an evaluation or a comparison as one self-contained page.

    It quotes the examples, with each step's prompt and reply. Only an earlier report is
    overwritten.
    """
    import jinja2

    if isinstance(search, Evaluation | Comparison):
        name, values = "evaluation.html", _evaluation_values(search)
    elif isinstance(search, Optimizer) and search._findings:
        name, values = "page.html", _search_values(search._findings)
    else:
        raise InputError(
            "write_report takes a search whose compile has run, an evaluation or a comparison, "
            "and then a path."
        )
    check_report_path(Path(path))
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template(name)
    page = template.render(values, in_dollars=in_dollars, style=Html(STYLE))
    try:
        with replacing(Path(path)) as scratch:
            scratch.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}. Choose another path.") from None


def _search_values(findings: Findings) -> dict[str, Any]:
    from stratagem.report import plots

    return {
        "title": findings.report.optimizer,
        "report": findings.report,
        "fields": findings.report.fields,
        "candidates": findings.candidates,
        "winner": findings.winner,
        "cost_plot": plots.quality_against_cost(findings),
        "progress_plot": plots.progress_against_calls(findings),
        "confusion": _confusion(findings.tested, findings.label_of),
        "prompts": next(filter(None, map(_prompts, findings.tested)), []),
        "examples": ExampleList({"Given": findings.tested}),
    }


def _evaluation_values(result: Evaluation | Comparison) -> dict[str, Any]:
    if isinstance(result, Evaluation):
        return {
            "title": "Evaluation",
            "sides": {"The program": side_summary(result)},
            "notes": result.notes,
            "fields": result.fields,
            "examples": ExampleList({"Given": result.outcomes}),
        }
    sides = {"A": result.a, "B": result.b}
    outcomes = {name: side.outcomes for name, side in sides.items()}
    changes = [row["change"] for row in result.rows()]
    return {
        "title": "Comparison",
        "sides": {name: side_summary(side) for name, side in sides.items()},
        "difference": result.difference,
        "notes": [f"{name}: {note}" for name, side in sides.items() for note in side.notes],
        "examples": ExampleList(outcomes, result.numbers, changes),
    }


def _prompts(outcome: Outcome) -> list[Any]:
    steps = outcome.run.all_steps() if outcome.run else ()
    return [step.messages for step in steps if isinstance(step, ModelStep) and step.requests]


def _confusion(outcomes: list[Outcome], label_of: Labelling) -> dict[str, Any] | None:
    if not (label_of.names and outcomes):
        return None
    labels = {fold(label_of(each.example)): label_of(each.example) for each in outcomes}
    if len(labels) > MAX_MATRIX_LABELS:
        return None
    counts = Counter[tuple[str, str]]()
    for each in outcomes:
        given = label_of(task_outputs(each.outputs or {}, label_of.names)) or NO_ANSWER
        counts[labels[fold(label_of(each.example))], labels.get(fold(given), given)] += 1
    rows = sorted(labels.values())
    columns = rows + sorted({given for _, given in counts} - set(rows))
    return {"rows": rows, "columns": columns, "counts": counts, "most": max(counts.values())}
