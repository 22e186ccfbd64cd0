"""Escaping chat markers, which llama.cpp reads as control tokens wherever they stand."""

import mmap
import re
import struct
from pathlib import Path
from typing import Any

from gguf import GGUFValueType, TokenType

# The markers of common templates, also for a model that spells them in several tokens.
_COMMON = (
    r"<(?:[|｜][^\s<>]+[|｜]?|[^\s<>]+\||/?s|/?think|(?:start|end)_of_turn|[be]os)>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
)
_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # By GGUFValueType.


def markers_of(path: Path) -> re.Pattern[str]:
    """Return a pattern for a GGUF's control tokens, and the added ones that its template uses."""
    metadata = _metadata(path)
    template = metadata.get("tokenizer.chat_template", "")
    tokens, kinds = (metadata.get(f"tokenizer.ggml.{key}", ()) for key in ("tokens", "token_type"))
    markers = {
        token
        for token, kind in zip(tokens, kinds, strict=False)
        if kind == TokenType.CONTROL or (kind == TokenType.USER_DEFINED and token in template)
        if len(token.strip()) > 1
    }
    return re.compile("|".join([_COMMON, *map(re.escape, sorted(markers))]))


def escape(text: str, markers: re.Pattern[str]) -> str:
    """Return the text with a zero-width space inside each marker."""
    return markers.sub(lambda found: f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}", text)


def _metadata(path: Path) -> dict[str, Any]:
    """Read a GGUF's header. `gguf.GGUFReader` takes many seconds over a large vocabulary."""

    def scalar(code: str) -> Any:
        return struct.unpack(f"<{code}", data.read(struct.calcsize(f"<{code}")))[0]

    def value(kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return data.read(scalar("Q")).decode(errors="replace")
        if kind == GGUFValueType.ARRAY:
            item = scalar("I")
            return [value(item) for _ in range(scalar("Q"))]
        return scalar(_SCALARS[kind])

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        data.seek(16)  # Past the magic number, the version and the count of tensors.
        return {value(GGUFValueType.STRING): value(scalar("I")) for _ in range(scalar("Q"))}
