"""Search over the user's own documents."""

import re
from collections.abc import Iterable, Iterator, Mapping

from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.retrieval.index import Index
from stratagem.runtime.retrieval.vectors import Embedder
from stratagem.runtime.tools.declaring import read_only
from stratagem.runtime.tools.tool import Tool

_PASSAGE = 1000
_SENTENCE_END = re.compile(r"(?<=[。！？\n])|(?<=[.!?] )")


def document_search(
    documents: Iterable[str] | Mapping[str, str],
    *,
    k: int = 3,
    embedder: Embedder | None = None,
    name: str = "search",
    description: str = "Finds the passages that best match a query.",
) -> Tool:
    """Return a tool that gives the `k` best passages for a query.

    Args:
        documents: Texts, or texts by title. A long one is split between sentences, into passages
            of at most 1000 characters.
        embedder: A `dspy.Embedder` to match with, in place of BM25.
    """
    check_count("k", k)
    titled = documents.items() if isinstance(documents, Mapping) else [("", d) for d in documents]
    if isinstance(documents, str) or not all(isinstance(text, str) for _, text in titled):
        raise InputError("documents must be a list of texts, or a dict of texts by title.")
    passages = [
        f"{title}: {passage}" if title else passage
        for title, text in titled
        for passage in _passages(text)
    ]
    if not passages:
        raise InputError("documents holds no text. Pass at least one document.")
    index = Index(passages, embedder)

    @read_only
    def search(query: str) -> str:
        found = [passages[at] for at, score in index.ranked(query)[:k] if embedder or score > 0]
        return "\n\n".join(found) or "Nothing matches. Try other words."

    return Tool(search, name=name, description=description, max_chars=k * (_PASSAGE + 200))


def _passages(text: str) -> Iterator[str]:
    passage = ""
    for sentence in _SENTENCE_END.split(text):
        for start in range(0, len(sentence), _PASSAGE):
            piece = sentence[start : start + _PASSAGE]
            if len(passage) + len(piece) > _PASSAGE:
                yield from filter(None, [passage.strip()])
                passage = ""
            passage += piece
    yield from filter(None, [passage.strip()])
