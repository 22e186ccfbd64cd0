"""Sets of demos: the space that Optuna draws them from, and changing one to suit its errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import dspy
import pydantic

from stratagem.data.splitting import Labelling
from stratagem.optimizers.outcome import Outcome
from stratagem.runtime.core.media import holds_media
from stratagem.runtime.core.task import label_set
from stratagem.runtime.core.text import text_of
from stratagem.runtime.retrieval.index import Index
from stratagem.runtime.run.nearest_demos import single_labels, text_in
from stratagem.runtime.run.role import Role

if TYPE_CHECKING:
    import optuna

MAX_DEMOS = 24  # The default.
_NEAREST, _FIXED = 8, 16  # How many demos a default shows.
_MAX_DEFAULT_SIZE = 8000  # Characters. A default of long demos shows fewer.
_MIN_SHORTLISTED_LABELS = 5
_MIN_RECALL, _RECALL_SAMPLE = 0.9, 200  # A default's shortlist must hold the right label so often.
_MANY_FIELDS = 4
_ADDED_AT_ONCE = 2
_ORDERS = ("interleaved", "by label", "by label, reversed")
_MAX_GROUPED = 12  # Grouping by label helps a small model, but hurts in a long prompt.


class Demo(NamedTuple):
    """A demo, with the label of its example or the shape of its tool trace, if it has either."""

    label: str
    example: dspy.Example


class _Pick(NamedTuple):
    label: int
    position: int


def occurrence_numbers(labels: Iterable[str]) -> list[int]:
    """Number each label's occurrences from 1. Sorting by that interleaves the labels."""
    seen, turns = Counter[str](), list[int]()
    for label in labels:
        seen[label] += 1
        turns.append(seen[label])
    return turns


@dataclass
class DemoSet:
    """A role's demos. It shows them all, or the `nearest` so many to each input.

    Attributes:
        kind: How those are chosen: "nearest", "covering" or "shortlisting". See `Role`.
    """

    demos: list[Demo]
    nearest: int | None = None
    kind: str = "nearest"

    @classmethod
    def of(cls, role: dspy.Predict, demos: list[Demo]) -> DemoSet:
        """Return these demos, shown as the role shows its own."""
        if not isinstance(role, Role):
            return cls(demos)
        kind = "covering" if role.covering else "shortlisting" if role.shortlist else "nearest"
        return cls(demos, role.nearest, kind)

    def __str__(self) -> str:
        if self.nearest:
            which = "covering" if self.kind == "covering" else "nearest"
            labels = ", and only their labels" if self.kind == "shortlisting" else ""
            return f"the {self.nearest} {which} of {len(self.demos)} demos{labels}"
        count = len(self.demos)
        return f"{count} fixed demo{'s' * (count > 1)}" if count else "no demos"

    @property
    def size(self) -> float:
        """About how many characters it adds to a prompt."""
        whole = sum(len(text_of(demo.example)) for demo in self.demos)
        return whole * min((self.nearest or 1e9) / max(len(self.demos), 1), 1)

    @property
    def shown(self) -> int:
        return min(self.nearest or len(self.demos), len(self.demos))

    def shortened(self) -> DemoSet:
        """A set with a third fewer demos in a prompt, taken evenly from the labels."""
        count = self.shown * 2 // 3
        if self.nearest and count:
            return DemoSet(self.demos, count, self.kind)
        turns = occurrence_numbers(demo.label for demo in self.demos)
        kept = sorted(range(len(self.demos)), key=turns.__getitem__)[:count]
        return DemoSet([self.demos[at] for at in sorted(kept)])

    def assign_to(self, role: dspy.Predict) -> None:
        role.demos = [demo.example.copy() for demo in self.demos]
        if isinstance(role, Role):
            role.nearest = self.nearest
            role.covering, role.shortlist = self.kind == "covering", self.kind == "shortlisting"


@dataclass
class DemoPool:
    """The demos that one role may show.

    Attributes:
        groups: The demos, by label.
        own: What the role shows in the base candidate.
        kinds: The ways in which it can choose demos for each input, the likeliest first.
        may_be_empty: Whether to try no demos at all for it.
    """

    role: str
    groups: list[list[Demo]]
    own: DemoSet
    max_demos: int
    kinds: list[str]
    may_be_empty: bool

    @property
    def demos(self) -> list[Demo]:
        return [demo for group in self.groups for demo in group]

    @property
    def forms(self) -> list[str]:
        """How many demos, and how they are chosen, in the order worth trying."""
        total, labels, limit = len(self.demos), len(self.groups), self.max_demos
        sizes = (3 * labels, 2 * labels, labels) if labels > 1 else (4, 8, limit, 2)
        counts = (_NEAREST, 2 * _NEAREST, 4) if self.own.nearest else (4, _NEAREST, 2 * _NEAREST)
        if self.own.nearest and labels == 1:  # The default has many, and so must its rival.
            sizes = (_FIXED, limit, 8, 4)
        fixed = [f"{min(size, limit, total)} fixed" for size in sizes]
        usable = [k for k in counts if k < total and k <= limit]
        chosen = [f"{k} {kind}" for k in usable[:1] for kind in self.kinds]
        later = [f"{k} {kind}" for kind in self.kinds for k in usable[1:]]
        if labels > limit:  # No fixed set could show every label.
            forms = [*chosen, *later, *fixed]
        elif self.own.nearest:
            forms = [*chosen, *fixed[:1], *later, *fixed[1:]]
        else:
            forms = [*fixed[:1], *chosen, *fixed[1:], *later]
        forms += ["0 fixed"] if self.may_be_empty else []
        own = f"{self.own.nearest} {self.own.kind}" if len(self.own.demos) == total else None
        return [form for form in dict.fromkeys(forms) if form != own]

    def initial(self, turn: int) -> dict[str, Any]:
        """The parameters of one of the first candidates, which take each label's first demos."""
        form = self.forms[turn % len(self.forms)]
        order = _ORDERS[int(form.split()[0]) <= _MAX_GROUPED]
        slots = {
            f"{self.role}/{label}/{at}": at
            for label, group in enumerate(self.groups)
            for at in range(min(len(group), self.max_demos))
        }
        return {self.role: form, f"{self.role}/order": order, **slots}

    def propose(self, trial: optuna.Trial) -> DemoSet:
        count, kind = trial.suggest_categorical(self.role, self.forms).split()
        if kind != "fixed":
            return DemoSet(self.demos, int(count), kind)
        # Labels are interleaved. Each slot is a parameter, so that good demos can be recognised.
        slots = sorted(
            (turn, label) for label, group in enumerate(self.groups) for turn in range(len(group))
        )
        chosen: list[_Pick] = []
        for turn, label in slots[: int(count)]:
            size = len(self.groups[label])
            at = trial.suggest_categorical(f"{self.role}/{label}/{turn}", range(size))
            while _Pick(label, at) in chosen:
                at = (at + 1) % size
            chosen.append(_Pick(label, at))
        if (order := trial.suggest_categorical(f"{self.role}/order", _ORDERS)) != "interleaved":
            chosen.sort(key=lambda pick: pick.label, reverse=order != "by label")
        return DemoSet([self.groups[label][at] for label, at in chosen])


def kinds_for(role: dspy.Predict, demos: Sequence[Demo]) -> list[str]:
    """Return the ways in which the role can choose its demos for each input."""
    examples = [demo.example for demo in demos]
    if not isinstance(role, Role) or any(
        holds_media(v) for each in examples for v in each.values()
    ):
        return []
    fields = role.signature.output_fields
    counts = (len(label_set(fields[name])) for name in single_labels(role.signature))
    if max(counts, default=0) >= _MIN_SHORTLISTED_LABELS:
        return ["shortlisting", "nearest"]
    size = max(_count_fields({name: each.get(name) for name in fields}) for each in examples)
    return ["covering", "nearest"] if size >= _MANY_FIELDS else ["nearest"]


def default_set(
    role: dspy.Predict, demos: list[Demo], max_demos: int, *, shortlist: bool
) -> DemoSet:
    """Return the set that is expected to be best. It takes no call to find.

    Args:
        shortlist: Whether the labels may be narrowed to those of the nearest demos.
    """
    kinds = kinds_for(role, demos)
    fitting = max(int(_MAX_DEFAULT_SIZE / fmean(len(text_of(d.example)) for d in demos)), 2)
    count = min(_NEAREST if kinds else _FIXED, fitting, max_demos)
    if not kinds or count >= len(demos):
        turns = occurrence_numbers(demo.label for demo in demos)
        interleaved = sorted(range(len(demos)), key=turns.__getitem__)
        return DemoSet([demos[at] for at in interleaved[:count]])
    if kinds[0] == "shortlisting" and (not shortlist or _recall(role, demos, count) < _MIN_RECALL):
        kinds = kinds[1:]
    return DemoSet(demos, count, kinds[0])


def _recall(role: Any, demos: list[Demo], count: int) -> float:
    """Return how often a demo's label is among those of its nearest other demos."""
    texts = [text_in(demo.example, list(role.signature.input_fields)) for demo in demos]
    index, hits = Index(texts, role.embedder, loose=True), []
    for at in range(0, len(demos), max(len(demos) // _RECALL_SAMPLE, 1)):
        others = [position for position, _ in index.ranked(texts[at]) if position != at]
        hits.append(any(demos[other].label == demos[at].label for other in others[:count]))
    return fmean(hits)


def _count_fields(value: Any) -> int:
    """Count the values in a record, at any depth. A list counts as its largest item."""
    if isinstance(value, pydantic.BaseModel | dict):
        return sum(map(_count_fields, dict(value).values()))
    if isinstance(value, list):
        return max(map(_count_fields, value), default=1)
    return 1


def with_new_labels(pool: DemoPool) -> DemoSet:
    """The role's own demos, and as many again for each label that has none."""
    own = pool.own
    if own.nearest:
        return DemoSet(pool.demos, own.nearest, own.kind)
    counts = Counter(demo.label for demo in own.demos)
    each = round(len(own.demos) / len(counts)) if counts else 0
    demos = list(own.demos)
    for group in pool.groups:
        if group[0].label not in counts:
            demos += group[:each]
    return DemoSet(_trimmed(demos, max(pool.max_demos, len(own.demos)), Counter()))


def adapted_to_errors(
    pool: DemoPool, best: DemoSet, failures: Sequence[Outcome], label_of: Labelling, attempt: int
) -> DemoSet:
    """Add the demos most like the examples that failed, from the labels that are missed most.

    At the limit on size, the labels that are wrongly given most lose a demo. Those of the labels
    that are missed move towards the input, where a small model follows them more. A further
    `attempt` on the same set takes the next failures.
    """
    if best.nearest or not failures:
        return best
    missed = Counter(label_of(failure.example) for failure in failures)
    given = Counter(label_of(failure.outputs or {}) for failure in failures)
    # Each label's first failure comes before any label's second.
    turns = occurrence_numbers(label_of(failure.example) for failure in failures)
    order = sorted(
        range(len(failures)), key=lambda at: (turns[at], -missed[label_of(failures[at].example)])
    )
    examples = [failures[at].example for at in order]

    demos = list(best.demos)
    for at in range(attempt * _ADDED_AT_ONCE, (attempt + 1) * _ADDED_AT_ONCE):
        failed = examples[at % len(examples)]
        label, names = label_of(failed), failed.inputs().keys()
        spare = [demo for demo in pool.demos if label in (demo.label, "") and demo not in demos]
        if spare := [d for d in spare if text_in(d.example, names) != text_in(failed, names)]:
            index = Index([text_in(demo.example, names) for demo in spare], loose=True)
            alike = [place for place, demo in enumerate(demos, 1) if demo.label == label]
            nearest = spare[index.ranked(text_in(failed, names))[0].position]
            demos.insert(max(alike, default=len(demos)), nearest)
    last = best.demos[-1].label if best.demos else None  # It would lose the most by a move.
    demos.sort(key=lambda demo: (demo.label == last, demo.label in missed))
    given.subtract(missed)
    return DemoSet(_trimmed(demos, pool.max_demos, given))


def _trimmed(demos: list[Demo], limit: int, too_often: Counter[str]) -> list[Demo]:
    while len(demos) > limit:
        counts = Counter(demo.label for demo in demos)
        label = max(counts, key=lambda each: (counts[each] > 1, too_often[each], counts[each]))
        demos.remove(next(demo for demo in demos if demo.label == label))
        too_often[label] = min(too_often[label] - 1, 0)
    return demos
