"""The embeddings of a search, kept among its replies so that it needn't pay for them again."""

import base64
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stratagem.runtime.core.text import digest

if TYPE_CHECKING:
    from stratagem.optimizers.storage.store import Store

_NUMBER = "<f4"


class SearchVectors:
    """`fingerprints` has those of the program's embedders, by id. No other's vectors are kept."""

    def __init__(self, store: "Store", fingerprints: Mapping[int, str]) -> None:
        self._store = store
        self._fingerprints = fingerprints

    def find(self, embedder: Any, texts: Sequence[str]) -> dict[str, Any]:
        if id(embedder) not in self._fingerprints:
            return {}
        stored = {text: self._store.reply(self._key(embedder, text)) for text in texts}
        return {
            text: np.frombuffer(base64.b64decode(data["vector"]), _NUMBER)
            for text, data in stored.items()
            if data
        }

    def save(self, embedder: Any, vectors: Mapping[str, Any]) -> None:
        for text, vector in vectors.items() if id(embedder) in self._fingerprints else ():
            encoded = base64.b64encode(vector.astype(_NUMBER).tobytes()).decode()
            self._store.save_reply(self._key(embedder, text), {"vector": encoded})

    def _key(self, embedder: Any, text: str) -> str:
        return digest("vector", self._fingerprints[id(embedder)], text)
