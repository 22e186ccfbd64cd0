"""The retrieval step of a pattern, with the settings that a compile tunes."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import dspy
from dspy.predict.parameter import Parameter

from stratagem.runtime.authoring.tuned import Tunable
from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.citations import add_sources
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.history import SYSTEM_ROLES, TOOL_RESULTS, entries_of
from stratagem.runtime.core.loops import off_loop
from stratagem.runtime.core.media import holds_media
from stratagem.runtime.core.record import Step
from stratagem.runtime.core.text import text_of
from stratagem.runtime.retrieval.documents import MIX, Documents, check_search, settings_difference
from stratagem.runtime.retrieval.index import terms
from stratagem.runtime.retrieval.loaders import Source, split_text
from stratagem.runtime.run.hooks import Hook
from stratagem.runtime.run.run import Run
from stratagem.signatures.rag import Passage

_K = (3, 1, 2, 4, 6, 8)
_MIXES = (MIX, 0.0, 0.25, 0.75, 1.0)
_WINDOWS = (None, 250, 500, 2000)
_CONTEXT_ENTRIES, _CONTEXT_CHARACTERS = 4, 300
_TEXT_KEYS = ("text", "long_text", "content", "page_content")


@dataclass(frozen=True, kw_only=True)
class Retrieval(Step):
    """A search, and the passages that it gave, the best first."""

    query: str
    passages: tuple[Passage, ...]


class Retriever(dspy.Module):
    """Finds passages in `Documents`, or with a retriever of the user's.

    Its options are those of `RAG`. Each is a `Tunable`, which has one choice if a value is given.
    """

    def __init__(
        self,
        documents: Documents | Source | Callable[..., Any],
        *,
        k: int | None = None,
        hops: int | None = None,
        mix: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        check_search(1 if k is None else k, mix or 0, 1 if hops is None else hops)
        if window is not None:
            check_count("window", window)
        self.index = _Index(documents)
        own = self.index.documents
        if own is None and (hops not in (None, 1) or mix):
            raise InputError(
                "hops and mix need Documents. With your own retriever, leave them out."
            )
        self.k = Tunable(_K if k is None else [k])
        self.hops = Tunable([hops] if hops else [2, 1] if own else [1])
        self.mix = Tunable(
            [mix] if mix is not None else _MIXES if own and own.settings.embedder else [0.0]
        )
        self.window = Tunable(_WINDOWS if window is None else [window])

    async def retrieve(self, run: Run, inputs: Mapping[str, Any]) -> Retrieval:
        """Search for these inputs. Record the step in the run, and the passages as its sources."""
        found = self.windowed(await self.search(inputs))
        add_sources(found.passages)
        run.record(found)
        return found

    async def search(self, inputs: Mapping[str, Any]) -> Retrieval:
        """Return the `k` best passages.

        With a `dspy.History` among the inputs, the query is searched for both in the context of
        the latest turns and alone, since it may be a follow-up or a new subject.
        """
        query, context = _query_and_context(inputs)
        queries = [f"{query}\n{context}\n{query}", query] if context else [query]
        k = max(self.k.value, len(queries))
        rankings = [await self.index.search(q, k, self.mix.value, self.hops.value) for q in queries]
        merged: dict[tuple[str, str], Passage] = {}
        for passage in filter(None, itertools.chain(*itertools.zip_longest(*rankings))):
            merged.setdefault((passage.source, passage.text), passage)
        query = query if terms(query) else queries[0]
        return Retrieval(role="retriever", query=query, passages=tuple(merged.values())[:k])

    def windowed(self, found: Retrieval) -> Retrieval:
        """Cut each passage to its best `window` characters, or widen it towards that size."""
        if (size := self.window.value) is None:
            return found
        coverage, shown = self.coverage(found.query), list[Passage]()
        for hit in found.passages:
            if len(hit.text) > size and (parts := split_text(hit.text, size, overlap=size // 2)):
                offset, text = max(parts, key=lambda part: coverage(part[1]))
                shown.append(replace(hit, text=text, start=hit.start + offset))
            elif not (own := self.index.documents):
                shown.append(hit)
            elif not any(p.source == hit.source and p.start <= hit.start < p.end for p in shown):
                shown.append(own.widen(hit, size))
        return replace(found, passages=tuple(shown))

    def coverage(self, query: str) -> Callable[[str], float]:
        """Return a function from a text to its share of the query's terms, weighted by IDF."""
        own = self.index.documents
        weights = {term: own.idf(term) if own else 1.0 for term in terms(query, bigrams=False)}
        total = sum(weights.values()) or 1
        return lambda text: math.fsum(weights.get(term, 0) for term in set(terms(text))) / total


class _Index(Parameter):
    """What is searched. Its saved state says how it was built, so that another kind is refused.

    Attributes:
        documents: None for a retriever of the user's.
    """

    def __init__(self, given: Any) -> None:
        self.given = given if isinstance(given, Documents) or callable(given) else Documents(given)
        self.documents = self.given if isinstance(self.given, Documents) else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    async def search(self, query: str, k: int, mix: float, hops: int) -> list[Passage]:
        found = await Hook("documents", self._search)(query, k, mix, hops)
        return [Passage(**fields) for fields in found]

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        own = self.documents
        return {"kind": "Documents", **dict(own.settings)} if own else {"kind": "retriever"}

    def load_state(self, state: Mapping[str, Any]) -> None:
        if difference := settings_difference(dict(state), self.dump_state()):
            raise InputError(
                f"The program was compiled on an index with {difference}. Build the index in the "
                "same way, or compile again."
            )

    def reset(self) -> None:
        """There is nothing for a DSPy optimizer to reset."""

    async def _search(self, query: str, k: int, mix: float, hops: int) -> list[dict[str, Any]]:
        """Return JSON data, which a paused run can keep."""
        if own := self.documents:
            return list(
                map(asdict, await off_loop(lambda: own.search(query, k, mix=mix, hops=hops)))
            )
        function: Any = self.given
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        found = await off_loop(lambda: function(query, **{"k": k} if "k" in parameters else {}))
        return list(map(asdict, _as_passages(await found if inspect.isawaitable(found) else found)))


def _as_passages(found: Any) -> list[Passage]:
    """Read what a retriever returned: a list, or a prediction with `passages`."""
    scores: Iterable[Any] = ()
    if isinstance(found, dspy.Prediction):
        found, scores = found.get("passages", found.get("docs")), found.get("scores", ())
    if isinstance(found, str | Mapping) or not isinstance(found, Iterable):
        raise InputError(f"A retriever must return a list of passages, not {type(found).__name__}.")
    return list(map(_as_passage, found, itertools.chain(scores, itertools.repeat(0))))


def _as_passage(item: Any, score: float) -> Passage:
    def first(*names: str, default: Any = "") -> Any:
        values = (item.get(n) if hasattr(item, "get") else getattr(item, n, None) for n in names)
        return next((value for value in values if value is not None), default)

    if isinstance(item, str):
        return Passage(text_of(item), score=float(score))
    if not isinstance(text := first(*_TEXT_KEYS, default=None), str):
        raise InputError(
            f"A retriever returned a {type(item).__name__} with no text. Return texts, Passage "
            "objects, or dicts with 'text' and optionally 'source' and 'score'."
        )
    labels = {name: text_of(first(name)) for name in ("title", "heading")}
    source, start = text_of(first("source", "id", "title")), int(first("start", default=0))
    return Passage(text_of(text), source, start, float(first("score", default=score)), **labels)


def _query_and_context(inputs: Mapping[str, Any]) -> tuple[str, str]:
    def texts(values: Iterable[Any]) -> list[str]:
        return [text_of(each) for each in values if each is not None and not holds_media(each)]

    own, context = [], list[str]()
    for value in inputs.values():
        if not (
            isinstance(value, dspy.History)
            or (isinstance(value, dict) and value.keys() == {"messages"})
        ):
            own.append(value)
            continue
        entries = [each for each in entries_of(value) if each.get("role") not in SYSTEM_ROLES]
        for entry in entries[-_CONTEXT_ENTRIES:]:
            context += texts(v for name, v in entry.items() if name not in ("role", TOOL_RESULTS))
    return "\n".join(texts(own)), "\n".join(text[:_CONTEXT_CHARACTERS] for text in context)
