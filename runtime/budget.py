"""Limits on what a run, a search or any block of calls may spend."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.runtime.core.checks import check_count, check_number
from stratagem.runtime.core.context import Context, current, using
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.ledger import Ledger, Limits
from stratagem.runtime.core.record import Usage
from stratagem.runtime.lm.metering import metered, metered_adapter, plain_code_settings

_open_blocks: ContextVar[tuple[AbstractContextManager[Ledger], ...]] = ContextVar(
    "open_blocks", default=()
)


@dataclass(frozen=True, kw_only=True)
class Budget(Limits):
    """Limits for each call of a pattern, for one search, or for a `with` block.

    Budgets nest: a request must fit every budget around it. Repairs, fallbacks and retries count;
    cache hits don't. A budget holds no state, so it can be shared and used again.
    A block reaches as far as `dspy.context` does: into tasks and DSPy's thread pools, but into
    threads of your own only through `contextvars.copy_context().run`.

        with Budget(calls=20) as spent:
            program(question="...")
        print(spent.usage.tokens)

    Attributes:
        calls: Requests to a model.
        tokens: Prompt and completion tokens. Each request reserves the most that it can take
            before it is sent, and gets no more `max_tokens` than is left.
        seconds: Wall time. Requests in flight at the deadline are given up.
        cost: Dollars, reserved in the same way. A model whose prices are unknown is refused.
    """

    def __post_init__(self) -> None:
        for name in ("calls", "tokens"):
            if (count := getattr(self, name)) is not None:
                check_count(f"Budget's {name}", count, least=0)
        for name in ("seconds", "cost"):
            if (amount := getattr(self, name)) is not None:
                check_number(f"Budget's {name}", amount, least=0)

    def __enter__(self) -> "Spent":
        block = spending(self, **plain_code_settings())
        ledger = block.__enter__()
        _open_blocks.set((*_open_blocks.get(), block))
        return Spent(ledger)

    def __exit__(self, *_: object) -> None:
        *outer, block = _open_blocks.get()
        _open_blocks.set(tuple(outer))
        block.__exit__(None, None, None)


class Spent:
    """A live view of what a `with Budget(...)` block has spent."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @property
    def usage(self) -> Usage:
        return self._ledger.usage


def check_budget(budget: object) -> None:
    if budget is not None and not isinstance(budget, Budget):
        raise InputError(f"budget must be a Budget, such as Budget(calls=8), not {budget!r}.")


@contextmanager
def spending(
    limits: Limits | None = None, context: Context | None = None, **dspy_settings: Any
) -> Iterator[Ledger]:
    """Open a ledger, and send the block's requests through `lm/pipeline.py`.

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
