"""The page's list of examples, each of which opens to its steps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from stratagem.optimizers.evaluation import statuses
from stratagem.optimizers.outcome import Outcome
from stratagem.runtime.core.display import Html, brief, pairs_table, run_tree, tag
from stratagem.runtime.core.recorder import task_outputs
from stratagem.runtime.core.text import shorten, text_of

MAX_EXAMPLES = 5000
MAX_FIELD_LENGTH = 20_000
# Once the page holds this many characters of prompts, a long message that recurs becomes a link.
MAX_INLINE_CHARACTERS = 3_000_000
MIN_LINKED_LENGTH = 200
NO_ANSWER = "(no answer)"
FILTERS = {
    "wrong": "Wrong",
    "unmeasured": "Not measured",
    "worse": "Worse in B",
    "better": "Better in B",
    "changed": "Other answer, same score",
}


class ExampleList:
    """What `examples.html` shows. Beyond `MAX_EXAMPLES`, right answers are left out first.

    Args:
        sides: Each program's outcomes, by its column's title.
        numbers: Each example's number, if that isn't its position.
        changes: In a comparison, each example's `change`.
    """

    def __init__(
        self,
        sides: Mapping[str, Sequence[Outcome]],
        numbers: Sequence[int] = (),
        changes: Sequence[str] = (),
    ) -> None:
        columns = [*map(statuses, sides.values()), *filter(None, [changes])]
        kinds = [set(each) for each in zip(*columns, strict=True)]
        numbers = numbers or range(1, len(kinds) + 1)
        self.titles, self.total = list(sides), len(kinds)
        self.linked: dict[str, int] = {}
        self._seen, self._size = set[str](), 0
        ranked = sorted(range(self.total), key=lambda at: not kinds[at] & FILTERS.keys())
        shown = sorted(ranked[:MAX_EXAMPLES])
        counts = Counter(kind for at in shown for kind in kinds[at])
        self.filters = [(k, name, counts[k]) for k, name in FILTERS.items() if counts[k]]
        self.rows = [
            self._row(numbers[at], kinds[at], {name: side[at] for name, side in sides.items()})
            for at in shown
        ]

    def _row(self, number: int, kinds: set[str], outcomes: dict[str, Outcome]) -> dict[str, Any]:
        example = next(iter(outcomes.values())).example
        inputs, labels = dict(example.inputs()), dict(example.labels())
        cells = [_cell(inputs), _cell(labels)]
        body = [_fields(inputs | {f"expected {name}": value for name, value in labels.items()})]
        for title, outcome in outcomes.items():
            given, error = (
                outcome.outputs,
                outcome.error and (str(outcome.error) or repr(outcome.error)),
            )
            answer = NO_ANSWER if given is None else _cell(task_outputs(given, labels))
            cells += [answer, "–" if outcome.score is None else f"{outcome.score:.3g}"]
            said = {"error": error, "feedback": outcome.feedback}
            body += [
                tag("h3", title),
                _fields(given or {}),
                _fields({k: v for k, v in said.items() if v}),
            ]
            body += [run_tree(outcome.run, self._message)] if outcome.run else []
        return {"number": number, "kinds": sorted(kinds), "cells": cells, "body": body}

    def _message(self, text: str) -> Html | str:
        is_repeat = len(text) >= MIN_LINKED_LENGTH and text in self._seen
        if is_repeat and self._size > MAX_INLINE_CHARACTERS:
            number = self.linked.setdefault(text, len(self.linked))
            return tag("a", brief(text, 80), attributes=f'href="#message-{number}"')
        self._seen.add(text)
        self._size += len(text)
        return text


def _cell(values: Mapping[str, Any]) -> str:
    return brief(" · ".join(map(text_of, values.values())))


def _fields(values: Mapping[str, Any]) -> Html:
    return pairs_table((k, shorten(text_of(v), MAX_FIELD_LENGTH)) for k, v in values.items())
