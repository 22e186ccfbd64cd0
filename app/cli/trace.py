"""Drawing a run in the terminal, step by step."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from rich.console import Console
from rich.text import Text

from stratagem.cli.output import printable
from stratagem.runtime.core.record import (
    CodeStep,
    ModelStep,
    Node,
    PlanRecord,
    RunRecord,
    Step,
    ToolStep,
    TreeRecord,
    Verdict,
)
from stratagem.runtime.core.text import shorten, text_of
from stratagem.runtime.tools.plan_validation import cited, needed

MAX_LINE_LENGTH = 400
_MARKS = {"done": "✓", "failed": "✗", "skipped": "-"}


def print_step(step: Step) -> None:
    indent = "│ " * len(step.within)
    style = "red" if getattr(step, "error", None) else "bold cyan"
    tree = _tree(step.root, "") if isinstance(step, TreeRecord) else ()
    details = (f"\n{indent}│   {line}" for line in (*map(_line, _details(step)), *tree))
    _print(Text.assemble(indent, (f"● {_line(step.role)}", style), (_cost(step), "dim"), *details))


def print_summary(run: RunRecord) -> None:
    spent = f"{run.usage.calls} calls, {run.usage.tokens:,} tokens, {run.seconds:.1f} s"
    _print(Text(f"└ {run.stop_reason}: {spent}", "bold"))


def _print(text: Text) -> None:
    Console(stderr=True, soft_wrap=True).print(text)


def _cost(step: Step) -> str:
    if isinstance(step, ToolStep):
        return f"  tool, {step.seconds:.2f} s"
    return f"  {step.usage.tokens:,} tokens" if step.usage.tokens else ""


def _details(step: Step) -> Iterator[str]:
    if isinstance(step, ToolStep):
        yield f"{text_of(step.args)} → {step.observation}"
    elif isinstance(step, CodeStep):
        yield from step.observation.splitlines()
    elif isinstance(step, PlanRecord):
        for item in step.evidence:
            sources = ", ".join(map(str, needed(item.step, cited(item.step))))
            name = f"{item.step.id} {item.step.tool}" + (f" ← {sources}" if sources else "")
            yield f"{_MARKS[item.status]} {name}: {item.text}"
    elif isinstance(step, ModelStep):
        yield from _pairs(step.outputs or {"error": step.error})
    elif isinstance(step, Verdict):
        gold = ", with the gold answer in view" if step.saw_gold else ""
        yield f"{'passed' if step.passed else 'not passed'}, score {step.score:.3g}{gold}"
        yield from step.feedback.splitlines()
    elif not isinstance(step, TreeRecord):
        common = {field.name for field in fields(Step)}
        yield from _pairs({k: v for k, v in vars(step).items() if k not in common})


def _tree(parent: Node, margin: str) -> Iterator[str]:
    """Yield the lines of a search tree. A star marks the path to the answer."""
    for node in parent.children:
        branch, below = ("└─", "   ") if node is parent.children[-1] else ("├─", "│  ")
        results = "".join(f" → {call.observation}" for call in node.calls)
        figures = f"value {node.value:.2f}, visits {node.visits}"
        mark = "★" if node.chosen else "─"
        yield f"{margin}{branch}{mark} [{figures}] {_line(node.action + results)}"
        yield from _tree(node, margin + below)


def _pairs(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, list | tuple) and len(value) > 1:
            yield f"{name}:"
            yield from (f"- {text_of(item)}" for item in value)
        elif value is not None:
            yield f"{name}: {text_of(value)}"


def _line(text: str) -> str:
    return printable(shorten(" ".join(text.split()), MAX_LINE_LENGTH))
