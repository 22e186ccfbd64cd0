"""Telling that failures, and not the candidates, have decided how a search ended."""

import logging
from dataclasses import replace

from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.report import attach
from stratagem.optimizers.search.findings import Findings

logger = logging.getLogger(__name__)

_MOST_LOST = 0.25  # Of the calls, or of the runs.


def with_starvation_told(findings: Findings, session: Session) -> Findings:
    """The report of a starved search says why, and is not marked as finished."""
    lost, paid = session.spending.calls_lost, findings.report.usage.calls
    if lost > _MOST_LOST * paid:
        cause = f"{lost} of its {paid} calls brought no reply"
        remedy = "Raise the budget and run it again"
    elif (share := session.runs.share_failed) > _MOST_LOST:
        cause, remedy = f"{share:.0%} of its runs could not be measured", "Run it again"
    else:
        return findings
    note = (
        f"Failures have starved this search: {cause}. A better program may have been missed. "
        f"{remedy}; no reply is paid for twice."
    )
    logger.warning(note)
    changes = {"finished": False, "notes": [note, *findings.report.notes]}
    attach(findings.program, report := findings.report.model_copy(update=changes))
    return replace(findings, report=report)
