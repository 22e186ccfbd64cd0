"""Seeded, stratified splits in which no input stands on two sides."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.data.labels import closed_set
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.text import as_text, fold, text_of

FEWEST_EXAMPLES = 10
_TEST_SHARE = 0.25
_SELECTION_SHARE = 0.3
# Further rows would hardly narrow an interval, and serve better as demos.
_LARGEST_TEST = 500
_LARGEST_SELECTION = 600


@dataclass(frozen=True)
class Split:
    """Examples to make demos of, to choose among candidates with, and to report on.

    Any leading part of `selection` or `test` is stratified too.

    Attributes:
        declared: The outputs whose type lists their labels.
        test_was_given: Whether `test` is the user's own test set, and not a part of the trainset.
        repeats: For a classifier, the rows that were left out because another has their input.
        notes: What the report should say about the split, such as which labels were corrected.
    """

    pool: list[dspy.Example]
    selection: list[dspy.Example]
    test: list[dspy.Example]
    declared: Collection[str] = ()
    test_was_given: bool = False
    repeats: Sequence[dspy.Example] = ()
    notes: Sequence[str] = ()


def split(
    trainset: Sequence[dspy.Example],
    valset: Sequence[dspy.Example] | None = None,
    testset: Sequence[dspy.Example] | None = None,
    *,
    seed: int,
    shown: Iterable[Any] = (),
    declared: Collection[str] = (),
) -> Split:
    """Take from `trainset` whichever of the other two sets is not given.

    An input counts once, in the first of these that has it: the demos that a program already
    has (`shown`), `testset`, `valset`, `trainset`. The outputs named in `declared` are labels,
    however few examples each label has.
    """
    names = sorted(trainset[0].inputs().keys())
    seen = {input_key(demo, names) for demo in shown}
    known = [example for example in trainset if input_key(example, names) in seen]

    def unseen(examples: Sequence[dspy.Example] | None) -> list[dspy.Example]:
        kept = []
        for example in examples or ():
            if (key := input_key(example, names)) not in seen:
                seen.add(key)
                kept.append(example)
        return stratified(kept, seed, declared)

    test, selection, pool = unseen(testset), unseen(valset), unseen(trainset)
    if (total := len(test) + len(selection) + len(pool)) < FEWEST_EXAMPLES:
        raise InputError(
            f"Only {total} distinct examples are left to search with, and it takes at least "
            f"{FEWEST_EXAMPLES}. Label some more; 50 to 200 work well."
        )
    size = len(pool)
    if testset is None:
        pool, test = _take(pool, min(round(size * _TEST_SHARE), _LARGEST_TEST), seed, declared)
    if valset is None:
        count = min(round(size * _SELECTION_SHARE), _LARGEST_SELECTION)
        pool, selection = _take(pool, count, seed, declared)
    for name, part in (("demos", pool), ("selection", selection), ("the test", test)):
        if not part:
            raise InputError(f"No example is left for {name}. Give sets that don't overlap.")
    return Split([*known, *pool], selection, test, declared, test_was_given=testset is not None)


def distinct(
    examples: Sequence[dspy.Example], names: Sequence[str] = (), *, without: Iterable[Any] = ()
) -> list[dspy.Example]:
    """The first example of each input, unless one of `without` has that input."""
    names = names or sorted(examples[0].inputs().keys())
    first = {input_key(example, names): example for example in reversed(examples)}
    for example in without:
        first.pop(input_key(example, names), None)
    kept = set(map(id, first.values()))
    return list({id(example): example for example in examples if id(example) in kept}.values())


def input_key(example: Any, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(fold(as_text(example.get(name))) for name in names)


class Labelling:
    """Gives the label of an example, a demo or a prediction. Empty if the answers aren't labels."""

    def __init__(self, examples: Sequence[dspy.Example], declared: Collection[str] = ()) -> None:
        names = [name for name in examples[0].labels().keys() if name != "reasoning"]  # noqa: SIM118
        self.names = [
            name
            for name in names
            if name in declared or closed_set([as_text(each.get(name)) for each in examples])
        ]

    def __call__(self, fields: Any) -> str:
        return ", ".join(text_of(fields[name]) for name in self.names if name in fields)


def _take(
    examples: list[dspy.Example], count: int, seed: int, declared: Collection[str]
) -> tuple[list[dspy.Example], list[dspy.Example]]:
    cut = len(examples) - count
    return examples[:cut], stratified(examples[cut:], seed, declared)


def stratified(
    examples: list[dspy.Example], seed: int, declared: Collection[str]
) -> list[dspy.Example]:
    """Shuffled so that any stretch of the list holds each label in about its true share."""
    if not examples:
        return []
    rng = random.Random(seed)
    shuffled = rng.sample(examples, len(examples))
    groups, label_of = defaultdict(list), Labelling(examples, declared)
    for example in shuffled:
        groups[label_of(example)].append(example)
    placed = []
    for group in groups.values():
        offset = rng.random()  # Without it, every rare label would stand at the front.
        placed += [((at + offset) / len(group), example) for at, example in enumerate(group)]
    return [example for _, example in sorted(placed, key=lambda pair: pair[0])]
