"""`stratagem inspect`."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from stratagem.artifact.format import Artifact, RoleSpec, damaged, read_artifact
from stratagem.artifact.signatures import type_in_words
from stratagem.cli import options
from stratagem.cli.output import show
from stratagem.runtime.core.parts import ROOT
from stratagem.runtime.lm.adapter.names import DEFAULT_ADAPTER

MAX_STATE_LENGTH = 1000  # A logistic regression's weights would fill the screen.


def inspect_command(
    file: options.ArtifactFile,
    demos: Annotated[bool, typer.Option("--demos", help="List the demos too.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show what a compiled program holds, and how it scored. No model is needed."""
    artifact = read_artifact(file)
    try:
        text = "\n".join(_lines(artifact, demos))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(file, f"a field's type can't be read ({error})") from None
    show(text, artifact, as_json=as_json)


def _lines(artifact: Artifact, demos: bool) -> Iterator[str]:
    for path, module in artifact.modules.items():
        if path == ROOT or module.settings:
            place = "" if path == ROOT else f" at {path}"
            yield f"Module{place}: {module.name} {json.dumps(module.settings)}".removesuffix(" {}")
    if artifact.adapter not in (None, DEFAULT_ADAPTER):
        yield f"Adapter: {artifact.adapter}"
    for path, pattern in artifact.patterns.items():
        place = "" if path == ROOT else f" at {path}"
        settings = (
            f" {json.dumps(pattern.settings, ensure_ascii=False)}" if pattern.settings else ""
        )
        yield f"Pattern{place}: {pattern.name or 'your own'}{settings}"
        for tool in pattern.tools:
            kind = "read-only" if tool.read_only else "undeclared"
            mark = f" ({'side effects' if tool.side_effects else kind})"
            mark += " (needs approval)" if tool.approval else ""
            yield f"  tool {tool.name}{mark}: {tool.description}"
        if pattern.budget:
            limits = (f"{k}={v}" for k, v in vars(pattern.budget).items() if v is not None)
            yield f"  budget: {', '.join(limits)}"
        if pattern.needs:
            yield f"  needs: {', '.join(pattern.needs)}"
    for path, state in artifact.state.items():
        yield f"Tuned state: {path}"
        for name, value in state.items() if isinstance(state, dict) else [("value", state)]:
            text = json.dumps(value, ensure_ascii=False)
            shown = text if len(text) <= MAX_STATE_LENGTH else f"({len(text):,} characters)"
            yield f"  {name}: {shown}"
    for path, role in artifact.roles.items():
        yield f"Role: {path}"
        yield from (f"  {line}" for line in _role(role, demos))
    if artifact.left_out:
        yield f"Not in the file: {', '.join(artifact.left_out)}"
    yield str(artifact.report or "No search has scored this program.")


def _role(role: RoleSpec, demos: bool) -> Iterator[str]:
    signature = role.signature
    if signature.instructions:
        yield f"instructions: {signature.instructions}"
    for kind, fields in (("input", signature.inputs), ("output", signature.outputs)):
        for name in fields:
            yield f"{kind} {name}: {type_in_words(signature, name)}".replace("\n", "\n    ")
    if role.reply_form != "json":
        yield f"reply form: {role.reply_form}"
    if role.own_model:
        yield f"own model: {role.own_model}"
    if role.needs_embedder:
        yield f"embedder: {role.embedder or 'your own, to be given at load'}"
    which = "that together cover the input's words" if role.covering else "nearest"
    shown = f", of which a prompt shows the {role.nearest} {which}" if role.nearest else ""
    yield f"demos: {len(role.demos)}{shown}"
    if role.nearest and role.shortlist:
        yield "shortlist: the answer must be the label of a demo that is shown"
    for demo in role.demos if demos else ():
        yield f"  {json.dumps(demo, ensure_ascii=False)}"
