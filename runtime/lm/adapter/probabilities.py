"""Label probabilities, computed from the log probabilities of one reply's tokens.

At each token of the label that was written, the server lists what else the model might have
written. Such an alternative leads to some of the labels, and they share its probability.
"""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

_BEFORE_THE_VALUE = re.compile(rb'"\s*:\s*')
_IMPOSSIBLE = -1000.0  # Some servers list the tokens that the schema forbids, at -9999.


def label_probabilities(
    tokens: Sequence[Any], field: str, labels: Sequence[Any], written: int
) -> list[float] | None:
    """Return a probability for each label, or None if the tokens don't determine them.

    Args:
        labels: As JSON data.
        written: The position among them of the label that the reply holds.
    """
    spellings = [json.dumps(label, ensure_ascii=False).encode() for label in labels]
    reply = b"".join(map(_bytes_of, tokens))
    keys = list(re.finditer(b'"' + re.escape(field.encode()) + rb'(?="\s*:)', reply))
    if not keys or not any(token.top for token in tokens):
        return None
    start, everything = keys[-1].end(), range(len(labels))
    if _labels_begun(reply[start:], spellings, everything) != [written]:
        return None  # Tokens are missing, as llama.cpp's are within a Chinese character.

    found = [0.0] * len(labels)
    possible, left, so_far = list(everything), 1.0, b""
    for token in tokens:
        before, so_far = so_far, so_far + _bytes_of(token)
        still_possible = _labels_begun(so_far[start:], spellings, possible)
        if len(so_far) <= start:
            continue
        branches = [
            (math.exp(other.logprob), reached)
            for other in token.top
            if _bytes_of(other) != _bytes_of(token) and other.logprob > _IMPOSSIBLE
            if (reached := _labels_begun((before + _bytes_of(other))[start:], spellings, possible))
            if reached != possible
        ]
        own = math.exp(max(token.logprob, _IMPOSSIBLE / 10))
        total = own + sum(probability for probability, _ in branches)
        for probability, reached in branches:
            for label in reached:
                found[label] += left * probability / total / len(reached)
        possible, left = still_possible, left * own / total
        if len(possible) == 1:
            break
    found[written] += left
    return found


def _labels_begun(text: bytes, spellings: list[bytes], among: Sequence[int]) -> list[int]:
    """Return the labels that can complete `text`, which starts at the key's closing quote."""
    if (separator := _BEFORE_THE_VALUE.match(text)) is None:
        return list(among) if re.fullmatch(rb'("\s*)?', text) else []
    value = text[separator.end() :]
    return [
        label
        for label in among
        if spellings[label].startswith(value)
        or (value.startswith(spellings[label]) and not value[len(spellings[label]) :][:1].isdigit())
    ]


def _bytes_of(token: Any) -> bytes:
    return bytes(token.bytes) if token.bytes else str(token.token).encode(errors="replace")
