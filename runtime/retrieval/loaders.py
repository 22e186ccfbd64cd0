"""Turning files and texts into documents, and splitting those into passages."""

import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stratagem.runtime.core.errors import InputError, missing_extra
from stratagem.runtime.core.files import decode

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Mapping[str, str]
Span = tuple[int, int, str]  # The start, the end and the heading of a part of a text.

INDEX_FILE = "stratagem-index.npz"
_PARTS_PER_BLOCK = 8
_MAY_HAVE_HEADINGS = re.compile(r"^ {0,3}(#|[=-]+\s*$)", re.MULTILINE)
_FRONT_MATTER = re.compile(r"\A---\n(?!\n).*?\n---$", re.DOTALL | re.MULTILINE)


class Document(NamedTuple):
    """A text with its passages.

    Attributes:
        stamp: A file's size and time of change, which tell whether to read it again.
    """

    source: str
    title: str
    text: str
    spans: list[Span]
    stamp: str = ""


def paths_in(source: Source) -> list[Path]:
    """Return the absolute paths of the folders and files that are meant. Texts have none."""
    if isinstance(source, Mapping):
        return []
    items: list[Any] = [source] if isinstance(source, str | os.PathLike) else list(source)
    is_meant = isinstance(source, str) or any(isinstance(each, os.PathLike) for each in items)
    if not (items and (is_meant or all(map(_looks_like_path, items)))):
        return []
    paths = [Path(os.path.abspath(Path(each).expanduser())) for each in items]  # noqa: PTH100
    if not any(map(os.path.exists, paths)):
        raise InputError(
            f"There are no documents at {str(items[0])[:200]!r}. Give a folder, files, a list of "
            "texts, or a dict of texts by title."
        )
    return paths


def load_texts(texts: Iterable[Any], size: int) -> list[Document]:
    """Return a document for each text. In a list, its position is its source."""
    has_titles = isinstance(texts, Mapping)
    documents = []
    for key, given in texts.items() if isinstance(texts, Mapping) else enumerate(texts):
        if not isinstance(given, str):
            raise InputError(f"documents must be texts, but {key!r} is a {type(given).__name__}.")
        text, source = _valid(given), _valid(str(key))
        spans = _split(text, _sections(text), size)
        documents.append(Document(source, source if has_titles else "", text, spans))
    return documents


def load_files(
    paths: list[Path], size: int, known: Mapping[str, Document]
) -> tuple[list[Document], dict[str, str]]:
    """Return the documents, and why each other file was skipped. Unchanged files aren't read."""
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    documents, skipped = [], {}
    for file in dict.fromkeys(file for path in paths for file in _files_under(path)):
        source = _valid(file.relative_to(root).as_posix())
        try:
            status = file.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            if (document := known.get(source)) is None or document.stamp != stamp:
                text, sections = _read(file)
                title = source.removesuffix(file.suffix)
                document = Document(source, title, text, _split(text, sections, size), stamp)
            documents.append(document)
        except ModuleNotFoundError as error:
            skipped[source] = str(missing_extra("documents", f"It needs {error.name}."))
        except Exception as error:  # A parser may raise anything on a damaged file.
            skipped[source] = getattr(error, "strerror", None) or str(error) or repr(error)
    return documents, skipped


def split_text(text: str, size: int, overlap: int = 0) -> list[tuple[int, str]]:
    """Split at the largest units that fit, such as sentences. Return each part with its offset."""
    from semantic_text_splitter import TextSplitter

    # The splitter takes quadratic time on a long line, so it gets a block at a time.
    splitter, parts, start = TextSplitter(size, overlap), list[tuple[int, str]](), 0
    while start < len(text):
        end = start + _PARTS_PER_BLOCK * size
        found = [(start + at, part) for at, part in splitter.chunk_indices(text[start:end])]
        is_cut = end < len(text) and found and found[-1][0] > start
        start = found.pop()[0] if is_cut else end
        parts += found
    return parts


def _looks_like_path(item: Any) -> bool:
    if not isinstance(item, str) or "\n" in item:
        return False
    has_suffix = Path(item).suffix.lower() in _READERS and "://" not in item
    return (has_suffix and " " not in item) or (
        (has_suffix or os.sep in item) and os.path.exists(item)  # noqa: PTH110
    )


def _files_under(path: Path) -> Iterator[Path]:
    """Yield a folder's files in order, without hidden ones. What can't be listed is yielded too."""
    try:
        children = sorted(path.iterdir())
    except OSError:
        yield path
        return
    for child in children:
        if not (child.name.startswith((".", "~$")) or child.name == INDEX_FILE):  # ~$ is Word's.
            yield from [child] if child.is_symlink() else _files_under(child)


def _read(file: Path) -> tuple[str, list[Span]]:
    if not file.is_file():
        raise InputError("It is a link to a folder, a locked folder, or no regular file.")
    if (reader := _READERS.get(file.suffix.lower())) is None:
        raise InputError(f"Its type is none of {', '.join(_READERS)}.")
    return reader(file)


def _plain(file: Path) -> tuple[str, list[Span]]:
    if "\0" in (text := decode(file, file.read_bytes(), None)):
        raise InputError("It holds binary data, not text.")
    return text, [(0, len(text), "")]


def _markdown(file: Path) -> tuple[str, list[Span]]:
    return (text := _plain(file)[0]), _sections(text)


def _html(file: Path) -> tuple[str, list[Span]]:
    return _from_html(_plain(file)[0])


def _word(file: Path) -> tuple[str, list[Span]]:
    import mammoth

    converted = mammoth.convert_to_html(io.BytesIO(file.read_bytes()), convert_image=lambda _: [])
    return _from_html(converted.value)


def _from_html(html: str) -> tuple[str, list[Span]]:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser")
    for tag in page(["title", "nav"]):
        tag.decompose()
    options: Any = {"escape_asterisks": False, "escape_underscores": False, "heading_style": "atx"}
    converter = MarkdownConverter(strip=["a", "img", "b", "strong", "i", "em"], **options)
    return (text := _valid(converter.convert_soup(page))), _sections(text)


def _pdf(file: Path) -> tuple[str, list[Span]]:
    import pypdf

    pages = [f"{_valid(page.extract_text())}\n\n" for page in pypdf.PdfReader(file).pages]
    if not (text := "".join(pages)).strip():
        raise InputError("It has no text layer. Run OCR on it first.")
    bounds = itertools.pairwise([0, *itertools.accumulate(map(len, pages))])
    return text, [(start, end, f"page {number}") for number, (start, end) in enumerate(bounds, 1)]


_READERS: dict[str, Callable[[Path], tuple[str, list[Span]]]] = {
    **dict.fromkeys([".md", ".markdown", ".mdx"], _markdown),
    **dict.fromkeys([".txt", ".rst"], _plain),
    **dict.fromkeys([".html", ".htm"], _html),
    ".docx": _word,
    ".pdf": _pdf,
}


def _sections(text: str) -> list[Span]:
    """Return the text under each Markdown heading, with the headings above it."""
    if not _MAY_HAVE_HEADINGS.search(text):
        return [(0, len(text), "")]
    from markdown_it import MarkdownIt

    body = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), text)
    tokens = MarkdownIt().disable("inline").parse(body)
    lines = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", text)), len(text)]
    sections, above, start, heading_start = [], dict[str, str](), 0, 0
    headings = [
        (opening.tag, inline.content, lines[opening.map[0]], lines[opening.map[1]])
        for opening, inline in itertools.pairwise(tokens)
        if opening.type == "heading_open" and opening.map and not opening.level
    ]
    for level, name, line_start, line_end in [*headings, ("", "", len(text), len(text))]:
        # A heading with nothing under it is its own text.
        is_bare = above and level <= max(above) and not text[start:line_start].strip()
        sections.append(
            (heading_start if is_bare else start, line_start, " > ".join(above.values()))
        )
        above = {tag: each for tag, each in above.items() if tag < level} | {level: name[:200]}
        heading_start, start = line_start, line_end
    return sections


def _split(text: str, sections: list[Span], size: int) -> list[Span]:
    return [
        (start + offset, start + offset + len(part), heading)
        for start, end, heading in sections
        for offset, part in split_text(text[start:end], size)
    ]


def _valid(text: str) -> str:
    """Replace lone surrogates, which UTF-8 can't hold. Offsets stay the same."""
    return text.encode(errors="replace").decode()
