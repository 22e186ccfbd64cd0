"""HTML views for notebooks and reports. Every value is escaped unless it is `Html`."""

import dataclasses
import html
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dspy
import pydantic_core

from stratagem.runtime.core.parts import roles_of

MAX_ROWS = 10
MAX_CELL_LENGTH = 120
STYLE = """
.sg table { border-collapse: collapse; table-layout: auto; margin: .3em 0; }
.sg th, .sg td { text-align: left !important; vertical-align: top; padding: .2em .6em; }
.sg td, .sg p { white-space: pre-wrap; overflow-wrap: anywhere; }
.sg td { min-width: 7em; }
.sg details { border-left: 2px solid #8884; padding-left: .7em; margin: .2em 0; }
.sg summary { cursor: pointer; display: list-item; }
.sg small { opacity: .75; font-size: 90%; }
"""
_SHOWN_APART = ("role", "within", "usage", "seconds", "run", "requests", "media")


class Html(str):
    """Markup that is safe to insert."""

    def __html__(self) -> str:
        return self


def tag(name: str, *children: Any, attributes: str = "") -> Html:
    inner = (each if isinstance(each, Html) else html.escape(_text(each)) for each in children)
    return Html(f"<{name}{attributes and ' '}{attributes}>{''.join(inner)}</{name}>")


def view(*children: Any) -> str:
    """Return a notebook's output. The classes stop it from reading dollar signs as math."""
    classes = 'class="sg tex2jax_ignore mathjax_ignore"'
    return tag("div", tag("style", Html(STYLE)), *children, attributes=classes)


def pairs_table(pairs: Iterable[tuple[str, Any]]) -> Html:
    return tag("table", *(tag("tr", tag("th", name), tag("td", value)) for name, value in pairs))


def rows_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> Html:
    """Return a table of the first rows, with long cells truncated."""
    lines = [tag("tr", *(tag("td", brief(row[k])) for k in columns)) for row in rows[:MAX_ROWS]]
    table = tag("table", tag("tr", *(tag("th", name) for name in columns)), *lines)
    more = len(rows) - len(lines)
    return tag("div", table, tag("small", f"{more:,} more in rows()." if more else ""))


def brief(value: Any, length: int = MAX_CELL_LENGTH) -> str:
    """Return the value as one truncated line."""
    text = f"{value:.3g}" if isinstance(value, float) else " ".join(_text(value).split())
    return text if len(text) <= length else f"{text[: length - 1]}…"


def run_tree(run: Any, message: Callable[[str], Any] = str) -> Html:
    """Return a run's steps, each of which opens. `message` renders the text of each message."""
    return tag("div", *(_step(step, message) for step in run.steps))


def _step(step: Any, message: Callable[[str], Any]) -> Html:
    values = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
    figures = [f"{step.usage.tokens:,} tokens"] if step.usage.tokens else []
    figures += [f"{values['seconds']:.2f} s"] if values.get("seconds") else []
    outcome = values.get("error") or values.get("outputs") or values.get("result")
    name = f"{'✗ ' if values.get('error') else ''}{'/'.join([*step.within, step.role])}"
    summary = tag(
        "summary", tag("strong", name), f" {brief(outcome)} ", tag("small", ", ".join(figures))
    )
    pairs = [
        pair
        for request in values.get("requests", ())
        for pair in [
            *((each["role"], message(each["content"])) for each in request.messages),
            ("reply", request.reply),
        ]
    ]
    hidden = (*_SHOWN_APART, "inputs") if pairs else _SHOWN_APART  # The messages hold them.
    pairs += [(k, v) for k, v in values.items() if k not in hidden and _text(v)]
    nested = run_tree(values["run"], message) if values.get("run") else ""
    return tag("details", summary, nested, pairs_table(pairs))


def program_tree(program: dspy.Module) -> Html:
    """Return a program's predictors, each of which opens to its instructions and first demos."""

    def role(path: str, predictor: dspy.Predict) -> Html:
        fields, demos = predictor.signature, predictor.demos
        arrow = f" {', '.join(fields.input_fields)} → {', '.join(fields.output_fields)} "
        facts = [f"{len(demos):,} demos", *([predictor.lm.model] if predictor.lm else [])]
        summary = tag("summary", tag("strong", path), arrow, tag("small", ", ".join(facts)))
        shown = [("demo", brief(dict(demo))) for demo in demos[:MAX_ROWS]]
        return tag("details", summary, pairs_table([("instructions", fields.instructions), *shown]))

    return tag("div", *(role(path, each) for path, each in roles_of(program).items()))


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        data = pydantic_core.to_jsonable_python(value, fallback=str)
        return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    except (ValueError, TypeError):
        return str(value)
