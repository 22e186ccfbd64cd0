"""`stratagem status`, and what `stratagem compare` says of a shadow's runs."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import dspy
import pydantic
import typer

from stratagem.cli import options
from stratagem.cli.output import show
from stratagem.cli.scoring import metric_named, metric_of
from stratagem.data.formats import is_run_log
from stratagem.data.similarity import training_rows
from stratagem.data.splitting import independent
from stratagem.data.tables import REVIEW_CAVEAT
from stratagem.optimizers.evaluation import evaluate
from stratagem.optimizers.report import in_dollars
from stratagem.optimizers.statistics import compare, summarize
from stratagem.runtime.core.errors import StratagemError
from stratagem.runtime.core.media import from_data
from stratagem.runtime.core.task import signature_of, validator
from stratagem.runtime.core.text import answer_key, digest
from stratagem.runtime.run.program import version_of

_WRONG_ANSWERS = ("ReplyError", "BudgetExceededError", "AdapterParseError")  # Not failed requests.


def status_command(
    log: Annotated[str, typer.Argument(metavar="LOG", help="A SQLite file or postgresql:// URL.")],
    embedder: options.EmbedderName = None,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help="Exit with 1 if the latest inputs have drifted.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Summarize a log of runs by version, and test whether the inputs have drifted."""
    from stratagem.data.run_log import RunLog
    from stratagem.data.traffic import status

    with RunLog(log, create=False) as runs:
        versions = status(runs, options.open_embedder(embedder))
    lines = [line for each in versions for line in _version_lines(each)]
    show("\n".join(lines) or "The log has no runs.", {"versions": versions}, as_json=as_json)
    live = sorted((each for each in versions if not each["shadow"]), key=lambda v: v["last_run"])
    if fail_on_drift and live and live[-1]["drift"] and live[-1]["drift"]["drifted"]:
        raise StratagemError("The inputs have drifted.")


def _version_lines(summary: dict[str, Any]) -> Iterator[str]:
    last = f"{datetime.fromtimestamp(summary['last_run']):%Y-%m-%d %H:%M}"
    name = f"{'Shadow' if summary['shadow'] else 'Version'} {summary['version'] or 'unknown'}"
    yield f"{name}: {summary['runs']:,} runs, the last at {last}"
    yield f"  {_measures(summary)}"
    if summary["shadow"]:
        return
    yield f"  {summary['reviewed']:,} reviewed, of which {summary['incorrect']:,} were wrong"
    if not (drift := summary["drift"]):
        yield "  Too few distinct inputs for a test of drift."
        return
    tested = f"the last {drift['recent']} distinct inputs against {drift['reference']}"
    verdict = "The inputs have drifted" if drift["drifted"] else "No drift found"
    yield f"  {verdict}: {tested} {drift['against']}, p={drift['p_value']:.3f}."


def _measures(summary: dict[str, Any]) -> str:
    errors = ", ".join(f"{count:,} {kind}" for kind, count in summary["errors"].items())
    parts: list[Any] = [
        f"{summary['calls']:,} calls, {summary['tokens']:,} tokens",
        summary["cost"] and in_dollars(summary["cost"]),
        f"median {summary['median_seconds']:.2g} s, 95th percentile {summary['p95_seconds']:.2g} s",
        errors or "no errors",
        summary["paused"] and f"{summary['paused']:,} paused",
        summary["unsure"] is not None and f"{summary['unsure']:.0%} unsure",
    ]
    return "; ".join(filter(None, parts))


def compare_shadow(
    programs: list[Any], data: Path, metric: str | None, fail_if_worse: bool, as_json: bool
) -> bool:
    """Report on B's runs as A's shadow, with no program run. False if `data` holds none."""
    if not is_run_log(data):
        return False
    from stratagem.data.run_log import RunLog
    from stratagem.data.traffic import shadow_pairs, summarize_runs

    with RunLog(data, create=False) as log:
        if not (pairs := shadow_pairs(log, *map(version_of, programs))):
            return False
    summary: dict[str, Any] = {
        name: summarize_runs(side)
        for name, side in zip("ab", zip(*pairs, strict=True), strict=True)
    }
    lines = [f"B ran as A's shadow on {len(pairs):,} inputs."]
    lines += [f"  {name.upper()}      {_measures(summary[name])}" for name in "ab"]
    answers = [(a["outputs"], b["outputs"]) for a, b in pairs if a["outputs"] and b["outputs"]]
    if same := [float(answer_key(a) == answer_key(b)) for a, b in answers]:
        summary["agreement"] = summarize(same)
        lines.append(f"  They agree on {summary['agreement']}.")
    metric, scores = _shadow_scores(programs, pairs, metric)
    if any(None not in pair for pair in zip(*scores, strict=True)):
        gain = summary["difference"] = compare(*scores)
        summary |= {"metric": metric, "is_worse": gain.mean < 0 and not gain.within_noise}
        lines.append(f"{metric}, on the reviewed runs that neither was compiled from")
        for name, side in zip("ab", scores, strict=True):
            summary[name]["score"] = summarize(side)
            lines.append(f"  {name.upper()}      {summary[name]['score']}")
        lines += [f"  B - A  {gain}", REVIEW_CAVEAT]
    else:
        lines.append("To tell which is better, review some of these runs at /review.")
    show("\n".join(lines), summary, as_json=as_json)
    if fail_if_worse and summary.get("is_worse", True):
        raise StratagemError("B is worse beyond noise, or no reviewed run can show that it is not.")
    return True


def _shadow_scores(
    programs: list[Any], pairs: list[Any], metric: str | None
) -> tuple[str | None, list[list[float | None]]]:
    task = signature_of(programs[1])
    labelled = [pair for pair in pairs if pair[0]["label"]]
    examples = [_example(task, a["inputs"] | a["label"]) for a, _ in labelled]
    runs = {id(example): pair for example, pair in zip(examples, labelled, strict=True)}
    demos = [row for program in programs for row in training_rows(program)]
    if not (examples := independent(examples, without=demos)):
        return metric, [[], []]
    metric, scores = metric or metric_of(programs[0], examples), []
    for side in zip(*(runs[id(example)] for example in examples), strict=True):
        given = [_example(task, row["outputs"] or {}) for row in side]
        outcomes = evaluate(
            _Replay(examples, given), examples, metric=metric_named(metric)
        ).outcomes
        scores.append(
            [
                outcome.score if row["outputs"] else 0.0 if row["error"] in _WRONG_ANSWERS else None
                for row, outcome in zip(side, outcomes, strict=True)
            ]
        )
    return metric, scores


def _example(task: Any, data: dict[str, Any]) -> dspy.Example:
    """Return logged fields with their types. A label that the task lacks stays text."""
    values = from_data(data)
    for name in values.keys() & task.fields.keys():
        with suppress(pydantic.ValidationError):
            values[name] = validator(task.fields[name]).validate_python(values[name])
    return dspy.Example(values).with_inputs(*task.input_fields)


class _Replay(dspy.Module):
    """Gives logged outputs, so that `evaluate` can apply any metric to them."""

    def __init__(self, examples: list[dspy.Example], outputs: list[dspy.Example]) -> None:
        super().__init__()
        pairs = zip(examples, outputs, strict=True)
        self._outputs = {digest(dict(a.inputs())): dict(b) or dict(a.labels()) for a, b in pairs}

    def forward(self, **inputs: Any) -> dspy.Prediction:
        return dspy.Prediction(self._outputs[digest(inputs)])
