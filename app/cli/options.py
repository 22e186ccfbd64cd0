"""Options that several commands share, and what they stand for."""

import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Annotated, Any

import dspy
import typer

from stratagem.cli.output import tell
from stratagem.optimizers import metrics
from stratagem.optimizers.report import report_of
from stratagem.runtime.errors import InputError
from stratagem.runtime.models.connect import connect
from stratagem.runtime.models.local import DEFAULT_MODEL, local
from stratagem.runtime.tools.calculator import calculator
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox

ArtifactFile = Annotated[Path, typer.Argument(metavar="FILE", help="A compiled program.")]
DataFile = Annotated[
    Path, typer.Argument(metavar="DATA", help="Labelled examples, as CSV or JSON Lines.")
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
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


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


def tools_in_file(file: Path | None) -> list[Any]:
    if file is None:
        return []
    names = run_file(str(file))
    public = [value for name, value in names.items() if name[0] != "_" and name != "main"]
    # A function that a Tool wraps is offered only as that Tool, with its side effects marked.
    wrapped = [value._function for value in public if isinstance(value, Tool)]
    tools = names.get("tools") or [
        value
        for value in public
        if isinstance(value, Tool)
        or value is calculator
        or (
            inspect.isfunction(value)
            and value.__module__ == names["__name__"]
            and value not in wrapped
        )
    ]
    if not tools:
        raise InputError(f"{file} defines no tool. Define functions in it, or a list `tools`.")
    found = list(Toolbox(tools))
    tell(f"Tools: {', '.join(tool.name for tool in found)}.")
    return found


def function_in_file(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    function = run_file(file).get(name)
    if not callable(function):
        raise InputError(f"{file} defines no function {name!r}. Write it as FILE.py:NAME.")
    return function


def run_file(file: str) -> dict[str, Any]:
    """Run a Python file that the user named on the command line."""
    spec = importlib.util.spec_from_file_location(f"_user_{Path(file).stem}", file)
    if spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python file. Give one whose name ends in .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(file).absolute().parent))  # It may import the files beside it.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"Can't run {file}: {type(error).__name__}: {error}") from None
    return vars(module)
