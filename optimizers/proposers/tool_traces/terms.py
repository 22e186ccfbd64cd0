"""Terms: values with their derivation from the inputs and from tool calls.

A term's `shape` is its derivation without the values, so one method has one shape in all examples.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, eq=False)
class Term:
    value: Any

    @property
    def sources(self) -> tuple["Term", ...]:
        return ()

    @cached_property
    def shape(self) -> str:
        raise NotImplementedError

    def walk(self) -> Iterator["Term"]:
        """Yield the terms that it depends on, and then itself."""
        for source in self.sources:
            yield from source.walk()
        yield self

    @cached_property
    def size(self) -> int:
        """The number of its tool calls and arithmetic operations."""
        return len({term for term in self.walk() if isinstance(term, Call | Arithmetic)})

    @cached_property
    def position(self) -> int:
        """The offset of its earliest phrase in the inputs."""
        return min((term.start for term in self.walk() if isinstance(term, Phrase)), default=0)


@dataclass(frozen=True, eq=False)
class Phrase(Term):
    """A piece of the inputs, with the words on either side of it."""

    start: int
    before: str
    after: str

    @cached_property
    def shape(self) -> str:
        return "given"


@dataclass(frozen=True, eq=False)
class Constant(Term):
    """An enum value of a tool. One that the inputs name may differ between examples."""

    is_named: bool

    @cached_property
    def shape(self) -> str:
        return "named" if self.is_named else repr(self.value)


@dataclass(frozen=True, eq=False)
class Call(Term):
    tool: str
    args: Mapping[str, Term]

    @property
    def sources(self) -> tuple[Term, ...]:
        return tuple(self.args.values())

    @cached_property
    def shape(self) -> str:
        return f"{self.tool}({', '.join(f'{k}={v.shape}' for k, v in self.args.items())})"


@dataclass(frozen=True, eq=False)
class Part(Term):
    """A value extracted from a tool's result.

    Attributes:
        path: Its keys and indexes. `COUNT` stands for a list's length, and `IN_TEXT` for a phrase.
    """

    call: Call
    path: tuple[str | int, ...]

    COUNT, IN_TEXT = "<count>", "<in text>"

    @property
    def sources(self) -> tuple[Term, ...]:
        return (self.call,)

    @cached_property
    def shape(self) -> str:
        return f"{self.call.shape}{list(self.path)}"


@dataclass(frozen=True, eq=False)
class Arithmetic(Term):
    operator: str
    left: Term
    right: Term

    @property
    def sources(self) -> tuple[Term, ...]:
        return self.left, self.right

    @cached_property
    def shape(self) -> str:
        shapes = [self.left.shape, self.right.shape]
        return f"({f' {self.operator} '.join(sorted(shapes) if self.operator in '+*' else shapes)})"


@dataclass(frozen=True, eq=False)
class Chain(Term):
    """A term for each of an example's outputs."""

    ends: tuple[Term, ...]

    @property
    def sources(self) -> tuple[Term, ...]:
        return self.ends

    @cached_property
    def shape(self) -> str:
        return "; ".join(end.shape for end in self.ends)
