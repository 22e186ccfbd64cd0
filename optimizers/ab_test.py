"""Comparing two programs on the same examples."""

import functools
import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.data.splitting import input_key
from stratagem.optimizers import statistics
from stratagem.optimizers.evaluation import Evaluation, evaluate, flat_rows
from stratagem.optimizers.outcome import (
    Metric,
    Outcome,
    check_metric,
    check_side_effects,
    checked_examples,
    models_of,
)
from stratagem.optimizers.report import in_dollars
from stratagem.runtime.authoring.tuned import Tuned
from stratagem.runtime.budget import Budget, spending
from stratagem.runtime.core.calling import call_blocking
from stratagem.runtime.core.display import brief, rows_table, tag, view
from stratagem.runtime.core.errors import InputError, StratagemError
from stratagem.runtime.core.parts import parts_of, roles_of
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.recorder import task_outputs
from stratagem.runtime.core.text import readable
from stratagem.runtime.tools.tool import tools_within

logger = logging.getLogger(__name__)

MAX_ROWS_PRINTED = 20


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two programs' evaluations on the same examples.

    Attributes:
        difference: B's score less A's, over the examples that were measured for both.
        numbers: The position of each of the examples among those given, from 1.
    """

    a: Evaluation
    b: Evaluation
    difference: statistics.Gain
    numbers: tuple[int, ...]

    @property
    def is_worse(self) -> bool:
        """True if B is worse than A beyond noise."""
        gain = self.difference
        # Where every example moves by the same amount there is no interval, and no doubt either.
        return gain.mean < 0 and (not gain.within_noise if gain.interval else gain.n > 1)

    def rows(self) -> list[dict[str, Any]]:
        """Return a flat dict for each example, as `Evaluation.rows` does for each side.

        A side's keys start with `a_` or `b_`. `change` is `better`, `worse`, `changed` (another
        answer of the same score), `same` or `unmeasured`.
        """
        rows = flat_rows({"a_": self.a, "b_": self.b})
        for row, (number, a, b) in zip(rows, self._pairs(), strict=True):
            row.update(example=number, change=_change(a, b))
        return rows

    def changed(self) -> list[dict[str, Any]]:
        """Return the examples whose answer or score changed, the worst change first."""
        found: list[dict[str, Any]] = [
            {
                "example": number,
                "inputs": dict(a.example.inputs()),
                "expected": dict(a.example.labels()),
                "a": {"score": a.score, "outputs": _answer(a)},
                "b": {"score": b.score, "outputs": _answer(b)},
            }
            for number, a, b in self._pairs()
            if _change(a, b) not in ("same", "unmeasured")
        ]
        return sorted(found, key=lambda row: row["b"]["score"] - row["a"]["score"])

    def __repr__(self) -> str:
        return f"Comparison(B - A: {self.difference})"

    def __str__(self) -> str:
        changed = self.changed()
        lines = [*self._scores()]
        lines.append(f"{len(changed)} answers changed{', the worst first:' if changed else '.'}")
        for row in changed[:MAX_ROWS_PRINTED]:
            lines.append(f"  Example {row['example']}: {_cell(row['inputs'])}")
            lines.append(f"    expected  {_cell(row['expected'])}")
            for name in "ab":
                side = row[name]
                lines.append(f"    {name.upper()}: {side['score']:<6.2g} {_cell(side['outputs'])}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [
            {"example": row["example"]}
            | {name: _cell(row[name]) for name in ("inputs", "expected")}
            | {name.upper(): _cell(row[name]["outputs"]) for name in "ab"}
            | {"B - A": row["b"]["score"] - row["a"]["score"]}
            for row in self.changed()
        ]
        lines = [*map(str.strip, self._scores()), f"{len(rows)} answers changed."]
        return view(tag("p", "\n".join(lines)), rows_table(rows, list(rows[0])) if rows else "")

    def _scores(self) -> Iterator[str]:
        for name, evaluation in (("A", self.a), ("B", self.b)):
            side = side_summary(evaluation)
            cost = f"{side['calls_per_input']:g} calls and {side['tokens_per_input']:,.0f} tokens"
            dollars = side["dollars_per_thousand"]
            thousand = f", {in_dollars(dollars)} a thousand" if dollars else ""
            yield f"  {name}      {evaluation.score}; {cost} an input{thousand}"
        yield f"  B - A  {self.difference}"

    def _pairs(self) -> Iterator[tuple[int, Outcome, Outcome]]:
        return zip(self.numbers, self.a.outcomes, self.b.outcomes, strict=True)


def compare(
    a: dspy.Module,
    b: dspy.Module,
    examples: Iterable[dspy.Example],
    *,
    metric: Metric,
    models: Sequence[dspy.BaseLM | None] = (None, None),
    budget: Budget | None = None,
    concurrency: int | None = None,
    progress: bool = False,
    executor: Any = None,
    allow_side_effects: bool = False,
) -> Comparison:
    """Score two programs on the same examples, less those that are demos of either.

    The other arguments are those of `evaluate`.

    Args:
        models: A's model and B's, in place of the configured one. A role's own model still holds.
            A metric that asks a model uses the configured one for both sides, or else A's.
        budget: For each side.
    """
    is_pair = isinstance(models, Sequence) and len(models) == 2
    if not (is_pair and all(isinstance(lm, dspy.BaseLM | None) for lm in models)):
        raise InputError("models takes one model for each side, as in models=(cheap, strong).")
    for program in (a, b):  # Both are checked before either is paid for.
        models_of(program)
        check_side_effects(tools_within(program), allow_side_effects)
    checked = checked_examples(examples, "examples")
    numbers = held_out([a, b], checked)
    kept = [checked[number - 1] for number in numbers]
    return compare_sides(
        [
            (a, kept, {"lm": models[0] or dspy.settings.lm}),
            (b, kept, {"lm": models[1] or dspy.settings.lm}),
        ],
        numbers,
        metric,
        budget=budget,
        concurrency=concurrency,
        progress=progress,
        executor=executor,
        allow_side_effects=allow_side_effects,
    )


def compare_sides(
    sides: Sequence[tuple[dspy.Module, list[dspy.Example], Mapping[str, Any]]],
    numbers: Sequence[int],
    metric: Metric,
    **options: Any,
) -> Comparison:
    """Evaluate each side's program on its copy of the examples, under its DSPy settings."""
    check_metric(metric)
    if any(settings != sides[0][2] for _, _, settings in sides):
        metric = _pinned(metric, dspy.settings.lm or sides[0][2]["lm"], dspy.settings.adapter)
    results = []
    for program, examples, settings in sides:
        with dspy.context(**settings):
            results.append(evaluate(program, examples, metric=metric, **options))
    a, b = results
    try:
        gain = statistics.compare(*([each.score for each in side.outcomes] for side in results))
    except ValueError as error:
        raise StratagemError(str(error)) from None
    return Comparison(a, b, gain, tuple(numbers))


def _pinned(metric: Metric, lm: dspy.BaseLM | None, adapter: dspy.Adapter | None) -> Metric:
    """Return the metric with fixed settings, so that each side doesn't judge itself."""

    @functools.wraps(metric, updated=())
    async def pinned(*arguments: Any) -> Any:
        with dspy.context(lm=lm, adapter=adapter), spending():
            verdict = await call_blocking(lambda: metric(*arguments))
            return await verdict if inspect.isawaitable(verdict) else verdict

    return pinned


def held_out(programs: Sequence[dspy.Module], examples: Sequence[dspy.Example]) -> list[int]:
    """Return the numbers, from 1, of the examples that are no program's own demos.

    `evaluate` leaves an example out of its own nearest demos, but not out of a fitted model.
    """
    names = list(examples[0].inputs().keys())
    roles = [
        role
        for program in programs
        for role in roles_of(program).values()
        if not getattr(role, "nearest", None) or parts_of(program, Tuned)
    ]
    demos = {input_key(demo, names) for role in roles for demo in role.demos}
    numbers = [n for n, each in enumerate(examples, 1) if input_key(each, names) not in demos]
    if excluded := len(examples) - len(numbers):
        cause = f"{excluded} of these examples are the program's own demos"
        if not numbers:
            raise InputError(f"All {cause}. Give examples that it was not compiled from.")
        logger.warning("%s, and are not scored.", cause)
    return numbers


def side_summary(evaluation: Evaluation) -> dict[str, Any]:
    """Return the score, and what a measured example costs without the cache."""
    measured = [each for each in evaluation.outcomes if each.score is not None]
    usage, count = sum((each.uncached for each in measured), Usage()), len(measured)
    return {
        "score": evaluation.score,
        "calls_per_input": round(usage.calls / count, 2),
        "tokens_per_input": round(usage.tokens / count, 1),
        "dollars_per_thousand": None if usage.cost is None else 1000 * usage.cost / count,
    }


def _answer(outcome: Outcome) -> dict[str, Any] | None:
    """Return the labelled outputs, without others such as the reasoning."""
    outputs = outcome.outputs
    return None if outputs is None else task_outputs(outputs, outcome.example.labels().keys())


def _change(a: Outcome, b: Outcome) -> str:
    if a.score is None or b.score is None:
        return "unmeasured"
    if a.score != b.score:
        return "better" if b.score > a.score else "worse"
    return "same" if readable(_answer(a)) == readable(_answer(b)) else "changed"


def _cell(values: dict[str, Any] | None) -> str:
    return brief("(no answer)" if values is None else readable(dspy.Example(values)), 100)
