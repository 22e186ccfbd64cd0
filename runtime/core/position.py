"""Where a piece of work stands among the branches of a run."""

import itertools


class Position:
    """A position among a run's branches. Its name, such as ".0.2", is independent of task order."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self._children = itertools.count()

    def next_child(self) -> "Position":
        return Position(f"{self.name}.{next(self._children)}")
