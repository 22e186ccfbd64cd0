"""`--documents`: the index that a command gives to a RAG."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from stratagem.artifact.format import read_artifact
from stratagem.cli.output import tell
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.files import cache_folder
from stratagem.runtime.core.record import RunRecord
from stratagem.runtime.core.text import digest
from stratagem.runtime.local.embedder import LISTED_EMBEDDERS, LocalEmbedder
from stratagem.runtime.retrieval.documents import PASSAGE_SIZE, Documents
from stratagem.runtime.retrieval.loaders import INDEX_FILE
from stratagem.runtime.retrieval.vectors import Embedder

DocumentsPath = Annotated[
    Path | None,
    typer.Option("--documents", metavar="PATH", help="A folder, a file or a saved index, for RAG."),
]


def open_documents(path: Path, embedder: Embedder | None, program: Path | None) -> Documents:
    """Open a saved index, or else build one as the saved program's was built.

    An index with vectors is kept in the cache, so that the next command embeds only what changed.
    """
    if (path / INDEX_FILE).is_file():
        return Documents.load(path, embedder=embedder)
    state = read_artifact(program).state.values() if program else ()
    saved = next((s for s in state if isinstance(s, dict) and s.get("kind") == "Documents"), {})
    if embedder is None and saved.get("embedder") in LISTED_EMBEDDERS:
        embedder = LocalEmbedder(saved["embedder"])
    size = saved.get("passage_size", PASSAGE_SIZE)
    if embedder is None:
        return Documents(path, passage_size=size)
    cached, documents = cache_folder("documents") / digest(path.resolve(), size), None
    with suppress(InputError):  # It is missing, or has another embedder's vectors.
        documents = Documents.load(cached, embedder=embedder)
    if documents:
        documents.update(path)
    else:
        documents = Documents(path, embedder=embedder, passage_size=size)
    documents.save(cached)
    return documents


def stamps_of(path: Path | None) -> list[Any]:
    """Return what changes when the documents do, for a batch that is resumed."""
    files = [each for each in (path, *sorted(path.rglob("*"))) if each.is_file()] if path else []
    return [digest([(each.name, each.stat().st_mtime_ns) for each in files])] if files else []


def tell_sources(run: RunRecord) -> None:
    if names := dict.fromkeys(passage.source for passage in run.sources):
        tell(f"Sources: {', '.join(names)}")
