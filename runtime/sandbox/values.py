"""Values that come out of the sandbox, checked before any code of ours walks through them."""

from typing import Any

from stratagem.runtime.common.limits import DEEPEST_VALUE

_MOST_CHARACTERS = 2_000_000
_CHARACTERS_AN_ITEM = 10
_MOST_BITS = 10_000


class TooLargeError(ValueError):
    """Its message is written for the model."""

    def __init__(self) -> None:
        super().__init__(
            "That value is too large or too deep to leave the sandbox. Use less of it."
        )


def plain(value: Any) -> Any:
    """A copy in which instances of the code's own classes are dicts.

    A list can hold another many times over, so its size in the sandbox says nothing of the
    work that writing it out would take.
    """
    room = _MOST_CHARACTERS

    def copied(item: Any, depth: int) -> Any:
        nonlocal room
        room -= _CHARACTERS_AN_ITEM + (len(item) if isinstance(item, str | bytes) else 0)
        is_huge_number = isinstance(item, int) and item.bit_length() > _MOST_BITS
        if room < 0 or depth > DEEPEST_VALUE or is_huge_number:
            raise TooLargeError
        item = item.attributes if type(item).__name__ == "MontyClassProxy" else item
        if isinstance(item, dict):
            pairs = [(copied(k, depth + 1), copied(v, depth + 1)) for k, v in item.items()]
            return {_hashable(key): child for key, child in pairs}
        if isinstance(item, set | frozenset):
            return {_hashable(copied(child, depth + 1)) for child in item}
        if isinstance(item, list | tuple):
            children = [copied(child, depth + 1) for child in item]
            return children if isinstance(item, list) else tuple(children)
        return item

    return copied(value, 0)


def _hashable(item: Any) -> Any:
    try:
        hash(item)
    except TypeError:
        return repr(item)
    return item
