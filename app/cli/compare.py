"""`stratagem compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import dspy
import typer

from stratagem.artifact.format import read_artifact
from stratagem.cli import models, options
from stratagem.cli.checkpoint import resumable
from stratagem.cli.documents import DocumentsPath
from stratagem.cli.output import check_report_file, show
from stratagem.cli.scoring import MetricName, metric_named, metric_of
from stratagem.cli.status import compare_shadow
from stratagem.optimizers.ab_test import MAX_ROWS_PRINTED, compare_sides, held_out, side_summary
from stratagem.optimizers.outcome import check_side_effects
from stratagem.report.page import write_report
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.errors import InputError, StratagemError
from stratagem.runtime.core.parts import ROOT
from stratagem.runtime.tools.tool import tools_within


def compare_command(
    command: typer.Context,
    first: Annotated[Path, typer.Argument(metavar="A", help="The program that you have.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The one that may replace it.")],
    data: options.DataFile,
    model: models.Name = None,
    base_url: models.BaseUrl = None,
    lm: models.Lm = None,
    requests_per_minute: models.RequestsPerMinute = None,
    max_wait: models.MaxWait = None,
    temperature: models.Temperature = None,
    max_tokens: models.MaxTokens = None,
    prices: models.Prices = None,
    model_b: Annotated[str | None, models.model_flag("B's own --model.")] = None,
    base_url_b: Annotated[str | None, models.model_flag("B's own --base-url.")] = None,
    lm_b: Annotated[str | None, models.model_flag("B's own --lm.")] = None,
    prices_b: Annotated[
        str | None, models.model_flag("B's own --prices.", metavar="IN,OUT")
    ] = None,
    tools: options.ToolsFile = None,
    evaluator: options.EvaluatorName = None,
    pattern: options.PatternFile = None,
    own: options.ProgramName = None,
    own_b: Annotated[
        str | None, typer.Option("--program-b", metavar="FILE.py:NAME", help="B's own --program.")
    ] = None,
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
    report: options.ReportFile = None,
    provided: options.ProvidedValues = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    concurrency: options.Concurrency = None,
    as_json: options.AsJson = False,
) -> None:
    """Score two programs on the same examples, by default with the metric of A's search.

    If DATA is a log in which B ran as A's shadow, those runs are compared, with no calls.
    With --report, both are run again on its reviewed runs.
    """
    check_report_file(report, [first, second, data])
    rates = models.prices_from(prices, "--prices")
    choices = [
        choice := models.ModelChoice(
            model,
            base_url,
            lm,
            temperature,
            max_tokens,
            rates,
            rate_limit=(requests_per_minute, max_wait),
        )
    ] * 2
    if model_b or base_url_b or lm_b or prices_b:
        if lm and model_b and not (base_url or base_url_b):
            raise InputError("A is reached by --lm. Give B's model as --lm-b, or add --base-url-b.")
        named = replace(choice, name=model_b, lm=lm_b) if model_b or lm_b else choice
        url = base_url_b or (None if lm_b and not lm else base_url)
        choices[1] = replace(named, base_url=url, prices=models.prices_from(prices_b, "--prices-b"))
    programs, adapters, configured = [], [], dspy.settings.adapter
    for file, reference in ((first, own), (second, own_b or own)):
        # Each program takes only what it needs of what was given for both.
        specs = (artifact := read_artifact(file)).patterns.values()
        its_tools = tools if any(spec.tools for spec in specs) else None
        its_evaluator = evaluator if any("evaluator" in spec.needs for spec in specs) else None
        its_documents = documents if any("documents" in spec.needs for spec in specs) else None
        is_pattern = ROOT in artifact.patterns and artifact.patterns[ROOT].name is not None
        code = pattern, embedder, signature, allow_changes, None if is_pattern else reference
        programs.append(
            options.open_program(
                file, its_tools, its_evaluator, *code, command, documents=its_documents
            )
        )
        adapters.append(dspy.settings.adapter)
        command.with_resource(dspy.context(adapter=configured))
    _check_same_task(*programs)
    if not report and compare_shadow(programs, data, metric, fail_if_worse, as_json):
        return
    all_tools = [tool for program in programs for tool in tools_within(program)]
    options.provide_for(command, provided, all_tools)
    check_side_effects(all_tools, allow_side_effects)
    rows = [options.examples_in(data, each.signature, columns, encoding) for each in programs]
    numbers = held_out(programs, rows[0])
    rows = [[examples[number - 1] for number in numbers] for examples in rows]
    metric = metric or metric_of(programs[0], rows[0])
    scorer = metric_named(metric)
    settings = [
        {"lm": each.open_for(program), "adapter": adapter}
        for each, program, adapter in zip(choices, programs, adapters, strict=True)
    ]
    with resumable(first, second, data) as checkpoint:
        result = compare_sides(
            list(zip(programs, rows, settings, strict=True)),
            numbers,
            scorer,
            budget=Budget(calls=max_calls),
            concurrency=concurrency,
            progress=True,
            allow_side_effects=allow_side_effects,
        )
        checkpoint.missing = missing = result.difference.missing
    if report:
        write_report(result, report)
    summary = {
        "metric": metric,
        "a": side_summary(result.a),
        "b": side_summary(result.b),
        "difference": result.difference,
        "is_worse": result.is_worse,
        "unmeasured": missing,
        "changed": (changed := result.changed()),
    }
    rest = "\n  --json lists them all." if len(changed) > MAX_ROWS_PRINTED else ""
    show(f"{metric}\n{result}{rest}", summary, as_json=as_json)
    if fail_if_worse and missing:
        raise StratagemError(f"{missing} examples weren't measured, so B may be worse.")
    if fail_if_worse and result.is_worse:
        raise StratagemError(f"{second} is worse than {first}, beyond noise.")


def _check_same_task(first: Any, second: Any) -> None:
    a, b = first.signature, second.signature
    if a.input_fields.keys() != b.input_fields.keys() or a.fields.keys() != b.fields.keys():
        raise InputError(
            f"A does {a.signature!r} and B {b.signature!r}, so they can't be compared."
        )
