"""`stratagem compile --dry-run`."""

import math
from collections.abc import Iterator
from typing import Any

import dspy

from stratagem.cli.models import ModelChoice
from stratagem.cli.output import show
from stratagem.optimizers.scoring.metric_names import metric_name
from stratagem.optimizers.scoring.report import in_dollars
from stratagem.optimizers.search.base import Search
from stratagem.optimizers.search.estimating import Estimate


def show_the_bill(
    search: Search, student: Any, sets: dict[str, Any], choice: ModelChoice, *, as_json: bool
) -> None:
    """`sets` are the arguments that `compile` would get."""
    parts, expected = search._plan(student, **sets)
    prices = choice.prices or ((0.0, 0.0) if choice.is_embedded else None)
    assert search.budget is not None
    if prices and (cap := search.budget.cost) is not None and expected.dollars(prices) > cap:
        expected = _scaled(expected, cap / expected.dollars(prices))
    rows: list[dspy.Example] = [*sets["trainset"], *(sets["testset"] or ())]
    counts = {"demos": len(parts.pool), "selection": len(parts.selection), "test": len(parts.test)}
    bill = {
        "rows": len(rows),
        "split": counts,
        "search": type(search).__name__,
        "metric": metric_name(search.metric),
        "max_calls": search.budget.calls,
        "calls": expected.calls,
        "tokens": expected.tokens,
        "cost": prices and expected.dollars(prices),
    }
    show("\n".join(_lines(bill)), bill, as_json=as_json)


def _scaled(whole: Estimate, share: float) -> Estimate:
    amounts = (whole.calls, whole.prompt_tokens, whole.completion_tokens)
    return Estimate(*(math.floor(amount * share) for amount in amounts))


def _lines(bill: dict[str, Any]) -> Iterator[str]:
    demos, selection, test = bill["split"].values()
    yield f"Rows:    {bill['rows']:,}"
    if selection:
        yield f"Split:   {demos:,} for demos, {selection:,} for selection, {test:,} held out"
    else:
        yield f"Split:   {demos:,} for cross-validation" + (f", {test:,} held out" if test else "")
    yield f"Search:  {bill['search']}"
    yield f"Metric:  {bill['metric']}"
    yield f"Calls:   about {bill['calls']:,}, and at most {bill['max_calls']:,}"
    yield f"Tokens:  about {round(bill['tokens'], -2):,}"
    if bill["cost"] is None:
        yield "Cost:    unknown. Give --prices IN,OUT."
    else:
        yield f"Cost:    about {in_dollars(bill['cost'])}"
    yield "Nothing was sent. A search that soon makes no mistakes stops early, and takes less."
