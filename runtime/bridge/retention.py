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

KEPT = 100
_DSPY_DEFAULT = 10_000
_ours: deque[dict[str, Any]] = deque()
_lock = threading.Lock()


def add_to_history(lm: dspy.BaseLM, exchange: Exchange, *, in_a_pattern: bool) -> None:
    settings, entry = dspy.settings, exchange.entry
    if settings.disable_history or not in_a_pattern or settings.max_history_size != _DSPY_DEFAULT:
        lm.update_history(entry)
        return
    with _lock, dspy.context(max_history_size=KEPT):
        lm.update_history(entry)
        _ours.append(entry)
        if len(_ours) > KEPT:
            oldest = _ours.popleft()
            for at, each in enumerate(GLOBAL_HISTORY):
                if each is oldest:
                    del GLOBAL_HISTORY[at]
                    break


def add_to_trace(entries: list[Any]) -> None:
    """An optimizer collects in a trace of its own. The global one is only for a look."""
    trace, most = dspy.settings.trace, dspy.settings.max_trace_size
    if trace is not None and most > 0:
        trace.extend(entries)
        is_global = trace is main_thread_config["trace"] and most == _DSPY_DEFAULT
        del trace[: -(KEPT if is_global else most)]


def remove_from_cache(key: str) -> None:
    with dspy.cache._lock:
        dspy.cache.memory_cache.pop(key, None)
    dspy.cache.disk_cache.pop(key, None)
