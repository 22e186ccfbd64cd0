"""The user's documents: searching them, and saving and updating their index."""

import json
import logging
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from dspy.utils.lazy_import import require

from stratagem.runtime.core.checks import check_count, check_function, check_number
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.files import check_replaceable, replacing
from stratagem.runtime.local.embedder import LISTED_EMBEDDERS, LocalEmbedder, listed_name
from stratagem.runtime.retrieval.corpus import Corpus
from stratagem.runtime.retrieval.index import json_to_array
from stratagem.runtime.retrieval.loaders import INDEX_FILE, Source, load_files, load_texts, paths_in
from stratagem.runtime.retrieval.vectors import Embedder, embedder_name
from stratagem.signatures.rag import Passage

np = require("numpy")
logger = logging.getLogger(__name__)

Reranker = Callable[[str, list[str]], Sequence[float]]

PASSAGE_SIZE, MIX, MAX_HOPS = 1000, 0.5, 2
_MIN_PASSAGE_SIZE = 20
_RERANKED = 20
_MAX_NAMED_FILES = 20


class IndexSettings(pydantic.BaseModel, frozen=True, extra="forbid"):
    """How an index was built. A saved index and a saved program both record it."""

    version: Literal[1] = 1
    passage_size: pydantic.PositiveInt
    embedder: str | None
    reranker: bool


class Documents:
    """Documents that are split into passages and indexed for search.

    Args:
        source: A folder, a file, a list of files, a list of texts, or a dict of texts by title.
            Files are Markdown or plain text, and with the `documents` extra PDF, Word or HTML.
        embedder: A `dspy.Embedder`, or a function from texts to vectors. Search then mixes its
            cosine similarity with BM25.
        reranker: `reranker(query, texts)` returns a score for each of the best 20 passages.
        passage_size: The most characters in a passage.

    Attributes:
        skipped: For each file that could not be read, the reason. They are also logged.
    """

    def __init__(
        self,
        source: Source,
        *,
        embedder: Embedder | None = None,
        reranker: Reranker | None = None,
        passage_size: int = PASSAGE_SIZE,
    ) -> None:
        check_count("passage_size", passage_size, least=_MIN_PASSAGE_SIZE)
        self._set_up(embedder, reranker, passage_size)
        self._index(source, None)

    def __len__(self) -> int:
        """Return the number of passages."""
        return int(self._corpus.starts[-1])

    def __repr__(self) -> str:
        return f"<Documents: {len(self._corpus.documents)} documents, {len(self)} passages>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Copies of a program share its index.

    def search(self, query: str, k: int = 3, *, mix: float = MIX, hops: int = 1) -> list[Passage]:
        """Return at most `k` passages that match the query, the best first.

        Args:
            mix: The embedder's weight, from 0 (BM25 alone) to 1 (the embedder alone).
            hops: With 2, passages are ranked in pairs: the second adds words of the query that
                the first lacks, or has a title that the first names. No model is called.
        """
        if not isinstance(query, str):
            raise InputError(f"The query must be text, not {type(query).__name__}.")
        check_search(k, mix, hops)
        if self._reranker is None:
            return self._corpus.search(query, k, mix, hops)
        found = self._corpus.search(query, max(k, _RERANKED), mix, hops)
        scores = np.asarray(self._reranker(query, list(map(str, found))) if found else [])
        if (
            scores.shape != (len(found),)
            or scores.dtype.kind not in "biuf"
            or np.isnan(scores).any()
        ):
            raise InputError("A reranker must return one number for each text, in their order.")
        reranked = [replace(each, score=float(s)) for each, s in zip(found, scores, strict=True)]
        return sorted(reranked, key=lambda each: -each.score)[:k]

    def widen(self, passage: Passage, size: int) -> Passage:
        """Return the passage with its neighbours under one heading, in `size` characters."""
        return self._corpus.widen(passage, size)

    def idf(self, term: str) -> float:
        """Return the inverse document frequency of one of the index's terms."""
        return self._corpus.lexical.idf(term)

    def update(self, source: Source | None = None) -> None:
        """Make the index match its files again, or else a new `source`, which replaces the old.

        Only files that changed are read, and only new passages are embedded.
        """
        if source is None and not self._paths:
            raise InputError("These documents were given as texts. Pass them all to update().")
        self._index(self._paths if source is None else source, self._corpus)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index, with the documents' text, into a folder. It holds no pickle."""
        file, paths = Path(path) / INDEX_FILE, list(map(str, self._paths))
        header = {"settings": dict(self.settings), "paths": paths, "skipped": self.skipped}
        check_replaceable(file, "a saved index", lambda _: True)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as scratch, scratch.open("wb") as out:
                np.savez(out, header=json_to_array(header), **self._corpus.to_arrays())
        except OSError as error:
            raise InputError(
                f"Can't write {file}: {error.strerror}. Choose another folder."
            ) from None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        embedder: Embedder | None = None,
        reranker: Reranker | None = None,
    ) -> Self:
        """Open an index that `save` wrote. No document is read or embedded again.

        Args:
            embedder: Needed if it was built with one, unless that is one of the two MiniLM models.
            reranker: Needed if it had one.
        """
        if not (file := Path(path) / INDEX_FILE).is_file():
            raise InputError(f"There is no saved index in {path}. Make one with Documents.save.")
        documents = cls.__new__(cls)
        try:
            with np.load(file, allow_pickle=False) as stored:
                arrays = dict(stored)
            header = json.loads(arrays["header"].tobytes())
            saved = IndexSettings.model_validate(header["settings"])
            if embedder is None and saved.embedder in LISTED_EMBEDDERS:
                embedder = LocalEmbedder(saved.embedder)
            documents._corpus = Corpus.from_arrays(arrays, embedder if saved.embedder else None)
            documents._paths = list(map(Path, header["paths"]))
            documents.skipped = header["skipped"]
        except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
            raise InputError(
                f"{file} is damaged, or is from a later version. Build the index again."
            ) from None
        documents._set_up(embedder, reranker, saved.passage_size)
        # A reranker may be added, since the stored index doesn't depend on it.
        expected = dict(saved) | {"reranker": saved.reranker or reranker is not None}
        if difference := settings_difference(expected, dict(documents.settings)):
            raise InputError(f"{file} was built with {difference}. Pass the same to load.")
        return documents

    def _set_up(self, embedder: Embedder | None, reranker: Reranker | None, size: int) -> None:
        for name, function in ("embedder", embedder), ("reranker", reranker):
            if function is not None:
                check_function(name, function)
        self._embedder, self._reranker = embedder, reranker
        model = None if embedder is None else listed_name(embedder) or embedder_name(embedder)
        self.settings = IndexSettings(passage_size=size, embedder=model, reranker=bool(reranker))

    def _index(self, source: Source, earlier: Corpus | None) -> None:
        if not isinstance(source, str | os.PathLike | Iterable):
            raise InputError(f"documents must be a folder, files or texts, not {source!r}.")
        given: Any = list(source) if isinstance(source, Iterator) else source
        size, skipped = self.settings.passage_size, dict[str, str]()
        if paths := paths_in(given):
            known = {each.source: each for each in earlier.documents} if earlier else {}
            documents, skipped = load_files(paths, size, known)
        else:
            documents = load_texts(given, size)
        reasons = "".join(f"\n  {k}: {v}" for k, v in list(skipped.items())[:_MAX_NAMED_FILES])
        if not any(each.spans for each in documents):
            raise InputError(f"The documents hold no text. Pass at least one that does.{reasons}")
        if skipped:
            logger.warning("%d files were skipped (see `skipped`):%s", len(skipped), reasons)
        if earlier is None or documents != earlier.documents:
            self._corpus = Corpus.build(documents, self._embedder, earlier)
        self._paths, self.skipped = paths, skipped


def check_search(k: int, mix: float, hops: int) -> None:
    check_count("k", k)
    check_number("mix", mix, least=0, most=1)
    check_count("hops", hops)
    check_number("hops", hops, least=1, most=MAX_HOPS)


def settings_difference(saved: dict[str, Any], given: dict[str, Any]) -> str | None:
    """Describe the first setting that differs, if any does."""
    names = (name for name in saved | given if saved.get(name) != given.get(name))
    return next((f"{n}={saved.get(n)!r}, not {given.get(n)!r}" for n in names), None)
