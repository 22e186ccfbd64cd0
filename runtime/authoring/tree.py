"""The tree of a Monte Carlo search, with UCT selection and backpropagation."""

import math
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class Tree(Generic[T]):
    """A node and its subtree.

    Attributes:
        value: The mean of its initial estimate and the rewards backpropagated through it.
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
        """The nodes from the root, exclusive, down to this one."""
        return [*self.parent.path, self] if self.parent else []

    def add(self, content: T, *, value: float = 0.0, closed: bool = False) -> Self:
        """Add a child and return it."""
        self.children.append(child := type(self)(content, self, value=value, closed=closed))
        return child

    @property
    def exhausted(self) -> bool:
        """True if no node in the subtree can be expanded."""
        return all(child.exhausted for child in self.children) if self.children else self.closed

    def select(self, exploration: float) -> Self:
        """Descend by UCT to a leaf that can be expanded. The tree must not be exhausted."""
        if not self.children:
            return self

        def upper_bound(child: Self) -> float:
            return child.value + exploration * math.sqrt(math.log(self.visits) / child.visits)

        best = max((child for child in self.children if not child.exhausted), key=upper_bound)
        return best.select(exploration)

    def back_up(self, reward: float) -> None:
        """Backpropagate a reward: update the visits and value of this node and its ancestors."""
        self.visits += 1
        self.value += (reward - self.value) / self.visits
        if self.parent:
            self.parent.back_up(reward)
