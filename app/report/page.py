"""The page: what it shows, and writing it. The template escapes every text."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from stratagem.data.splitting import Labelling
from stratagem.optimizers.optimizer import Optimizer
from stratagem.optimizers.outcome import Outcome
from stratagem.optimizers.report import in_dollars
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.files import replacing
from stratagem.runtime.core.text import fields_text, fold, shorten

_MOST_FAILURES = 50
_MOST_LABELS_IN_A_MATRIX = 120
_LONGEST_CELL = 2000
_NO_ANSWER = "(no answer)"


def write_report(search: Optimizer, path: str | os.PathLike[str]) -> None:
    """Write what a search's last `compile` found, as a page that needs no other file or server.

    It quotes held-out examples and the final prompts.
    """
    import jinja2

    from stratagem.report import plots

    if not isinstance(search, Optimizer) or (findings := search._findings) is None:
        raise InputError("write_report takes a search whose compile has run, and then a path.")
    failed = [outcome for outcome in findings.tested if (outcome.score or 0) < 1]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    page = template.render(
        report=findings.report,
        in_dollars=in_dollars,
        candidates=findings.candidates,
        winner=findings.winner,
        cost_plot=plots.quality_against_cost(findings),
        progress_plot=plots.progress_against_calls(findings),
        confusion=_confusion(findings.tested, findings.label_of),
        failures=list(map(_failure, failed[:_MOST_FAILURES])),
        failed=len(failed),
        prompts=next((outcome.prompts for outcome in findings.tested if outcome.prompts), []),
    )
    try:
        with replacing(Path(path)) as scratch:
            scratch.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}. Choose another path.") from None


def _confusion(outcomes: list[Outcome], label_of: Labelling) -> dict[str, Any] | None:
    if not (label_of.names and outcomes):
        return None
    labels = {fold(label_of(each.example)): label_of(each.example) for each in outcomes}
    if len(labels) > _MOST_LABELS_IN_A_MATRIX:
        return None
    counts = Counter[tuple[str, str]]()
    for each in outcomes:
        given = label_of(each.prediction or {}) or _NO_ANSWER
        counts[labels[fold(label_of(each.example))], labels.get(fold(given), given)] += 1
    rows = sorted(labels.values())
    columns = rows + sorted({given for _, given in counts} - set(rows))
    return {"rows": rows, "columns": columns, "counts": counts, "most": max(counts.values())}


def _failure(outcome: Outcome) -> list[str]:
    example, prediction = outcome.example, outcome.prediction
    given = f"{_NO_ANSWER} {outcome.error}" if prediction is None else fields_text(prediction)
    cells = fields_text(example.inputs()), fields_text(example.labels()), given
    return [*(shorten(cell, _LONGEST_CELL) for cell in cells), f"{outcome.score:.2g}"]
