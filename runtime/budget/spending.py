"""Opening a block whose requests are counted."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dspy

from stratagem.runtime.context.context import Context, current, using
from stratagem.runtime.context.ledger import Ledger, Limits
from stratagem.runtime.requests.metering import metered, metered_adapter


@contextmanager
def spending(
    limits: Limits | None = None, context: Context | None = None, **dspy_settings: Any
) -> Iterator[Ledger]:
    """Open a ledger, and send the block's requests through `requests/pipeline.py`.

    Args:
        context: The block's context, if it isn't the present one.
    """
    context = context or current()
    ledger = Ledger(context.ledger, limits)
    dspy_settings["adapter"] = metered_adapter(dspy_settings.get("adapter", dspy.settings.adapter))
    if isinstance(lm := dspy.settings.lm, dspy.BaseLM):
        dspy_settings["lm"] = metered(lm)
    try:
        with using(context.but(ledger=ledger), **dspy_settings):
            yield ledger
    finally:
        ledger.close()
