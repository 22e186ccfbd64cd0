"""`stratagem compile`."""

import ast
import inspect
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import dspy
import typer

from stratagem.artifact.saving import save
from stratagem.cli import options
from stratagem.cli.output import show, tell
from stratagem.cli.user_code import function_in_file, pattern_from, tools_in_file
from stratagem.data.labels import closed_set
from stratagem.data.reading import read_examples
from stratagem.data.splitting import split
from stratagem.optimizers.demo_search import DEFAULT_CALLS, DemoSearch
from stratagem.runtime.budget import Budget
from stratagem.runtime.errors import InputError
from stratagem.runtime.task import as_signature

_LABELS_NAMED = 12


def compile_command(
    data: options.DataFile,
    signature: Annotated[str, typer.Option(help='The task\'s fields, as in "text -> label".')],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the program.")],
    model: options.ModelName = None,
    base_url: options.BaseUrl = None,
    pattern: Annotated[
        str | None,
        typer.Option(
            help="A pattern's name, or FILE.py with your own. By default few-shot, or with tools "
            "react."
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="An option of the pattern, as JSON."),
    ] = None,
    tools: options.ToolsFile = None,
    evaluator: options.EvaluatorName = None,
    instructions: Annotated[str | None, typer.Option(help="The task, in a sentence.")] = None,
    metric: options.MetricName = None,
    max_calls: Annotated[
        int | None,
        typer.Option(min=1, help=f"The most requests to the model. By default {DEFAULT_CALLS}."),
    ] = None,
    test: Annotated[
        Path | None, typer.Option(help="Examples to report on, in place of a part of DATA.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the split and the search.")] = 0,
    concurrency: options.Concurrency = None,
    as_json: options.AsJson = False,
) -> None:
    """Search for the best demos, report a held-out score, and write the program."""
    # All that can be wrong with the input is found before a model is loaded or paid.
    task = as_signature(signature)
    files = [data, test] if test else [data]
    code = [Path(name.rpartition(":")[0] or name) for name in (metric, evaluator, pattern) if name]
    _check_output(output, [*files, *filter(None, [tools]), *code])
    task = _with_label_sets(task, _untyped_outputs(signature), files)
    if instructions:
        task = task.with_instructions(instructions)
    trainset = read_examples(data, task)
    testset = read_examples(test, task) if test else None
    split(trainset, None, testset, seed=seed)
    given = _settings(settings or [])
    given |= {"tools": tools_in_file(tools)} if tools else {}
    given |= {"evaluator": function_in_file(evaluator)} if evaluator else {}
    student = _student(pattern_from(pattern or ("react" if tools else "few-shot")), task, given)
    search = DemoSearch(
        options.metric_named(metric or options.default_metric(task)),
        budget=Budget(calls=max_calls or DEFAULT_CALLS),
        seed=seed,
        concurrency=concurrency,
        progress=True,
    )
    if max_calls is None:
        tell(f"Spending at most {DEFAULT_CALLS} calls. Change that with --max-calls.")

    with dspy.context(lm=options.open_model(model, base_url)):
        program = search.compile(student, trainset=trainset, testset=testset)
    save(program, output)
    summary = {"artifact": str(output), "report": search.report}
    show(f"{search.report}\nWrote {output}.", summary, as_json=as_json)


def _settings(pairs: list[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"Can't use --set {pair[:40]!r}. Write it as in --set max_steps=4.")
        try:
            settings[name] = json.loads(text)
        except ValueError:
            settings[name] = text
    return settings


def _student(pattern: Any, task: type[dspy.Signature], given: dict[str, Any]) -> Any:
    parameters = inspect.signature(pattern.__init__).parameters.values()
    taken = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    if (unknown := given.keys() - set(taken)) and all(p.kind != p.VAR_KEYWORD for p in parameters):
        raise InputError(
            f"{pattern.pattern_name} takes no {min(unknown)}. Leave that out, or choose another "
            f"--pattern. Its options are: {', '.join(taken)}."
        )
    try:
        return pattern(task, **given)
    except TypeError as error:
        raise InputError(f"Can't make {pattern.pattern_name}: {error}. Check --set.") from None


def _check_output(output: Path, inputs: list[Path]) -> None:
    if output.is_dir():
        raise InputError(f"{output} is a folder. Give -o a file's name, such as program.json.")
    if output.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"{output} is one of your inputs. Give -o another name.")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise InputError(f"Can't write in {output.parent}. Create it, or give -o another path.")


def _untyped_outputs(signature: str) -> list[str]:
    """DSPy reads `label` and `label: str` alike, so look at what was written."""
    try:
        function: Any = ast.parse(f"def f({signature.partition('->')[2]}): pass").body[0]
    except SyntaxError:
        return []
    return [argument.arg for argument in function.args.args if argument.annotation is None]


def _with_label_sets(
    task: type[dspy.Signature], untyped: list[str], files: list[Path]
) -> type[dspy.Signature]:
    examples = (
        [example for file in files for example in read_examples(file, task)] if untyped else []
    )
    for name in untyped:
        if labels := closed_set([example[name].strip() for example in examples]):
            task = task.with_updated_fields(name, type_=Literal[tuple(labels)])
            listed = ", ".join(labels[:_LABELS_NAMED]) + (", ..." * (len(labels) > _LABELS_NAMED))
            tell(
                f"Treating {name!r} as a closed set of {len(labels)} labels: {listed}. "
                f"For free text, write '{name}: str'."
            )
    return task
