"""Values that the caller provides to tools, hidden from the model: scope, identity, redaction."""

import asyncio
import contextlib
import contextvars
import dataclasses
import datetime
import inspect
import json
import numbers
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import FrameType, ModuleType, SimpleNamespace
from typing import Annotated, Any, TypeAlias, TypeVar, get_args
from urllib.parse import quote, quote_plus
from uuid import UUID

import pydantic

from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.media import SECRETS, data_or_text, from_data
from stratagem.runtime.core.text import is_data, jsonable, text_of

T = TypeVar("T")
SCHEMA_MARKER = "x-provided"
IDENTIFIERS = (str, int, UUID)
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
BLANK = "[redacted]"
MAX_PARTS = 10_000
_IDENTIFIER = re.compile(r"_(id|user|username|email|account|customer|tenant)$")
MAX_OBJECT_DEPTH = 2
MIN_SECRET_CHARS = 4
MIN_PRIVATE_CHARS = 8
_SCALARS = (str, bytes, numbers.Number, UUID, PurePath, datetime.date, datetime.time)
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|credentials?|(api|access|secret|private)[-_]?key|cookie|jwt"
    r"|(?<![a-z])auth|authorization)$",
    re.IGNORECASE,
)


class _ProvidedMarker:
    """The marker that `Provided` puts on a type. Inside a record, it appears in the schema."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> Any:
        return handler(core) | {SCHEMA_MARKER: True}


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


def caller_scope() -> AbstractContextManager[None]:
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


def identity_of(value: Any, _path: tuple[int, ...] = (), _depth: int = 0) -> Any:
    """Return JSON data that differs between customers, and not between processes.

    A secret may be renewed, so it has no identity. Nor has an object such as a connection, which
    holds no public data. Both give None.
    """
    if value is None or isinstance(value, SECRETS) or id(value) in _path:
        return None
    if isinstance(value, Enum):
        return [type(value).__name__, value.name]
    if isinstance(value, _SCALARS):
        return [isinstance(value, str | UUID), str(value)]
    path = (*_path, id(value))
    if isinstance(value, list | tuple | deque | Set):
        items = [identity_of(item, path, _depth) for item in value]
        return sorted(items, key=json.dumps) if isinstance(value, Set) else items
    if (fields := _fields_of(value)) is not None:
        pairs = ([identity_of(k), identity_of(v, path, _depth)] for k, v in fields.items())
        return sorted(pairs, key=json.dumps)
    if _depth == MAX_OBJECT_DEPTH:
        return None
    if not (attributes := _attributes_of(value)):
        return _json_form(value)
    # Flags, measurements and lists are an object's working state, not who it stands for.
    stable = {
        name: identity_of(item, path, _depth + 1)
        for name, item in attributes.items()
        if not isinstance(item, bool | float | list | deque | set | Mapping)
        or (isinstance(item, dict) and is_data(item))
    }
    return sorted([name, item] for name, item in stable.items() if item) or None


def _json_form(value: Any) -> Any:
    try:
        return None if isinstance(value, Iterator) else jsonable(value)
    except InputError:
        return None


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a record's fields, also those that it excludes from its JSON."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, pydantic.BaseModel):
        return dict(value) | (value.__pydantic_private__ or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else None


def _attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's public attributes, and the private ones that are ids or properties."""
    if isinstance(value, type | ModuleType):
        return {}
    kind = type(value)
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    return {
        name: getattr(value, name, None)
        for name in (*getattr(value, "__dict__", ()), *slots)
        if not name.startswith("_")
        or isinstance(getattr(kind, name[1:], None), property)
        or _IDENTIFIER.search(name)
    }


def redact(value: Any) -> Any:
    """Return the value with each provided secret blanked, or the value itself if it has none."""
    pattern = _pattern(in_an_error=False) if current().provided else None
    if not pattern or not pattern.search(text_of(value)):
        return value

    def blanked(data: Any) -> Any:
        if isinstance(data, dict):
            return {blanked(key): blanked(item) for key, item in data.items()}
        if isinstance(data, list):
            return list(map(blanked, data))
        return pattern.sub(BLANK, data) if isinstance(data, str) else data

    return from_data(blanked(data_or_text(value)))


def redact_error(text: str) -> str:
    """Blank the secrets, and any other provided text that is long enough to be one."""
    pattern = _pattern(in_an_error=True)
    return pattern.sub(BLANK, text) if pattern else text


def _pattern(*, in_an_error: bool) -> re.Pattern[str] | None:
    forms = set()
    for text, is_secret in _provided_texts():
        if len(text) >= (MIN_SECRET_CHARS if is_secret else MIN_PRIVATE_CHARS) and (
            is_secret or in_an_error
        ):
            escaped = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
            raw = text.encode(errors="replace")
            forms |= {text, quote(raw), quote_plus(raw), *(each[1:-1] for each in escaped)}
            forms.add(re.sub(r"^(Bearer|Basic|Token) +(?=\S)", "", text))
    longest_first = sorted(forms, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if forms else None


def _provided_texts() -> Iterator[tuple[str, bool]]:
    """Yield each text in the provided values, and whether its type or its name marks a secret."""
    queue, seen = deque[tuple[Any, bool, int]]([(current().provided, False, 0)]), set[int]()
    for _ in range(MAX_PARTS):
        if not queue:
            return
        value, is_secret, depth = queue.popleft()
        if isinstance(value, SECRETS):
            queue.appendleft((value.get_secret_value(), True, depth))
        elif isinstance(value, str | bytes):
            text = value if isinstance(value, str) else value.decode(errors="replace")
            if is_secret or depth == 1 or not text.isalpha():  # A word in a record is no token.
                yield text, is_secret
        elif not isinstance(value, _SCALARS) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, list | tuple | Set):
                queue += ((item, is_secret, depth + 1) for item in islice(value, MAX_PARTS))
                continue
            fields = _fields_of(value) or (_attributes_of(value) if depth <= 2 else {})
            for name, item in islice(fields.items(), MAX_PARTS):
                # `auth={"user": ...}` is a record, in which each field has its own name.
                is_named = isinstance(item, str | bytes | list) and _SECRET_NAME.search(str(name))
                queue.append((item, is_secret or bool(is_named), depth + 1))
