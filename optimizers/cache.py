"""The response cache: each reply and embedding that a search pays for, stored under its request.

A search keeps no other state. To resume, it runs again from its start, and replays replies for as
long as there are any. So no score can be stale: other data or another prompt make other requests.
"""

import base64
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dspy.lm15 import Request

from stratagem.optimizers.fingerprints import model_fingerprint
from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.bridge.converters import request_to_dict
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.response_cache import StoredReply
from stratagem.runtime.core.text import digest

if TYPE_CHECKING:  # It imports SQLAlchemy, which loading a program must not pay for.
    from stratagem.optimizers.store import Store

_FLOAT32 = "<f4"


class ResponseCache:
    """A search's view of the store.

    Args:
        embedders: The fingerprint of each embedder whose vectors are stored, by its id.

    Attributes:
        fetching: The entry that is fetching each reply. Others that want it wait for that one.
        fetched: The keys of the replies that were paid for in this process.
        counted: The keys of the replies that the search has used.
    """

    def __init__(self, store: "Store", embedders: Mapping[int, str]) -> None:
        self.store = store
        self.fetching: dict[str, object] = {}
        self.fetched: set[str] = set()
        self.counted: set[str] = set()
        self._embedders = embedders
        self._generations: dict[str, int] = {}

    def generation(self, model: str) -> int:
        """How often the stored replies of the model with this fingerprint have been invalidated."""
        if model not in self._generations:
            self._generations[model] = self.store.get(f"generation/{model}") or 0
        return self._generations[model]

    def invalidate(self, models: Iterable[str]) -> None:
        for model in models:
            self._generations[model] = self.generation(model) + 1
            self.store.put(f"generation/{model}", self._generations[model])

    def find(self, embedder: Any, texts: Sequence[str]) -> dict[str, Any]:
        """The stored vectors of these texts."""
        import numpy as np

        known = texts if id(embedder) in self._embedders else ()
        stored = {text: self.store.get(self._vector_key(embedder, text)) for text in known}
        return {
            text: np.frombuffer(base64.b64decode(data["vector"]), _FLOAT32)
            for text, data in stored.items()
            if data
        }

    def save(self, embedder: Any, vectors: Mapping[str, Any]) -> None:
        for text, vector in vectors.items() if id(embedder) in self._embedders else ():
            encoded = base64.b64encode(vector.astype(_FLOAT32).tobytes()).decode()
            self.store.put(self._vector_key(embedder, text), {"vector": encoded})

    def _vector_key(self, embedder: Any, text: str) -> str:
        return digest("vector", self._embedders[id(embedder)], text)


class RunReplies:
    """The requests of one run. The request pipeline asks it for each one's cache entry.

    Args:
        ledger: Pays for the requests that are sent.
        fresh: Whether to bypass every cache.

    Attributes:
        usage: What the run's replies cost, whenever that was paid.
        new_usage: The same for those that no other run of the search has used.
        replayed_seconds: How long the stored ones took when they were fetched.
        replayed_models: The fingerprints of the models whose replies predate this compile.
    """

    def __init__(self, cache: ResponseCache, ledger: Ledger, *, fresh: bool = False) -> None:
        self.cache, self.ledger, self.fresh = cache, ledger, fresh
        self.new_usage = Usage()
        self.restart()

    def restart(self) -> None:
        self.usage = Usage()
        self.replayed_seconds = 0.0
        self.replayed_models: set[str] = set()
        self._asked = Counter[str]()

    def entry_for(self, call: ModelCall) -> "_Entry":
        prompt, model = call.prompt, model_fingerprint(call.lm)
        if isinstance(prompt, Request):
            prompt = request_to_dict(prompt)
        request = digest(model, prompt, call.options)
        self._asked[request] += 1  # A run that asks the same twice wants two samples.
        key = digest(request, self._asked[request])
        if generation := self.cache.generation(model):
            key = digest(key, generation)
        if generation or self.fresh:
            call.skip_cache()
        return _Entry(self, model, key)


class _Entry:
    def __init__(self, run: RunReplies, model: str, key: str) -> None:
        self.ledger = run.ledger
        self._run, self._cache, self._model, self._key = run, run.cache, model, key
        self._sent_at = time.monotonic()

    def find(self) -> StoredReply | None:
        if self._run.fresh or (data := self._cache.store.get(self._key)) is None:
            return None
        reply, is_replay = StoredReply.from_json(data), self._key not in self._cache.fetched
        if is_replay:
            self.ledger.charge(reply.usage, cached=True, cut_off=False)
        self._run.replayed_seconds += data["seconds"]
        self._receive(reply, is_replay)
        return reply

    def claim(self) -> bool:
        return self._cache.fetching.setdefault(self._key, self) is self

    def release(self) -> None:
        if self._cache.fetching.get(self._key) is self:
            del self._cache.fetching[self._key]

    def pay(self, usage: Usage) -> None:
        if usage.calls > 0:
            self._sent_at = time.monotonic()
        self._cache.store.add_usage(usage)

    def save(self, reply: StoredReply) -> None:
        if not self._run.fresh:
            seconds = round(time.monotonic() - self._sent_at, 3)
            self._cache.fetched.add(self._key)
            self._cache.store.put(self._key, reply.as_json() | {"seconds": seconds})
        self._receive(reply, is_replay=reply.cached)

    def _receive(self, reply: StoredReply, is_replay: bool) -> None:
        self._run.usage += (usage := replace(reply.usage, calls=1))
        if not (self._run.fresh or self._key in self._cache.counted):
            self._cache.counted.add(self._key)
            self._run.new_usage += usage
        if is_replay:
            self._run.replayed_models.add(self._model)
