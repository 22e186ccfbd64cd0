"""Bounding what DSPy keeps of a pattern's calls, and of replies that turned out unusable.

By default DSPy holds on to the last 10,000 calls in several lists, so that a server's memory grows
for a long time. Whoever has set another limit is left with DSPy's own behaviour.
"""

import threading
from collections import deque
from typing import Any

import dspy
from dspy.clients.base_lm import GLOBAL_HISTORY
from dspy.dsp.utils.settings import main_thread_config

from stratagem.runtime.bridge.calls import Exchange

MAX_ENTRIES = 100
_DSPY_DEFAULT = 10_000
_ours: deque[dict[str, Any]] = deque()
_lock = threading.Lock()


def add_to_history(lm: dspy.BaseLM, exchange: Exchange, *, in_a_pattern: bool) -> None:
    settings, entry = dspy.settings, exchange.entry
    if settings.disable_history or not in_a_pattern or settings.max_history_size != _DSPY_DEFAULT:
        lm.update_history(entry)
        return
    with _lock, dspy.context(max_history_size=MAX_ENTRIES):
        lm.update_history(entry)
        _ours.append(entry)
        if len(_ours) > MAX_ENTRIES:
            oldest = _ours.popleft()
            for at, each in enumerate(GLOBAL_HISTORY):
                if each is oldest:
                    del GLOBAL_HISTORY[at]
                    break


def add_to_trace(entries: list[Any]) -> None:
    """Extend the trace. The global one is kept short, since optimizers use their own."""
    trace, limit = dspy.settings.trace, dspy.settings.max_trace_size
    if trace is not None and limit > 0:
        trace.extend(entries)
        is_global = trace is main_thread_config["trace"] and limit == _DSPY_DEFAULT
        del trace[: -(MAX_ENTRIES if is_global else limit)]


def remove_from_cache(key: str) -> None:
    with dspy.cache._lock:
        dspy.cache.memory_cache.pop(key, None)
    dspy.cache.disk_cache.pop(key, None)
