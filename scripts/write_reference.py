"""Write the reference's pages from the docstrings and the commands' help.

A page lists its entries as `<!-- path: member, member -->`. All below the first is written anew.
"""

import argparse
import importlib
import re
import sys
from pathlib import Path

import griffe
import typer

from stratagem.cli.app import app

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
ENTRY = re.compile(r"^<!-- (stratagem[\w.]*)(?:: (.*))? -->$", re.MULTILINE)
WIDTH = 80
Kind = griffe.ParameterKind


def signature(name, function, inherited=()):
    """Format a function's public parameters. An ellipsis stands for the inherited ones."""
    parts, previous = [], None
    for each in function.parameters:
        if each.name in ("self", "cls") or each.name.startswith("_"):
            continue
        if each.kind is Kind.keyword_only and previous not in (each.kind, Kind.var_positional):
            parts.append("*")
        stars = {Kind.var_positional: "*", Kind.var_keyword: "**"}.get(previous := each.kind, "")
        if each.name in inherited and each.kind is Kind.keyword_only:
            parts += [] if "..." in parts else ["..."]
            continue
        annotation = f": {each.annotation}" if each.annotation else ""
        default = f" = {value_of(each)}" if each.default and not stars else ""
        parts.append(f"{stars}{each.name}{annotation}{default}")
    start = f"{'async ' * ('async' in function.labels)}{name}("
    end = f") -> {function.returns}" if str(function.returns) != "None" else ")"
    if len(line := f"{start}{', '.join(parts)}{end}") > WIDTH:
        line = "\n".join([start, *(f"    {part}," for part in parts), end])
    return f"```py\n{line}\n```"


def value_of(parameter):
    """Return its default, with a named constant replaced by its value."""
    if isinstance(default := parameter.default, griffe.ExprName) and default.name.isupper():
        module = importlib.import_module(default.parent.module.path)
        return repr(getattr(module, default.name))
    return default


def prose(docstring):
    """Yield a docstring's sections as Markdown."""
    options = {"warn_missing_types": False, "warn_unknown_params": False}
    for section in docstring.parse("google", **options) if docstring else ():
        if isinstance(section.value, str):
            yield section.value
            continue
        if section.kind.value != "parameters":
            yield f"{section.kind.value.capitalize()}:"
        yield "\n".join(
            f"- `{getattr(item, 'name', None) or item.annotation}`: "
            + " ".join(item.description.split())
            for item in section.value
        )


def entry(found, name, level):
    yield f"{'#' * level} `{name}`"
    constructor = found.all_members.get("__init__") if found.is_class else None
    if function := found if found.is_function else constructor:
        inherited = found.inherited_members if "dataclass" in found.labels else ()
        yield signature(name.rpartition(".")[2], function, inherited)
    elif found.is_attribute and found.annotation:
        yield f"Of type `{found.annotation}`."
    yield from prose(found.docstring)
    if constructor and not constructor.inherited:
        yield from prose(constructor.docstring)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"## `stratagem {name}`"
        yield command.help
        yield "\n".join(["| Name | What it is |", "| --- | --- |", *map(row, command.params)])


def row(option):
    is_flag = option.opts[0].startswith("-")
    name = f"{', '.join(option.opts)} {option.metavar or ''}" if is_flag else option.name.upper()
    default = "" if option.default in (None, False, "") else f" By default `{option.default}`."
    return f"| `{name.strip()}` | {option.help}{' Required.' if option.required else default} |"


def rewritten(page, package):
    blocks = [ENTRY.split(page)[0].rstrip()]
    for match in ENTRY.finditer(page):
        blocks.append(match[0])
        if match[1] == "stratagem.cli":
            blocks += commands()
            continue
        found, name = package[match[1].removeprefix("stratagem.")], match[1].rpartition(".")[2]
        blocks += entry(found, name, 2)
        for member in match[2].split(", ") if match[2] else ():
            blocks += entry(found.all_members[member], f"{name}.{member}", 3)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--check", action="store_true", help="only fail if a page is out of date")
    only_check, package = flags.parse_args().check, griffe.load("stratagem")
    for path in sorted(FOLDER.glob("*.md")):
        if (new := rewritten(old := path.read_text("utf-8"), package)) != old and only_check:
            sys.exit(f"{path.name} is out of date. Run `make reference`.")
        path.write_text(new, "utf-8")
