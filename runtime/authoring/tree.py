"""The tree of a Monte Carlo search: selection by UCT, and backing up rewards."""

import math
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class Tree(Generic[T]):
    """A node, and all below it.

    Attributes:
        value: The mean of its first estimate and of the rewards that came by way of it.
        closed: Whether it can't be expanded.
    """

    content: T
    parent: Self | None = None
    children: list[Self] = field(default_factory=list)
    value: float = 0.0
    visits: int = 1
    closed: bool = False

    @property
    def path(self) -> list[Self]:
        """From below the root down to this node."""
        return [*self.parent.path, self] if self.parent else []

    def add(self, content: T, *, value: float = 0.0, closed: bool = False) -> Self:
        """Give the node a new child, and return that."""
        self.children.append(child := type(self)(content, self, value=value, closed=closed))
        return child

    @property
    def exhausted(self) -> bool:
        """Whether nothing here or below can be expanded."""
        return all(child.exhausted for child in self.children) if self.children else self.closed

    def select(self, exploration: float) -> Self:
        """Go down level by level to a leaf that can be expanded. There must be one."""
        if not self.children:
            return self

        def upper_bound(child: Self) -> float:
            return child.value + exploration * math.sqrt(math.log(self.visits) / child.visits)

        best = max((child for child in self.children if not child.exhausted), key=upper_bound)
        return best.select(exploration)

    def back_up(self, reward: float) -> None:
        """Count a visit to this node and to each above it, and move their values to the reward."""
        self.visits += 1
        self.value += (reward - self.value) / self.visits
        if self.parent:
            self.parent.back_up(reward)
