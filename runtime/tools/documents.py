"""A tool that searches the user's own documents."""

from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.citations import add_sources
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.retrieval.documents import Documents
from stratagem.runtime.retrieval.loaders import Source
from stratagem.runtime.retrieval.vectors import Embedder
from stratagem.runtime.tools.declarations import read_only
from stratagem.runtime.tools.tool import Tool

_LABEL_SIZE = 200  # Characters allowed for a passage's title and heading.


def document_search(
    documents: Documents | Source,
    *,
    k: int = 3,
    embedder: Embedder | None = None,
    name: str = "search",
    description: str = "Finds the passages that best match a query.",
) -> Tool:
    """Return a tool that gives the `k` best passages for a query, and adds them to `run.sources`.

    Args:
        documents: A `Documents`, or a folder, files or texts to make one of.
        embedder: A `dspy.Embedder` to match with, besides BM25.
    """
    check_count("k", k)
    if isinstance(documents, Documents) and embedder is not None:
        raise InputError("These documents are indexed already. Pass the embedder to Documents.")
    index = (
        documents if isinstance(documents, Documents) else Documents(documents, embedder=embedder)
    )

    @read_only
    def search(query: str) -> str:
        add_sources(found := index.search(query, k))
        return "\n\n".join(map(str, found)) or "Nothing matches. Try other words."

    max_chars = k * (index.settings.passage_size + _LABEL_SIZE)
    return Tool(search, name=name, description=description, max_chars=max_chars)
