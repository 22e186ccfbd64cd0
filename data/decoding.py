"""A file's bytes as text."""

import logging
import re
from pathlib import Path

from stratagem.runtime.common.errors import InputError

logger = logging.getLogger(__name__)


def decode(path: Path, content: bytes, encoding: str | None) -> str:
    """The text, with every line end as a line feed."""
    encoding = encoding or _detect(path, content)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise InputError(f"There is no encoding {encoding!r}. Try utf-8 or gb18030.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}, is not {encoding} text. "
            "Save the file as UTF-8, or name its encoding (--encoding)."
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _detect(path: Path, content: bytes) -> str:
    import chardet

    found = chardet.detect(
        content,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=max(len(content), 1),
        prefer_superset=True,
    )
    encoding = found["encoding"] or "utf-8"
    if not (content.isascii() or encoding.lower().startswith("utf")):
        sample = re.search(r"[^\0-\x7f].{0,20}", content.decode(encoding, "replace"))
        said = "Reading %s as %s, which gives %r. If that is wrong, name its encoding."
        logger.warning(said, path, encoding, sample[0] if sample else "")
    return encoding
