"""Making a program fit to be raced: the same for every example, and with nothing left to find."""

from collections.abc import Sequence
from typing import Any

import dspy

from stratagem.modules.reflexion import Reflexion
from stratagem.modules.self_discover import SelfDiscover
from stratagem.optimizers.racing.execution import Purpose
from stratagem.optimizers.racing.session import Session
from stratagem.runtime.core.errors import ReplyError
from stratagem.runtime.core.parts import parts_of
from stratagem.signatures.self_discover import ReasoningStructure


def without_memory(program: dspy.Module) -> Any:
    """A copy. Lessons that outlast a call would carry one example's answer to the next."""
    copy = program.deepcopy()
    for part in parts_of(copy, Reflexion).values():
        part.memory = None
    return copy


def with_memory(program: dspy.Module, original: dspy.Module) -> Any:
    copy, kept = program.deepcopy(), parts_of(original, Reflexion)
    for path, part in parts_of(copy, Reflexion).items():
        part.memory = kept[path].memory if path in kept else None
    return copy


def discoverers(program: dspy.Module) -> dict[str, SelfDiscover]:
    parts = parts_of(program, SelfDiscover).items()
    return {path: part for path, part in parts if not part.per_input}


async def prepare(session: Session, program: dspy.Module, teacher: dspy.BaseLM | None) -> None:
    """Discover each missing structure now, or every copy of the program would pay for its own."""
    for part in discoverers(program).values():
        if part.structure is None:
            part.structure = part._structure_of_demos() or await discover(session, part, teacher)


async def discover(
    session: Session, part: SelfDiscover, teacher: dspy.BaseLM | None, chosen: Sequence[str] = ()
) -> ReasoningStructure:
    session.runs.doing = "Discovering a structure"
    pool, discovery = session.parts.pool, part.discovery.deepcopy()
    if teacher:
        discovery.set_lm(teacher)
    fits = part.signature.input_fields.keys() <= set(pool[0].inputs().keys())
    brief = part._brief(pool if fits else ()) | {"chosen": list(chosen) or None}
    example = dspy.Example(brief).with_inputs(*brief)
    (outcome,) = await session.runs.run(discovery, [example], purpose=Purpose.OUTPUTS)
    if outcome.prediction is None:
        # Another worker's error is known by its words alone, and a score of 0 marks a bad reply.
        assert outcome.error is not None
        raise outcome.error if outcome.score is None else ReplyError(str(outcome.error))
    return ReasoningStructure.model_validate(outcome.prediction.structure)
