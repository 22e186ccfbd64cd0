"""Size and depth limits on values that leave the sandbox."""

from typing import Any

from stratagem.runtime.core.limits import DEEPEST_VALUE

MAX_CHARACTERS = 2_000_000
CHARACTERS_PER_ITEM = 10
MAX_BITS = 10_000


class TooLargeError(ValueError):
    """A value exceeds the limits. The message is written for the model."""

    def __init__(self) -> None:
        super().__init__(
            "That value is too large or too deep to leave the sandbox. Use less of it."
        )


def to_plain(value: Any) -> Any:
    """Copy a value, converting instances of sandbox classes to dicts.

    A list can reference another many times, so the sandbox's memory limit does not bound its
    serialized size.
    """
    remaining = MAX_CHARACTERS

    def copy(item: Any, depth: int) -> Any:
        nonlocal remaining
        remaining -= CHARACTERS_PER_ITEM + (len(item) if isinstance(item, str | bytes) else 0)
        is_huge_number = isinstance(item, int) and item.bit_length() > MAX_BITS
        if remaining < 0 or depth > DEEPEST_VALUE or is_huge_number:
            raise TooLargeError
        item = item.attributes if type(item).__name__ == "MontyClassProxy" else item
        if isinstance(item, dict):
            pairs = [(copy(k, depth + 1), copy(v, depth + 1)) for k, v in item.items()]
            return {_hashable(key): child for key, child in pairs}
        if isinstance(item, set | frozenset):
            return {_hashable(copy(child, depth + 1)) for child in item}
        if isinstance(item, list | tuple):
            children = [copy(child, depth + 1) for child in item]
            return children if isinstance(item, list) else tuple(children)
        return item

    return copy(value, 0)


def _hashable(item: Any) -> Any:
    try:
        hash(item)
    except TypeError:
        return repr(item)
    return item
