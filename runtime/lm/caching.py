"""Keeping unusable replies out of DSPy's cache, where a retry would only find them again."""

from collections.abc import Iterator
from contextlib import contextmanager

from dspy.utils.exceptions import AdapterParseError

from stratagem.runtime.bridge.retention import remove_from_cache
from stratagem.runtime.core.context import current, using


def note_cache_key(key: str) -> None:
    for keys in current().cache_keys:
        keys.append(key)


@contextmanager
def uncached_if_unusable() -> Iterator[None]:
    """Drop the block's replies from DSPy's cache if it ends in an unusable one."""
    context, keys = current(), list[str]()
    try:
        with using(context.but(cache_keys=(*context.cache_keys, keys))):
            yield
    except AdapterParseError:
        for key in keys:
            remove_from_cache(key)
        raise
