"""A file's bytes as text."""

import logging
import re
from pathlib import Path

from stratagem.runtime.common.errors import InputError

logger = logging.getLogger(__name__)

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_CHINESE = ["gb18030", "cp950"]
_WESTERN = "cp1252"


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
    """Statistics alone misread "don’t" and short Chinese, so narrow the field first."""
    if b"\0" in content[:4] or content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return _likeliest(content, _WIDE)
    lenient = content.decode("utf-8", "surrogateescape")
    broken = len(lenient) - len(lenient.encode("utf-8", "ignore").decode())
    if 4 * broken <= len(lenient) - len(lenient.encode("ascii", "ignore")):
        return "utf-8"  # If it has a few stray bytes, the error names the first.
    has_runs = re.search(rb"[\x80-\xff]{4}", content)
    is_gb2312 = "\ufffd" not in content.decode("gb2312", "replace")
    if not has_runs and (not is_gb2312 or re.search(rb"[a-z][\x80-\xff]{2}[a-z]", content)):
        found = _WESTERN
    else:
        found = _CHINESE[0] if is_gb2312 else _likeliest(content, [*_CHINESE, _WESTERN])
    if found != "utf-8":  # Otherwise nothing fits, and decoding will say where.
        sample = re.search(r".{0,10}[^\0-\x7f].{0,10}", content.decode(found, "replace"))
        said = "Reading %s as %s, which gives %r. If that is wrong, name its encoding."
        logger.warning(said, path, found, sample[0] if sample else "")
    return found


def _likeliest(content: bytes, encodings: list[str]) -> str:
    from charset_normalizer import from_bytes

    guess = from_bytes(content, cp_isolation=encodings).best()
    return guess.encoding if guess else "utf-8"
