"""Options that several commands share, and what they stand for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import dspy
import pydantic
import typer

from stratagem.artifact.loading import load
from stratagem.cli.output import tell
from stratagem.cli.user_code import function_in_file, run_file, tools_in_file
from stratagem.modules.classifier import Classifier
from stratagem.optimizers.scoring import metrics
from stratagem.optimizers.scoring.report import report_of
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.models.embedded.embedder import local_embedder
from stratagem.runtime.models.embedded.local import DEFAULT_MODEL, local
from stratagem.runtime.models.server.connect import connect
from stratagem.runtime.tools.provided import provide
from stratagem.runtime.tools.tool import Tool

ArtifactFile = Annotated[Path, typer.Argument(metavar="FILE", help="A compiled program.")]
DataFile = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="Labelled examples, as CSV, xlsx, JSON or JSON Lines."),
]
ModelName = Annotated[
    str | None,
    typer.Option(
        "--model",
        help="The model's name on the server. Without --base-url, a hub name, folder or .gguf "
        "to run in this process.",
    ),
]
BaseUrl = Annotated[
    str | None,
    typer.Option(help="An OpenAI-compatible server, up to /v1. The key is in OPENAI_API_KEY."),
]
MetricName = Annotated[
    str | None,
    typer.Option(
        "--metric",
        help="exact-match, token-f1, numeric, multiple-choice, or your own as FILE.py:NAME.",
    ),
]
Concurrency = Annotated[
    int | None,
    typer.Option(min=1, help="Examples in flight. By default 8, or what the model can take."),
]
ToolsFile = Annotated[
    Path | None,
    typer.Option(
        "--tools",
        metavar="FILE.py",
        help="The tools: the file's list `tools`, or else the public functions that it defines.",
    ),
]
EvaluatorName = Annotated[
    str | None,
    typer.Option(
        "--evaluator",
        metavar="FILE.py:NAME",
        help="A function of the inputs and a prediction that checks answers during a run.",
    ),
]
PatternFile = Annotated[
    Path | None,
    typer.Option("--pattern", metavar="FILE.py", help="The file that defines your own pattern."),
]
EmbedderName = Annotated[
    str | None,
    typer.Option(
        "--embedder",
        metavar="NAME",
        help="A sentence-transformers model to run in this process, as a hub name or a folder.",
    ),
]
ProvidedValues = Annotated[
    list[str] | None,
    typer.Option("--provide", metavar="NAME=VALUE", help="For a tool's Provided argument."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=TITLE", help="The column that holds a field."),
]
Encoding = Annotated[str | None, typer.Option(help="Of the data, if it is detected wrongly.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def column_titles(pairs: list[str] | None) -> dict[str, str]:
    if bad := [pair for pair in pairs or () if "=" not in pair]:
        raise InputError(f"Can't use --column {bad[0][:40]!r}. Write it as --column text=Message.")
    return dict(pair.split("=", 1) for pair in pairs or ())


def provide_for(command: typer.Context, pairs: list[str] | None, tools: Iterable[Tool]) -> None:
    """Provide the values, with the types that the tools declare, until the command ends."""
    needed = {name: each for tool in tools for name, each in tool._parameters.provided.items()}
    values = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals or name not in needed:
            expected = ", ".join(f"{each}=..." for each in needed) or "nothing"
            raise InputError(f"Can't use --provide {name[:40]!r}. The tools need {expected}.")
        try:
            values[name] = pydantic.TypeAdapter(needed[name].annotation).validate_python(text)
        except (pydantic.ValidationError, pydantic.PydanticUserError):
            raise InputError(f"The value of --provide {name} doesn't fit its type.") from None
    command.with_resource(provide(**values))


def open_program(
    file: Path,
    tools: Path | None,
    evaluator: str | None,
    pattern: Path | None,
    embedder: str | None,
) -> Any:
    if pattern:
        run_file(str(pattern))
    check = function_in_file(evaluator) if evaluator else None
    return load(file, tools=tools_in_file(tools), evaluator=check, embedder=open_embedder(embedder))


def open_embedder(name: str | None) -> dspy.Embedder | None:
    return None if name is None else local_embedder(name)


def open_model(name: str | None, base_url: str | None, program: Any = None) -> dspy.LM:
    """The model asked for, or else the one that the program was compiled for."""
    if name is None:
        report = report_of(program) if program is not None else None
        if report and not (report.embedded or base_url):
            raise InputError(
                f"The program was compiled on a server, for {', '.join(report.models)}. "
                "Give its --base-url, or name a model to run here with --model."
            )
        if report and len(report.models) == 1:
            name = report.models[0]
            tell(f"Using {name}, which the program was compiled for.")
        elif base_url:
            raise InputError("Name the server's model with --model.")
        else:
            name = DEFAULT_MODEL
            tell(f"Using {name} in this process. Choose another with --model.")
    return connect(name, base_url=base_url) if base_url else local(name)


def model_for(program: Any, name: str | None, base_url: str | None) -> dspy.LM | None:
    """None for a classifier that never asks a model, so that it needs no server or download."""
    policy = program.policy.value if type(program) is Classifier else None
    return None if policy and not policy.ask_below else open_model(name, base_url, program)


def metric_named(name: str) -> Any:
    if (known := name.replace("-", "_")) in metrics.__all__:
        return getattr(metrics, known)
    if ".py:" in name:
        return function_in_file(name)
    choices = ", ".join(metrics.__all__).replace("_", "-")
    raise InputError(f"There is no metric {name!r}. Choose from {choices}, or give FILE.py:NAME.")


def default_metric(signature: type[dspy.Signature]) -> str:
    numbers = all(field.annotation in (int, float) for field in signature.output_fields.values())
    return "numeric" if numbers else "exact-match"
