"""Carrying a model's tokenizer and chat template into its GGUF."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from stratagem.runtime.core.errors import InputError

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class _Token(NamedTuple):
    text: str
    kind: gguf.TokenType


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    try:
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read the model's tokenizer.json in {folder}: {error}") from None
    model = tokenizer["model"]
    if model.get("type") != "BPE":
        raise InputError("Only BPE tokenizers can be converted. Name a GGUF of the model instead.")
    # llama.cpp runs a tokenizer that falls back on bytes as SentencePiece.
    pieces = bool(model.get("byte_fallback"))

    unused = dict.fromkeys(range(size), _Token("", gguf.TokenType.UNUSED))
    entries = unused | _entries(tokenizer, pieces)
    tokens = [entries[index].text or f"[PAD{index}]" for index in range(size)]
    writer.add_tokenizer_model("llama" if pieces else "gpt2")
    writer.add_tokenizer_pre("default" if pieces else _splitter(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types([entries[index].kind for index in range(size)])
    if pieces:
        writer.add_token_scores(_scores(tokens, model["merges"]))

    special = gguf.SpecialVocab(folder, load_merges=not pieces, n_vocab=size)
    if not special.chat_template:
        raise InputError("This model has no chat template. Choose its Instruct or Chat version.")
    special.add_to_gguf(writer, quiet=True)


def _entries(tokenizer: dict[str, Any], pieces: bool) -> dict[int, _Token]:
    kind = gguf.TokenType
    tokens = {
        index: _Token(text, kind.BYTE if pieces and _BYTE.fullmatch(text) else kind.NORMAL)
        for text, index in tokenizer["model"]["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", []):
        its_kind = kind.CONTROL if added["special"] else kind.USER_DEFINED
        tokens[added["id"]] = _Token(added["content"], its_kind)
    return tokens


def _splitter(tokenizer: dict[str, Any]) -> str:
    """llama.cpp's name for the way that the tokenizer splits text before it merges."""
    splitter = tokenizer.get("pre_tokenizer") or {}
    stages = splitter.get("pretokenizers", [splitter])
    kinds = [stage.get("type") for stage in stages]
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"]:
        return "smollm"
    if kinds == ["Split", "ByteLevel"] and r"\p{N}{1,3}" in stages[0]["pattern"].get("Regex", ""):
        # Llama 3's rule under two names, of which the first also puts a token before the text.
        opens = "SpecialToken" in json.dumps(tokenizer.get("post_processor"))
        return "llama-bpe" if opens else "smaug-bpe"
    raise InputError("This model's tokenizer is of an unknown kind. Name a GGUF of it instead.")


def _scores(tokens: list[str], merges: list[Any]) -> list[float]:
    """SentencePiece merges by falling score, where BPE merges in the order of its list."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]
