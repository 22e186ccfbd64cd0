"""Building on a program that was compiled earlier, as `compile(..., start=old)` does."""

import logging
from collections import defaultdict
from dataclasses import replace
from typing import Any

import dspy

from stratagem.data.splitting import Labelling, Split, distinct, input_key, stratified
from stratagem.optimizers.search.preparing import discoverers
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.parts import roles_of
from stratagem.runtime.common.task import checked_demo, own_instructions
from stratagem.runtime.run.role import Role

logger = logging.getLogger(__name__)


def carry_over(old: dspy.Module, new: dspy.Module) -> None:
    """Give each role its namesake's instructions, and those of its demos that still fit."""
    if not isinstance(old, dspy.Module):
        raise InputError(f"start must be a program, as load returns, not {old!r}.")
    before, now = (roles_of(each) for each in (old, new))
    if not (shared := [path for path in now if path in before]):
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
        _carry_over_instructions(path, namesake, role)
    for path, part in discoverers(new).items():
        part.structure = part.structure or getattr(discoverers(old).get(path), "structure", None)


def with_earlier_labels(parts: Split, program: dspy.Module) -> Split:
    """Check the labels that only the earlier program's demos have, on some of those demos.

    Otherwise a search on one new label's rows would give that label to everything, and score 100%.
    The demos that check are taken from the program. Each label keeps at least half of its own.
    """
    examples = [*parts.pool, *parts.selection, *parts.test]
    fields, inputs = examples[0].keys(), examples[0].inputs().keys()
    roles = roles_of(program).values()
    demos = [demo for role in roles for demo in role.demos]
    labelled = [
        dspy.Example({name: demo[name] for name in fields if name in demo}).with_inputs(*inputs)
        for demo in demos
    ]
    if not demos or any(not each.labels().keys() for each in labelled):
        return parts
    label_of = Labelling([*examples, *labelled], parts.declared)
    checked = {label_of(example) for example in (*parts.selection, *parts.test)}
    in_trainset = set(map(label_of, examples))
    by_label = defaultdict(list)
    for example in distinct(labelled):
        if label_of(example) not in in_trainset:
            by_label[label_of(example)].append(example)
    if not by_label:
        return parts
    most = max((len(parts.selection) + len(parts.test)) // len(checked), 2)
    taken = [each for own in by_label.values() for each in own[: min(len(own) // 2, most)]]
    keys = {input_key(example, inputs) for example in taken}
    for role in roles:
        role.demos = [demo for demo in role.demos if input_key(demo, inputs) not in keys]
    if unchecked := [label for label, own in by_label.items() if len(own) == 1]:
        logger.warning("These labels have one demo and no rows, so go unchecked: %s.", unchecked)
    for_test = [] if parts.test_was_given else taken[1::2]
    for_selection = taken if parts.test_was_given else taken[::2]
    return replace(
        parts,
        selection=stratified([*parts.selection, *for_selection], 0, parts.declared),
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
