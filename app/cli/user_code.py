"""Tools, functions and patterns from the Python files that the user names on the command line."""

import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import dspy

from stratagem.cli.output import tell
from stratagem.runtime.authoring.registry import pattern_named
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.task import as_signature
from stratagem.runtime.tools.builtin import calculator, python
from stratagem.runtime.tools.declarations import is_declared_read_only
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox


def pattern_from(reference: str) -> Any:
    """Return the pattern of this name, or the one named pattern that this file defines."""
    if not reference.endswith(".py"):
        return pattern_named(reference)
    names = run_file(reference)
    defined = {
        value
        for value in names.values()
        if isinstance(value, type)
        and getattr(value, "pattern_name", None)
        and value.__module__ == names["__name__"]
    }
    if len(defined) != 1:
        raise InputError(
            f"{reference} defines {len(defined)} named patterns. It must define one, "
            "as in: class Debate(Pattern, name='debate')."
        )
    return defined.pop()


def tools_in_file(file: Path | None) -> list[Any]:
    if file is None:
        return []
    names = run_file(str(file))
    public = [value for name, value in names.items() if name[0] != "_" and name != "main"]
    # A function that is wrapped to declare its kind is offered only with that declaration.
    wrapped = {id(inner) for value in public if _is_declared(value) for inner in _wrapped_by(value)}
    tools = names.get("tools") or [
        value
        for value in public
        if id(value) not in wrapped
        and (
            _is_declared(value)
            or value is calculator
            or value is python
            or (inspect.isfunction(value) and value.__module__ == names["__name__"])
        )
    ]
    if not tools:
        raise InputError(f"{file} defines no tool. Define functions in it, or a list `tools`.")
    found = list(Toolbox(tools))
    tell(f"Tools: {', '.join(tool.name for tool in found)}.")
    return found


def _is_declared(value: Any) -> bool:
    function = value.func if isinstance(value, dspy.Tool) else value
    return isinstance(value, Tool) or (
        is_declared_read_only(function) and not isinstance(value, type)
    )


def _wrapped_by(value: Any) -> Iterator[Any]:
    """Yield what a tool or a decorated function calls, from the outside in."""
    if isinstance(value, Tool):
        inner = value._module if value.function is None else value.function
    else:
        inner = value.func if isinstance(value, dspy.Tool) else getattr(value, "__wrapped__", None)
    if inner is not None:
        yield inner
        yield from _wrapped_by(inner)


def signature_from(written: str) -> Any:
    """Parse a signature's text, or load its class from FILE.py:NAME."""
    if "->" in written or ".py" not in written:
        return as_signature(written)
    file, _, name = written.rpartition(":")
    found = run_file(file).get(name) if file else None
    if not isinstance(found, dspy.SignatureMeta):
        raise InputError(f"{written} is no dspy.Signature. Write it as FILE.py:ClassName.")
    return as_signature(found)


def program_from(reference: str, signature: str | None) -> dspy.Module:
    """Return the module at FILE.py:NAME, which may also be a class or a function that makes it."""
    file, _, name = reference.rpartition(":")
    found = run_file(file).get(name) if file.endswith(".py") else None
    if not callable(found):
        raise InputError(f"{reference} is no dspy.Module. Write it as FILE.py:NAME.")
    try:
        program = found.deepcopy() if isinstance(found, dspy.Module) else found()
    except Exception as error:
        raise InputError(
            f"Can't call {name}(): {error!r}. Name an instance, or a function that returns one."
        ) from None
    if not isinstance(program, dspy.Module):
        raise InputError(f"{name}() returns a {type(program).__name__}. Return a dspy.Module.")
    if signature and not isinstance(getattr(program, "signature", None), dspy.SignatureMeta):
        program.signature = signature_from(signature)
    elif signature and signature_from(signature).fields.keys() != program.signature.fields.keys():
        raise InputError(f"{name} does {program.signature.signature!r}. Leave --signature out.")
    return program


def function_in_file(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    function = run_file(file).get(name)
    if not callable(function):
        raise InputError(f"{file} defines no function {name!r}. Write it as FILE.py:NAME.")
    return function


def run_file(file: str) -> dict[str, Any]:
    """Run a Python file that the user named on the command line.

    It is run once, so that a signature and a metric from one file have the same classes.
    """
    path = Path(file).absolute()
    return _run(file, path, path.read_bytes() if path.is_file() else None)


def source_digests(file: str | Path) -> list[str]:
    """Hash a Python file that was run, and the modules beside it that have been imported."""
    path = Path(file).absolute()
    sources = {path}
    for name, module in list(sys.modules.items()):
        home = path.parent / name.partition(".")[0]
        source = Path(inspect.getattr_static(module, "__file__", None) or "")
        if source.is_relative_to(home) or str(source) == f"{home}.py":
            sources.add(source)
    return sorted(
        hashlib.sha256(each.read_bytes()).hexdigest() for each in sources if each.is_file()
    )


@functools.cache
def _run(file: str, path: Path, content: bytes | None) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"_user_{Path(file).stem}", file)
    if spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python file. Give one whose name ends in .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import the files beside it.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"Can't run {file}: {type(error).__name__}: {error}") from None
    cloudpickle.register_pickle_by_value(module)  # A cluster's workers can't import it.
    return vars(module)
