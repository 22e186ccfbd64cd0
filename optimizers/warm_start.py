"""Warm starts: building on a program that was compiled earlier, as `start=` does."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dspy

from stratagem.data.splitting import (
    Labelling,
    Split,
    corrects,
    distinct,
    groups_to_hold_out,
    input_key,
    quoted,
    stratified,
)
from stratagem.runtime.authoring.tuned import Tunable
from stratagem.runtime.core.errors import InputError, Note
from stratagem.runtime.core.parts import parts_of, roles_of
from stratagem.runtime.core.task import MODEL_LABELLED, checked_demo, own_instructions
from stratagem.runtime.core.text import jsonable
from stratagem.runtime.run.role import Role

logger = logging.getLogger(__name__)


def carry_over(old: dspy.Module, new: dspy.Module) -> None:
    """Give each role its namesake's instructions and demos, and each `Tunable` its value."""
    if not isinstance(old, dspy.Module):
        raise InputError(f"start must be a program, as load returns, not {old!r}.")
    before, now = (roles_of(each) for each in (old, new))
    if not (shared := [path for path in now if path in before]) and now:
        raise InputError(
            "The program to start from has none of the student's roles. Use its pattern."
        )
    for path in shared:
        role, namesake = now[path], before[path]
        role.demos = list(filter(None, (_fitting(role, demo) for demo in namesake.demos)))
        if dropped := len(namesake.demos) - len(role.demos):
            logger.warning("%d demos of %s no longer fit, and are left out.", dropped, path)
        if isinstance(role, Role) and isinstance(namesake, Role):
            role.nearest, role.embedder = namesake.nearest, role.embedder or namesake.embedder
            if namesake.reply_form in role.reply_forms:
                role.reply_form = namesake.reply_form
            role.covering, role.shortlist = namesake.covering, namesake.shortlist
        _carry_over_instructions(path, namesake, role)
    tunables = parts_of(old, Tunable)
    for path, tunable in parts_of(new, Tunable).items():
        if path in tunables and tunables[path].value in tunable.choices:
            tunable.value = tunables[path].value


def with_corrections(parts: Split, program: dspy.Module) -> Split:
    """Correct the program's demos whose input has another label in the rows, and note it.

    A demo of only inputs and labels takes the new label. Where there is more, such as reasoning
    or tool calls that led to the old label, that input's demos are removed from every role.
    """
    inputs = parts.train[0].inputs().keys()
    rows = {input_key(row, inputs): row for row in parts.all_training_rows}
    roles = roles_of(program).values()
    corrected = {
        key: row
        for role in roles
        for demo in role.demos
        if (row := rows.get(key := input_key(demo, inputs))) and _contradicts(row, demo, role)
    }
    if not corrected:
        return parts
    for role in roles:
        demos = []
        for demo in role.demos:
            if (row := corrected.get(input_key(demo, inputs))) is None:
                demos.append(demo)
            elif role.signature.fields.keys() <= set(row.keys()):
                demos += filter(None, [_fitting(role, row)])
        role.demos = demos
    note = f"Demos corrected by a later row: {len(corrected):,} ({quoted(corrected.values())})."
    return replace(parts, notes=[*parts.notes, Note("corrections", note)])


def _contradicts(row: dspy.Example, demo: Any, role: dspy.Predict) -> bool:
    """The demo's answer is among its outputs, or within one, as in an agent's last action."""
    outputs = {name: demo[name] for name in role.signature.output_fields if name in demo}
    labels = set(row.labels().keys()) - {"reasoning", MODEL_LABELLED}
    return any(
        corrects(row, answer, sorted(labels & answer.keys()))
        for answer in (outputs, *map(jsonable, outputs.values()))
        if isinstance(answer, Mapping)
    )


def with_earlier_labels(parts: Split, program: dspy.Module) -> Split:
    """Check the labels that only the earlier program's demos have, on some of those demos.

    Otherwise a search on one new label's rows would give that label to everything, and score 100%.
    The demos that check are taken from the program. Each label keeps at least half of its own.
    """
    examples = [*parts.train, *parts.validation, *parts.test]
    fields, inputs = examples[0].keys(), examples[0].inputs().keys()
    roles = roles_of(program).values()
    demos = [demo for role in roles for demo in role.demos if not demo.get(MODEL_LABELLED)]
    labelled = [
        dspy.Example({name: demo[name] for name in fields if name in demo}).with_inputs(*inputs)
        for demo in demos
    ]
    if not demos or any(not each.labels().keys() for each in labelled):
        return parts
    label_of = Labelling([*examples, *labelled], parts.declared)
    checked = {label_of(example) for example in (*parts.validation, *parts.test)}
    in_trainset = set(map(label_of, examples))
    by_label = defaultdict(list)
    labelled = distinct(labelled)
    groups, _ = groups_to_hold_out([*labelled, *examples])
    for at, example in enumerate(labelled):
        if groups[at] == at and label_of(example) not in in_trainset:
            by_label[label_of(example)].append(example)
    if not by_label:
        return parts
    limit = max((len(parts.validation) + len(parts.test)) // len(checked), 2)
    taken = [each for own in by_label.values() for each in own[: min(len(own) // 2, limit)]]
    group_of = dict(zip(map(id, labelled), groups, strict=False))
    held_out = {group_of[id(example)] for example in taken}
    keys = {input_key(each, inputs) for each in labelled if group_of[id(each)] in held_out}
    for role in roles:
        role.demos = [demo for demo in role.demos if input_key(demo, inputs) not in keys]
    notes = list(parts.notes)
    if unchecked := ", ".join(label for label, own in by_label.items() if len(own) == 1):
        text = f"The scores don't cover these labels with one demo and no row: {unchecked}."
        notes.append(Note("unchecked_labels", text))
    for_test = [] if parts.test_was_given else taken[1::2]
    for_validation = taken if parts.test_was_given else taken[::2]
    return replace(
        parts,
        notes=notes,
        validation=stratified([*parts.validation, *for_validation], 0, parts.declared),
        test=stratified([*parts.test, *for_test], 0, parts.declared),
    )


def _carry_over_instructions(path: str, namesake: dspy.Predict, role: dspy.Predict) -> None:
    """The old ones are kept, unless the student is known to have been given others since."""
    said, says = own_instructions(namesake.signature), own_instructions(role.signature)
    if not said or said == says:
        return
    if isinstance(role, Role) and isinstance(namesake, Role):
        was, now = namesake._untuned, role._untuned
        is_reworded = now.role != was.role or now.task not in ("", was.task)
        if says and (is_reworded or says not in (str(now), str(was))):
            if said != str(was):
                logger.warning("%s has new instructions, so its tuned ones are left out.", path)
            return
    elif says:
        logger.warning("%s takes the instructions of the program that it starts from.", path)
    role.signature = role.signature.with_instructions(said)


def _fitting(role: dspy.Predict, demo: Any) -> dspy.Example | None:
    try:
        return checked_demo(role.signature, demo, "It")
    except InputError:
        return None
