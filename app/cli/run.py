"""`stratagem run`."""

import sys
from typing import Annotated, Any

import dspy
import typer

from stratagem.cli import options
from stratagem.cli.output import show, tell
from stratagem.cli.trace import traced
from stratagem.data.reading import typed
from stratagem.runtime.errors import InputError
from stratagem.runtime.record import FINISHED
from stratagem.runtime.task import checked_inputs
from stratagem.runtime.text import as_text


def run_command(
    file: options.ArtifactFile,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME=VALUE...", help="The inputs. A value of - reads stdin."),
    ] = None,
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    tools: options.ToolsFile = None,
    evaluator: options.EvaluatorName = None,
    pattern: options.PatternFile = None,
    trace: Annotated[bool, typer.Option("--trace", help="Draw each step on stderr.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Run a compiled program on one input."""
    program = options.open_program(file, tools, evaluator, pattern)
    values = _values(inputs or [], program.signature)
    with dspy.context(lm=options.open_model(model, base_url, program)):
        prediction = traced(program, values) if trace else program(**values)
    outputs = dict(prediction.items())
    data: dict[str, Any] = {"outputs": outputs}
    if run := getattr(prediction, "run", None):
        data |= {"stop_reason": run.stop_reason, "usage": run.usage}
        if run.verdict:
            data |= {"score": run.verdict.score, "passed": run.verdict.passed}
        if run.saw_gold:
            data |= {"saw_gold": True}
            tell("The evaluator saw the gold answer.")
        if run.stop_reason != FINISHED and not trace:
            tell(f"The run was cut short: {run.stop_reason}.")
    lines = [f"{name}: {as_text(value)}" for name, value in outputs.items()]
    show("\n".join(lines), data, as_json=as_json)


def _values(arguments: list[str], signature: type[dspy.Signature]) -> dict[str, Any]:
    fields, values = signature.input_fields, {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or name not in fields or name in values:
            expected = " ".join(f"{field}=..." for field in fields)
            raise InputError(f"Can't use {argument[:40]!r}. Give each input once: {expected}")
        text = sys.stdin.read().removesuffix("\n") if text == "-" else text
        values[name] = typed(text, fields[name], f"The input {name!r}")
    return checked_inputs(signature, values)
