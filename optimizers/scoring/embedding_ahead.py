"""Embedding the next inputs of a long job together, where one at a time would be slow."""

import asyncio
from collections.abc import Sequence
from typing import Any

import dspy

from stratagem.modules.classifier import Classifier
from stratagem.runtime.core.loops import off_loop

_AT_ONCE = 1000


class EmbeddingAhead:
    """It does nothing unless the program is a classifier, or a cascade that starts with one."""

    def __init__(self, program: dspy.Module, inputs: Sequence[Any]) -> None:
        self._first = getattr(program, "module", program)
        self._inputs = inputs
        self._embedded = 0
        self._lock = asyncio.Lock()

    async def reach(self, position: int) -> None:
        """Await this before running the program on the input at this position."""
        async with self._lock:
            if isinstance(self._first, Classifier) and position >= self._embedded:
                self._embedded = position + _AT_ONCE
                upcoming = self._inputs[position : self._embedded]
                await off_loop(lambda: self._first._embed_ahead(upcoming))
