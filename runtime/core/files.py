"""File helpers: the cache folder, decoding, and atomic writes that spare the user's files."""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stratagem.runtime.core.errors import InputError

# The head of report/page.html, in every release.
_REPORT_HEAD = re.compile(
    rb"content=\"default-src 'none'; img-src data:;[^>]*>\s*<title>[^<]* report</title>"
)
logger = logging.getLogger(__name__)


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("STRATAGEM_CACHE") or home / "stratagem").absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't create {folder}: {error.strerror}. Set STRATAGEM_CACHE.") from None
    return folder


def check_replaceable(path: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Raise InputError unless the path is free, an empty file, or a file that `is_ours` accepts."""
    try:
        if not path.exists():
            return
        is_replaceable = path.is_file() and (not path.stat().st_size or is_ours(path))
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}. Choose another path.") from None
    if not is_replaceable:
        raise InputError(
            f"{path} exists and is not {kind}, so it won't be overwritten. "
            "Move it away, or choose another path."
        )
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is write-protected. Allow writing, or choose another path.")


def check_report_path(path: Path) -> None:
    """Raise InputError if a report at this path would overwrite anything but another report."""
    check_replaceable(path, "a Stratagem report", _is_report)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_REPORT_HEAD.search(file.read(2000)))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    path = path.resolve()  # Write through a symbolic link instead of replacing it.
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def decode(path: Path, content: bytes, encoding: str | None) -> str:
    """Decode a text file, and normalize its line endings to line feeds."""
    codec = encoding or _detect_encoding(content)
    try:
        text = content.decode(codec)
    except LookupError:
        raise InputError(f"There is no encoding {codec!r}. Try utf-8 or gb18030.") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise InputError(
            f"{path}, line {line}, is not {codec} text. Correct that line, "
            "save the file as UTF-8, or name its encoding (--encoding)."
        ) from None
    if not (encoding or text.isascii() or codec.lower().startswith("utf")):
        sample = re.search(r"[^\0-\x7f].{0,20}", text)
        message = "Reading %s as %s, which gives %r. If that is wrong, save it as UTF-8."
        logger.warning(message, path, codec, sample and sample[0])
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _detect_encoding(content: bytes) -> str:
    import chardet

    encoding = chardet.detect(
        content,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=max(len(content), 1),
        prefer_superset=True,
    )["encoding"]
    if encoding and encoding.lower().startswith("utf"):
        return encoding
    # One stray byte makes chardet rule out UTF-8, which would garble all the valid text.
    runs = re.findall(r"[^\0-\x7f]+", content.decode(errors="replace"))
    is_mostly_utf8 = runs and 2 * sum("\ufffd" in run for run in runs) <= len(runs)
    return "utf-8" if is_mostly_utf8 or not encoding else encoding
