"""Values that the caller gives a tool, and that no model sees or sets."""

from contextlib import AbstractContextManager
from typing import Annotated, Any, TypeAlias, TypeVar, get_args
from uuid import UUID

from stratagem.runtime.context.context import current, using

T = TypeVar("T")
IN_A_SCHEMA = "x-provided"
IDENTIFIERS = (str, int, UUID)  # Other values, such as a connection, differ between processes.


class _FromTheCaller:
    """The mark that `Provided` puts on a type. Within a record, it shows in the schema."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> Any:
        return handler(core) | {IN_A_SCHEMA: True}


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
    """Also where the mark is on a part of the type, as in `Provided[str] | None`, or an alias's."""
    parts, seen = [annotation], list[Any]()
    while parts:
        if (part := parts.pop()) is _FromTheCaller:
            return True
        if not any(part is each for each in seen):  # An alias may name itself.
            seen.append(part)
            parts += [*get_args(part), *filter(None, [getattr(part, "__value__", None)])]
    return False
