"""What a log says of a program's traffic: volume, cost, latency, drift, and its shadow's runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import dspy
import numpy as np
import sqlalchemy as sa

from stratagem.data.run_log import IS_LIVE, PROGRAMS, RUNS, Row, RunLog
from stratagem.data.similarity import DRIFT_LEVEL, MIN_DRIFT_ROWS, drift_p_value
from stratagem.data.splitting import near_duplicate_groups
from stratagem.runtime.core.media import from_data
from stratagem.runtime.local.embedder import LISTED_EMBEDDERS, local_embedder
from stratagem.runtime.retrieval.vectors import Embedder

DRIFT_WINDOW = 200
_MEASURES = ("status", "error", "seconds", "calls", "tokens", "cost", "confidence", "unsure")


def status(log: RunLog, embedder: Embedder | None = None) -> list[Row]:
    """Return a summary for each version, live and as a shadow, in order of their first runs."""
    columns = RUNS.c[(*_MEASURES, "version", "verdict", "time")]
    groups = defaultdict(list)
    for row in log.select(sa.select(*columns, IS_LIVE.label("live")).order_by(RUNS.c.number)):
        groups[row["version"], bool(row["live"])].append(row)
    return [
        {"version": version, "shadow": not is_live, "last_run": rows[-1]["time"]}
        | summarize_runs(rows)
        | {"reviewed": sum(bool(row["verdict"]) for row in rows)}
        | {"incorrect": sum(row["verdict"] == "incorrect" for row in rows)}
        | {"drift": _drift(log, version, embedder) if is_live else None}
        for (version, is_live), rows in groups.items()
    ]


def summarize_runs(rows: Sequence[Row]) -> Row:
    costs, seconds = [row["cost"] for row in rows], [row["seconds"] for row in rows]
    rated = [row["unsure"] for row in rows if row["confidence"] is not None]
    return {
        "runs": len(rows),
        "errors": dict(Counter(row["error"] for row in rows if row["error"])),
        "paused": sum(row["status"] not in ("finished", "failed") for row in rows),
        "unsure": fmean(rated) if rated else None,
        "calls": sum(row["calls"] for row in rows),
        "tokens": sum(row["tokens"] for row in rows),
        "cost": None if None in costs else sum(costs),
        "median_seconds": float(np.median(seconds)),
        "p95_seconds": float(np.percentile(seconds, 95)),
    }


def shadow_pairs(log: RunLog, live: str, shadow: str) -> list[tuple[Row, Row]]:
    """Return the runs of one version, each with the run that the other made as its shadow."""
    columns = RUNS.c[(*_MEASURES, "id", "shadow_of", "inputs", "outputs", "label")]
    query = sa.select(*columns).order_by(RUNS.c.number)
    shadows = log.select(query.where(RUNS.c.version == shadow, ~IS_LIVE))
    by_id = {row["shadow_of"]: row for row in shadows}
    # A run that paused has no counterpart, since a shadow's calls are never approved.
    rows = log.select(query.where(RUNS.c.version == live, IS_LIVE, RUNS.c.owner.is_(None)))
    return [(row, by_id[row["id"]]) for row in rows if row["id"] in by_id]


def _drift(log: RunLog, version: str | None, embedder: Embedder | None) -> Row | None:
    """Test the latest inputs against the training rows, or else against the version's first runs.

    Return None if either side has too few distinct rows.
    """
    query = sa.select(*RUNS.c["number", "inputs"]).where(RUNS.c.version == version, IS_LIVE)
    recent = log.select(query.order_by(RUNS.c.number.desc()).limit(DRIFT_WINDOW))
    (program,) = log.select(PROGRAMS.select().where(PROGRAMS.c.version == version)) or [{}]
    names, against = list(recent[0]["inputs"]), "training rows"
    if len(reference := program.get("training_rows") or []) < MIN_DRIFT_ROWS:
        earlier = query.where(RUNS.c.number < recent[-1]["number"]).order_by(RUNS.c.number)
        reference = [row["inputs"] for row in log.select(earlier.limit(DRIFT_WINDOW))]
        against = "first runs"
    if not embedder and program.get("embedder") in LISTED_EMBEDDERS:
        embedder = local_embedder(program["embedder"])
    sides = [_distinct(rows, names) for rows in (reference, [row["inputs"] for row in recent])]
    if min(map(len, sides)) < MIN_DRIFT_ROWS:
        return None
    p_value = drift_p_value(sides[0], sides[1], names, embedder)
    found = {"drifted": p_value <= DRIFT_LEVEL, "p_value": p_value, "against": against}
    return found | {"reference": len(sides[0]), "recent": len(sides[1])}


def _distinct(rows: list[Row], names: list[str]) -> list[Any]:
    examples = [dspy.Example(from_data(row)).with_inputs(*names) for row in rows]
    groups = near_duplicate_groups(examples, names)
    return [example for at, example in enumerate(examples) if groups[at] == at]
