"""The page on which a person confirms or corrects runs, and the runs that it shows."""

import secrets
from importlib.resources import files
from typing import Any

import dspy
import sqlalchemy as sa
from starlette.responses import HTMLResponse

from stratagem.data.run_log import IS_LABELLED, IS_LIVE, RUNS, Row, RunLog
from stratagem.data.similarity import embedder_of, training_rows
from stratagem.optimizers.active_learning import covering_rows
from stratagem.runtime.core.media import from_data
from stratagem.runtime.core.task import label_set, signature_of

MAX_RECENT_RUNS = 2000


def page() -> HTMLResponse:
    """The page holds no data. Its script fetches the runs with the operator's key."""
    nonce = secrets.token_urlsafe()
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
        "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    )
    html = files("stratagem.serve").joinpath("review.html").read_text("utf-8")
    return HTMLResponse(html.replace("NONCE", nonce), headers={"Content-Security-Policy": policy})


def queue(log: RunLog, program: dspy.Module, n: int) -> dict[str, Any]:
    """Return the recent runs that `label_next` would choose, and how to edit each output.

    A run that a caller marked incorrect, or on which the shadow disagrees, has a confidence of 0.
    """
    signature = signature_of(program)
    names = list(signature.input_fields)

    def latest(*conditions: Any) -> list[Row]:
        columns = RUNS.c["id", "shadow_of", "inputs", "outputs", "confidence", "verdict", "label"]
        query = sa.select(*columns).where(*conditions).order_by(RUNS.c.number.desc())
        rows = log.select(query.limit(MAX_RECENT_RUNS))
        return [row for row in rows if row["inputs"].keys() <= set(names)]

    pool = latest(IS_LIVE, ~IS_LABELLED, RUNS.c.approval.is_(None))
    labelled = latest(RUNS.c.reviewed.is_not(None), IS_LABELLED)
    shadows = {row["shadow_of"]: row["outputs"] for row in latest(~IS_LIVE)}

    def confidence(row: Row) -> float | None:
        is_disputed = row["verdict"] or shadows.get(row["id"], row["outputs"]) != row["outputs"]
        return 0.0 if is_disputed else row["confidence"]

    confidences = list(map(confidence, pool))
    if all(row["confidence"] is None for row in pool):
        confidences = [0.5 if each is None else each for each in confidences]
    chosen = covering_rows(
        [from_data(row["inputs"]) for row in pool],
        names,
        n,
        labelled=[*training_rows(program), *(from_data(row["inputs"]) for row in labelled)],
        confidences=confidences,
        embedder=embedder_of(program),
    )
    fields = {}
    for name, field in signature.output_fields.items():
        labels = list(label_set(field))
        is_text = field.annotation is str or (labels and all(type(x) is str for x in labels))
        added = [row["label"][name] for row in labelled if labels and name in row["label"]]
        labels += [label for label in dict.fromkeys(map(str, added)) if label not in labels]
        fields[name] = {"is_text": bool(is_text), "labels": labels if is_text else []}
    return {"fields": fields, "runs": [run_json(log, pool[at]["id"]) for at in chosen]}


def run_json(log: RunLog, run_id: str) -> dict[str, Any]:
    row = log.get(run_id)
    record: dict[str, Any] = row["record"]
    shown = {name: row[name] for name in ("status", "error", "inputs", "outputs")}
    return record | shown | {"feedback": {name: row[name] for name in ("verdict", "label")}}
