"""`stratagem compare`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import dspy
import typer

from stratagem.artifact.format import read_artifact
from stratagem.cli import models, options
from stratagem.cli.documents import DocumentsPath
from stratagem.cli.eval import held_out
from stratagem.cli.output import show
from stratagem.cli.scoring import MetricName, metric_named, metric_of
from stratagem.optimizers.evaluation import evaluate
from stratagem.optimizers.outcome import Outcome, check_side_effects
from stratagem.optimizers.report import in_dollars
from stratagem.optimizers.statistics import compare, summarize
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.errors import InputError, StratagemError
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.text import fields_text, shorten
from stratagem.runtime.tools.tool import tools_within

MAX_ROWS_PRINTED = 20
MAX_CELL_LENGTH = 100


def compare_command(
    command: typer.Context,
    first: Annotated[Path, typer.Argument(metavar="A", help="The program that you have.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The one that may replace it.")],
    data: options.DataFile,
    model: models.Name = None,
    base_url: models.BaseUrl = None,
    lm: models.Lm = None,
    temperature: models.Temperature = None,
    max_tokens: models.MaxTokens = None,
    prices: models.Prices = None,
    tools: options.ToolsFile = None,
    evaluator: options.EvaluatorName = None,
    pattern: options.PatternFile = None,
    embedder: options.EmbedderName = None,
    documents: DocumentsPath = None,
    signature: options.SignatureClass = None,
    allow_changes: options.AllowChanges = False,
    allow_side_effects: options.AllowSideEffects = False,
    metric: MetricName = None,
    max_calls: Annotated[
        int | None, typer.Option(min=1, help="The most requests for each program.")
    ] = None,
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Exit with 1 if B is worse beyond noise.")
    ] = False,
    provided: options.ProvidedValues = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    concurrency: options.Concurrency = None,
    as_json: options.AsJson = False,
) -> None:
    """Score two programs on the same examples, by default with the metric of A's search."""
    rates = models.prices_from(prices, "--prices")
    choice = models.ModelChoice(model, base_url, lm, temperature, max_tokens, rates)
    programs = [
        _open(file, tools, evaluator, documents, pattern, embedder, signature, allow_changes)
        for file in (first, second)
    ]
    _check_same_task(*programs)
    all_tools = [tool for program in programs for tool in tools_within(program)]
    options.provide_for(command, provided, all_tools)
    check_side_effects(all_tools, allow_side_effects)
    rows = [options.examples_in(data, each.signature, columns, encoding) for each in programs]
    numbers = held_out(programs, rows[0])
    rows = [[examples[number - 1] for number in numbers] for examples in rows]
    metric = metric or metric_of(programs[0], rows[0])
    limits: dict[str, Any] = {"budget": Budget(calls=max_calls), "concurrency": concurrency}
    limits["allow_side_effects"] = allow_side_effects
    scorer, lms, sides = metric_named(metric), list(map(choice.open_for, programs)), []
    for program, examples, its_lm in zip(programs, rows, lms, strict=True):
        with dspy.context(lm=its_lm):
            sides.append(evaluate(program, examples, metric=scorer, progress=True, **limits))
    found = _findings(numbers, *(side.outcomes for side in sides))
    summary = {"metric": metric} | found
    show("\n".join(_lines(summary)), summary, as_json=as_json)
    if fail_if_worse and found["unmeasured"]:
        raise StratagemError(f"{found['unmeasured']} examples weren't measured, so B may be worse.")
    if fail_if_worse and found["is_worse"]:
        raise StratagemError(f"{second} is worse than {first}, beyond noise.")


def _open(
    file: Path, tools: Path | None, evaluator: str | None, documents: Path | None, *others: Any
) -> Any:
    """Each program takes only what it needs of what was given for both."""
    specs = read_artifact(file).patterns.values()
    tools = tools if any(spec.tools for spec in specs) else None
    evaluator = evaluator if any("evaluator" in spec.needs for spec in specs) else None
    given: Any = {"documents": documents} if any("documents" in s.needs for s in specs) else {}
    return options.open_program(file, tools, evaluator, *others, **given)


def _check_same_task(first: Any, second: Any) -> None:
    a, b = first.signature, second.signature
    if a.input_fields.keys() != b.input_fields.keys() or a.fields.keys() != b.fields.keys():
        raise InputError(
            f"A does {a.signature!r} and B {b.signature!r}, so they can't be compared."
        )


def _findings(
    numbers: list[int], first: tuple[Outcome, ...], second: tuple[Outcome, ...]
) -> dict[str, Any]:
    paired = {
        number: pair
        for number, pair in zip(numbers, zip(first, second, strict=True), strict=True)
        if all(each.score is not None for each in pair)
    }
    if not paired:
        raise StratagemError("No example was measured for both programs.")
    gain = compare(*([each.score for each in side] for side in (first, second)))
    changed = [_change(n, *pair) for n, pair in paired.items() if _has_changed(*pair)]
    # Where every example moves by the same amount there is no interval, and no doubt either.
    is_clear = not gain.within_noise if gain.interval else gain.n > 1
    return {
        "a": _side(first),
        "b": _side(second),
        "difference": gain,
        "is_worse": gain.mean < 0 and is_clear,
        "unmeasured": gain.missing,
        "changed": sorted(changed, key=lambda row: row["b"]["score"] - row["a"]["score"]),
    }


def _side(outcomes: tuple[Outcome, ...]) -> dict[str, Any]:
    measured = [each for each in outcomes if each.score is not None]
    usage, count = sum((each.uncached for each in measured), Usage()), len(measured)
    return {
        "score": summarize([each.score for each in outcomes]),
        "calls_per_input": round(usage.calls / count, 2),
        "tokens_per_input": round(usage.tokens / count, 1),
        "dollars_per_thousand": None if usage.cost is None else 1000 * usage.cost / count,
    }


def _answer(outcome: Outcome) -> dict[str, Any] | None:
    """Without what a pattern adds to the task's outputs, such as its reasoning."""
    labels = outcome.example.labels()
    given = outcome.prediction
    return None if given is None else {k: v for k, v in dict(given).items() if k in labels}


def _has_changed(a: Outcome, b: Outcome) -> bool:
    return a.score != b.score or fields_text(_answer(a) or {}) != fields_text(_answer(b) or {})


def _change(number: int, a: Outcome, b: Outcome) -> dict[str, Any]:
    return {
        "example": number,
        "inputs": dict(a.example.inputs()),
        "expected": dict(a.example.labels()),
        "a": {"score": a.score, "outputs": _answer(a)},
        "b": {"score": b.score, "outputs": _answer(b)},
    }


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield summary["metric"]
    for name in "ab":
        side = summary[name]
        cost = f"{side['calls_per_input']:g} calls and {side['tokens_per_input']:,.0f} tokens"
        dollars = side["dollars_per_thousand"]
        thousand = f", {in_dollars(dollars)} a thousand" if dollars else ""
        yield f"  {name.upper()}      {side['score']}; {cost} an input{thousand}"
    yield f"  B - A  {summary['difference']}"
    changed = summary["changed"]
    yield f"{len(changed)} answers changed{', the worst first:' if changed else '.'}"
    for row in changed[:MAX_ROWS_PRINTED]:
        yield f"  Example {row['example']}: {_cell(row['inputs'])}"
        yield f"    expected  {_cell(row['expected'])}"
        for name in "ab":
            yield f"    {name.upper()}: {row[name]['score']:<6.2g} {_cell(row[name]['outputs'])}"
    if len(changed) > MAX_ROWS_PRINTED:
        yield "  --json lists them all."


def _cell(values: dict[str, Any] | None) -> str:
    text = "(no answer)" if values is None else fields_text(values)
    return shorten(" ".join(text.split()), MAX_CELL_LENGTH)
