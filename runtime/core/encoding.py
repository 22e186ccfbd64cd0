"""Decoding a text file whose encoding may be unknown."""

import logging
import re
from pathlib import Path

from stratagem.runtime.core.errors import InputError

logger = logging.getLogger(__name__)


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
        message = "Reading %s as %s, which gives %r. If that is wrong, name its encoding."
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
