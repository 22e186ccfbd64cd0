"""What a compile does before it spends: checking its arguments, and splitting the examples."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import dspy

from stratagem.data.splitting import split, split_for_folds, with_earlier
from stratagem.optimizers import fingerprints
from stratagem.optimizers.outcome import (
    Metric,
    check_side_effects,
    checked_examples,
    models_of,
)
from stratagem.optimizers.race import Rules
from stratagem.optimizers.study import Proposer, Setup, Study
from stratagem.optimizers.warm_start import carry_over, with_corrections, with_earlier_labels
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.authoring.worked import as_worked
from stratagem.runtime.core.context import current
from stratagem.runtime.core.errors import InputError, Note
from stratagem.runtime.core.media import check_can_be_saved
from stratagem.runtime.core.parts import parts_of, roles_of
from stratagem.runtime.core.task import label_set, signature_of
from stratagem.runtime.core.text import digest, text_of
from stratagem.runtime.tools.tool import Tool, tools_within

logger = logging.getLogger(__name__)


def set_up(
    student: dspy.Module,
    proposers: Sequence[Proposer],
    *,
    trainset: Iterable[dspy.Example],
    valset: Iterable[dspy.Example] | None,
    testset: Iterable[dspy.Example] | None,
    demos: Iterable[Any],
    start: dspy.Module | None,
    rules: Rules,
    seed: int,
    teacher: dspy.BaseLM | None,
    allow_side_effects: bool,
    provided_are_test_data: bool,
) -> Setup:
    """Refuse what can't be compiled, and log what the user should know before paying."""
    models_of(student)
    program, worked = _without_shared_state(student), as_worked(demos)
    if start is not None:
        carry_over(start, program)
    earlier = [student, *filter(None, [start])]
    inherited = [row for old in earlier for p in proposers for row in p.warm_start(program, old)]
    notes = [note for each in proposers for note in each.check(program, worked)]
    if not (proposers := [each for each in proposers if each.applies(program)]):
        raise InputError(
            "The program has nothing to tune for these proposers. Give it a predictor that isn't "
            "frozen, or a Tunable."
        )
    tools = [*tools_within(program), *(tool for each in proposers for tool in each.tools)]
    check_side_effects(tools, allow_side_effects)
    personal = [] if provided_are_test_data else _tools_with_provided_values(tools)
    notes += _notes_on(tools, personal)
    is_cross_validated = len(proposers) == 1 and proposers[0].cross_validates(program)
    train, validation, test = (
        None if rows is None else checked_examples(rows, name)
        for name, rows in {"trainset": trainset, "valset": valset, "testset": testset}.items()
    )
    if is_cross_validated:
        rows = with_earlier(inherited, [*(train or ()), *(validation or ())])
        parts = split_for_folds(rows, test, seed, list(signature_of(program).output_fields))
    else:
        shown = [demo for role in roles_of(program).values() for demo in role.demos]
        shown += [each.inputs for each in worked]
        rows, declared = with_earlier(inherited, train or []), _declared_labels(program)
        parts = split(rows, validation, test, seed=seed, shown=shown, declared=declared)
        parts = with_corrections(parts, program)
        if start is not None:
            parts = with_earlier_labels(parts, program)
    _check_demos_can_be_saved(program, parts.train)
    for note in notes:
        logger.warning(note)
    return Setup(
        student=student,
        program=program,
        split=parts,
        proposers=proposers,
        demos=worked,
        rules=rules,
        seed=seed,
        teacher=teacher,
        is_private=bool(personal),
        is_cross_validated=is_cross_validated,
        notes=[*notes, *parts.notes],
    )


def check_proposers(proposers: object) -> None:
    is_list = isinstance(proposers, list | tuple) and proposers
    if not is_list or not all(isinstance(each, Proposer) for each in proposers):  # type: ignore[attr-defined]
        raise InputError(f"proposers must list instances of Proposer, not {proposers!r}.")
    for each in proposers:  # type: ignore[attr-defined]
        if not (isinstance(each.share, int | float) and 0 <= each.share < math.inf):
            raise InputError(f"The share of {type(each).__name__} must be a number of at least 0.")


def check_winner(study: Study) -> None:
    """Raise `InputError` if even the winner is over a limit for each input."""
    race = study.race
    if race.examples and not race.rules.allow(race.winner):
        cheapest = min(race.completed or [race.baseline], key=lambda each: each.price)
        raise InputError(
            "No candidate kept to the limit for each input. The cheapest took "
            f"{cheapest.price.tokens:.0f} tokens and {cheapest.calls:.3g} calls. "
            "Increase the limit."
        )


def embedder_fingerprints(setup: Setup) -> dict[int, str]:
    """The fingerprint of each role's and each proposer's embedder, by its id."""
    text = text_of(next(iter(setup.split.train[0].inputs().values())))
    owners = [*roles_of(setup.program).values(), *setup.proposers]
    embedders = {id(each): each for owner in owners if (each := getattr(owner, "embedder", None))}
    return {key: fingerprints.embedder_fingerprint(each, text) for key, each in embedders.items()}


def search_fingerprint(setup: Setup, metric: Metric, embedders: Mapping[int, str]) -> str:
    """Identify a search. One that is interrupted and run again continues on the same budget."""
    parts = setup.split
    return digest(
        [(type(p).__qualname__, fingerprints.attributes_fingerprint(p)) for p in setup.proposers],
        fingerprints.function_fingerprint(metric),
        fingerprints.program_fingerprint(setup.program),
        setup.teacher and fingerprints.model_fingerprint(setup.teacher),
        [list(map(dict, part)) for part in (parts.train, parts.validation, parts.test)],
        [setup.demos, vars(setup.rules), setup.seed, list(embedders.values())],
    )


def _without_shared_state(student: dspy.Module) -> Any:
    """A copy in which nothing carries over from one example's run to the next."""
    copy = student.deepcopy()
    for pattern in parts_of(copy, Pattern).values():
        vars(pattern).update(dict.fromkeys(pattern.shared_state))
    return copy


def _tools_with_provided_values(tools: list[Tool]) -> list[str]:
    provided = current().provided.keys()
    return list({tool.name: None for tool in tools if provided & tool._parameters.provided.keys()})


def _notes_on(tools: list[Tool], personal: list[str]) -> Iterator[Note]:
    if personal:
        yield Note(
            "provided_values",
            f"{', '.join(personal)} got provided values, so no run is made a demo or shown to a "
            "teacher: its results could reach another user's prompt. If the values are test data, "
            "set provided_are_test_data=True (--provided-are-test-data).",
        )
    if guarded := {tool.name: None for tool in tools if tool.approval}:
        yield Note(
            "approval",
            f"Calls to {', '.join(guarded)} that need approval are refused in a search. To have "
            "them made, compile with a stand-in that changes nothing.",
        )


def _check_demos_can_be_saved(program: dspy.Module, examples: list[dspy.Example]) -> None:
    fields = {name for role in program.predictors() for name in role.signature.fields}
    for example in examples:
        for name in fields & set(example.keys()):
            check_can_be_saved(example[name])


def _declared_labels(program: dspy.Module) -> set[str]:
    """The names of the outputs whose type lists their labels."""
    outputs = [role.signature.output_fields for role in roles_of(program).values()]
    return {name for fields in outputs for name, field in fields.items() if label_set(field)}
