"""Values that the caller gives a tool, and that no model sees or sets."""

from contextlib import AbstractContextManager
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

from stratagem.runtime.context.context import current, using

T = TypeVar("T")


class _FromTheCaller:
    """The mark that `Provided` puts on a type."""


Provided: TypeAlias = Annotated[T, _FromTheCaller]


def provide(**values: Any) -> AbstractContextManager[None]:
    """In this block, give these values to the tools' arguments that are marked `Provided[T]`.

        def orders(status: str, user_id: Provided[str]) -> list[str]: ...

        with provide(user_id="u1"):
            agent(message="Where is my order?")

    Blocks nest, and reach as far as `dspy.context` does.
    """
    context = current()
    return using(context.but(provided={**context.provided, **values}))


def is_provided(annotation: Any) -> bool:
    """Also where the mark is on a part of the type, as in `Provided[str] | None`."""
    return annotation is _FromTheCaller or any(map(is_provided, get_args(annotation)))
