"""`stratagem eval`."""

import math
from typing import Annotated

import dspy
import typer

from stratagem.cli import options
from stratagem.cli.output import show, tell
from stratagem.data.reading import read_examples
from stratagem.data.splitting import input_key
from stratagem.optimizers.scoring import metrics
from stratagem.optimizers.scoring.evaluation import evaluate
from stratagem.optimizers.scoring.report import report_of
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.checks import check_number
from stratagem.runtime.common.errors import InputError, StratagemError
from stratagem.runtime.common.parts import roles_of
from stratagem.runtime.tools.tool import tools_within


def eval_command(
    command: typer.Context,
    file: options.ArtifactFile,
    data: options.DataFile,
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    tools: options.ToolsFile = None,
    evaluator: options.EvaluatorName = None,
    pattern: options.PatternFile = None,
    embedder: options.EmbedderName = None,
    metric: options.MetricName = None,
    max_calls: Annotated[
        int | None, typer.Option(min=1, help="The most requests to the model.")
    ] = None,
    min_score: Annotated[
        float | None, typer.Option(help="Exit with 1 below this mean, such as 0.8.")
    ] = None,
    provided: options.ProvidedValues = None,
    columns: options.Columns = None,
    encoding: options.Encoding = None,
    concurrency: options.Concurrency = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a compiled program on labelled examples, by default with the metric of its search."""
    program = options.open_program(file, tools, evaluator, pattern, embedder)
    options.provide_for(command, provided, tools_within(program))
    if min_score is not None:
        check_number("--min-score", min_score, least=-math.inf)
    titles = options.column_titles(columns)
    examples = read_examples(data, program.signature, columns=titles, encoding=encoding)
    metric = metric or _compiled_metric(program)
    scorer = options.metric_named(metric)
    if shown := _count_demos(program, examples):
        tell(f"{shown} of these examples are the program's own demos, which flatters the score.")
    with dspy.context(lm=options.model_for(program, model, base_url)):
        result = evaluate(
            program,
            examples,
            metric=scorer,
            budget=Budget(calls=max_calls),
            concurrency=concurrency,
            progress=True,
        )
    failures = [
        {"example": number, "error": str(outcome.error), "scored": outcome.score is not None}
        for number, outcome in enumerate(result.outcomes, 1)
        if outcome.error
    ]
    summary = {"metric": metric, "score": result.score, "usage": result.usage, "failures": failures}
    spent = f"{result.usage.calls:,} calls, {result.usage.tokens:,} tokens"
    show(f"{metric}: {result.score}\n{spent}", summary, as_json=as_json)
    if min_score is not None:
        if unmeasured := len(examples) - result.score.n:
            raise StratagemError(
                f"{unmeasured} examples weren't measured, so --min-score isn't met."
            )
        if result.score.mean < min_score:
            raise StratagemError(f"The score, {result.score.mean:.4g}, is below {min_score:g}.")


def _compiled_metric(program: dspy.Module) -> str:
    if (report := report_of(program)) is None:
        return options.default_metric(program.signature)
    if report.metric not in metrics.__all__:
        raise InputError(f"The program was compiled for {report.metric!r}. Name it with --metric.")
    return report.metric


def _count_demos(program: dspy.Module, examples: list[dspy.Example]) -> int:
    names = list(program.signature.input_fields)
    demos = {input_key(demo, names) for role in roles_of(program).values() for demo in role.demos}
    return sum(input_key(example, names) in demos for example in examples)
