"""Searching for the instructions that make a program score best."""

from dataclasses import dataclass
from typing import ClassVar

from stratagem.optimizers.proposing.demos.from_chains import DEFAULT_TOOL_CALLS
from stratagem.optimizers.proposing.demos.racing import search_demos
from stratagem.optimizers.proposing.reflecting import search_instructions
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.search.base import Search
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.checks import check_count

_FOR_INSTRUCTIONS = 0.4  # Of what is left, where demos and the test must follow.


@dataclass(eq=False, repr=False, kw_only=True)
class InstructionSearch(Search):
    """Improves each role's instruction from its failures and the metric's feedback, by GEPA.

    It takes the options of every search, and these. The `teacher` writes
    the instructions. Without one, the role's own model does.

    Args:
        max_demos: Above 0, demos are then chosen for the best instructions, as by `DemoSearch`.
        max_tool_calls: As for `DemoSearch`, where demos are chosen.
    """

    default_calls: ClassVar[int] = 500
    _rewrites: ClassVar[bool] = True

    max_demos: int = 0
    max_tool_calls: int = DEFAULT_TOOL_CALLS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_demos", self.max_demos, least=0)
        check_count("max_tool_calls", self.max_tool_calls, least=0)

    async def _explore(self, session: Session, worked: list[Worked]) -> None:
        used = session.share_used
        until = used + (1 - used) * _FOR_INSTRUCTIONS if self.max_demos else 1.0
        await search_instructions(session, teacher=self.teacher, seed=self.seed, until=until)
        if self.max_demos:
            limits = {"most": self.max_demos, "tool_calls": self.max_tool_calls}
            await search_demos(self, session, session.race.winner, worked, until=1.0, **limits)
