"""Values that the caller provides to tools, hidden from the model: scope, identity, redaction."""

import asyncio
import contextlib
import contextvars
import inspect
from contextlib import AbstractContextManager, nullcontext, suppress
from types import FrameType
from typing import Annotated, Any, TypeAlias, TypeVar, get_args
from uuid import UUID

from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import InputError

T = TypeVar("T")
IN_A_SCHEMA = "x-provided"
IDENTIFIERS = (str, int, UUID)
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class _ProvidedMarker:
    """The marker that `Provided` puts on a type. Inside a record, it appears in the schema."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> Any:
        return handler(core) | {IN_A_SCHEMA: True}


Provided: TypeAlias = Annotated[T, _ProvidedMarker]


def provide(**values: Any) -> AbstractContextManager[None]:
    """In this block, give these values to the tools' arguments that are marked `Provided[T]`.

        def orders(status: str, user_id: Provided[str]) -> list[str]: ...

        with provide(user_id="u1"):
            agent(message="Where is my order?")

    Blocks nest, and reach as far as `dspy.context` does. In a generator, call `stream` inside the
    block and yield outside it.
    """
    return _Block(values)


class _Block:
    """A `provide` block. One in a generator stays open while other code runs, so it is tracked."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.frame: FrameType | None = None  # The frame of the `with` statement, while it is open.

    def __enter__(self) -> None:
        frame, context = _with_statement(), current()
        self.outer: _Block | None = context.provider
        is_in_generator = bool(frame and frame.f_code.co_flags & _GENERATOR)
        if is_in_generator and any(each.is_interleaved() for each in _blocks(self.outer)):
            raise InputError(
                "Two generators yield inside `with provide(...)`, so each would get the other's "
                "values. Call the program or stratagem.stream inside the block, and yield after it."
            )
        owner = _generator_block()
        self.values = {**(owner.values if owner else context.provided), **self.values}
        self.frame, self._task = frame, _current_task()
        if frame and is_in_generator:
            _IN_GENERATORS.setdefault(frame, []).append(self)
        self._using = using(context.but(provided=self.values, provider=self))
        self._using.__enter__()

    def __exit__(self, *_: object) -> None:
        if self.frame in _IN_GENERATORS:
            _IN_GENERATORS[self.frame].remove(self)
            if not _IN_GENERATORS[self.frame]:
                del _IN_GENERATORS[self.frame]
        was_generator = bool(self.frame and self.frame.f_code.co_flags & _GENERATOR)
        self.frame, blocks = None, _blocks(current().provider)
        if was_generator and self not in blocks:  # It was resumed in another context.
            contextvars.Context().run(self._leave)
        elif not was_generator or blocks[0] is self:
            self._leave()
            # A generator that was closed inside this block has left its own for us to end.
            for outer in _blocks(self.outer):
                if outer.frame or current().provider is not outer:
                    break
                outer._leave()

    def _leave(self) -> None:
        with suppress(ValueError):  # It was entered in another context, which is not ours to reset.
            self._using.__exit__(None, None, None)

    def is_interleaved(self) -> bool:
        """Return whether its generator is suspended at a `yield` in this same task."""
        if self.frame not in _IN_GENERATORS or self.frame.f_back or current().in_a_pattern:
            return False
        is_async = self.frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR
        return not is_async or self._task is _current_task()


_IN_GENERATORS: dict[FrameType, list[_Block]] = {}


def callers_values() -> AbstractContextManager[None]:
    """Restore the values of a calling generator, whose context may have changed at a `yield`."""
    block = _generator_block()
    return using(current().but(provided=block.values, provider=block)) if block else nullcontext()


def _generator_block() -> _Block | None:
    """Return the innermost block on the stack, if it is a generator's and is not in effect."""
    if not _IN_GENERATORS or current().in_a_pattern:
        return None
    frame, in_effect = inspect.currentframe(), current().provider
    while frame and not (in_effect and frame is in_effect.frame):
        if blocks := _IN_GENERATORS.get(frame):
            return blocks[-1]
        frame = frame.f_back
    return None


def _with_statement() -> FrameType | None:
    """Return the frame that enters a block, looking past any context manager that wraps it."""

    def is_wrapper(frame: FrameType | None) -> bool:
        names = ("__enter__", "__aenter__", "_with_statement")
        return bool(
            frame and (frame.f_code.co_name in names or frame.f_globals is vars(contextlib))
        )

    frame = inspect.currentframe()
    while frame and (
        is_wrapper(frame) or (frame.f_code.co_flags & _GENERATOR and is_wrapper(frame.f_back))
    ):
        frame = frame.f_back
    return frame


def _blocks(innermost: _Block | None) -> list[_Block]:
    return [innermost, *_blocks(innermost.outer)] if innermost else []


def _current_task() -> object:
    with suppress(RuntimeError):
        return asyncio.current_task()
    return None


def is_provided(annotation: Any) -> bool:
    """True if the type is marked `Provided`, also inside a union or an alias."""
    parts, seen = [annotation], list[Any]()
    while parts:
        if (part := parts.pop()) is _ProvidedMarker:
            return True
        if not any(part is each for each in seen):  # An alias may name itself.
            seen.append(part)
            parts += [*get_args(part), *filter(None, [getattr(part, "__value__", None)])]
    return False
