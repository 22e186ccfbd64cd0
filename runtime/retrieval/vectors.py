"""Embedding texts, each of them once."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import cachetools
from dspy.utils.lazy_import import require

from stratagem.runtime.core.context import current
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.limits import MEGABYTE

np = require("numpy")

Embedder = Callable[[list[str]], Any]

_MAX_CACHE_BYTES = 256 * MEGABYTE
_ENTRY_OVERHEAD = 500  # Bytes, besides its vector and its text.
_PROBE = "Which model embeds this text?"

_lock = threading.Lock()
# By an embedder's id and a text. An entry holds its embedder, so that no other can get that id.
_cache = cachetools.LRUCache[tuple[int, str], tuple[Any, str, Embedder]](
    _MAX_CACHE_BYTES, getsizeof=lambda entry: entry[0].nbytes + len(entry[1]) + _ENTRY_OVERHEAD
)


def embed(embedder: Embedder, texts: Sequence[str]) -> Any:
    """Return a NumPy array with a unit vector for each text.

    The embedder is asked only for texts that neither this process nor the running search has.
    """
    with _lock:
        entries = {text: _cache.get((id(embedder), text)) for text in texts}
    found = {text: entry[0] for text, entry in entries.items() if entry}
    if missing := [text for text in entries if text not in found]:
        store = current().stored_vectors
        new = store.find(embedder, missing) if store else {}
        if unknown := [text for text in missing if text not in new]:
            made = dict(zip(unknown, _checked(embedder(unknown), len(unknown)), strict=True))
            if store:
                store.save(embedder, made)
            new |= made
        remember(embedder, new)
        found |= new
    vectors = np.array([found[text] for text in texts], dtype=np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def remember(embedder: Embedder, vectors: dict[str, Any]) -> None:
    with _lock:
        for text, vector in vectors.items():
            _cache[id(embedder), text] = np.array(vector, dtype=np.float32), text, embedder


def embedder_name(embedder: Embedder) -> str:
    """Return a hosted model's name. Any other embedder is named by its vector for a fixed text."""
    if isinstance(model := getattr(embedder, "model", None), str):
        return model
    (vector,) = embed(embedder, [_PROBE])
    # The largest dimensions stay the same under the rounding errors of another machine.
    largest = sorted((-vector.round(3)).argsort(kind="stable")[:3].tolist())
    return f"custom-{len(vector)}-{'-'.join(map(str, largest))}"


def _checked(given: Any, count: int) -> Any:
    problem = InputError(
        "An embedder must return one vector of finite numbers for each text, all of one length."
    )
    try:
        vectors = np.asarray(given, dtype=np.float32)
    except (TypeError, ValueError):
        raise problem from None
    if vectors.ndim != 2 or len(vectors) != count or not np.isfinite(vectors).all():
        raise problem
    return vectors
