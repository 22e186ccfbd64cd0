"""A sentence embedder that runs inside this process, and loads at its first call."""

import asyncio
import importlib.util
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import dspy
from dspy.utils.lazy_import import require

from stratagem.runtime.core.errors import InputError, missing_extra
from stratagem.runtime.local.hub import REPOSITORY_PATTERN, NotOnHubError, downloading

np = require("numpy")

ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LISTED_EMBEDDERS = (ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER)

_EXTRA = ("huggingface_hub", "ml_dtypes", "safetensors", "tokenizers")
_FORMS = f"Give a sentence-transformers folder, or a hub name such as {ENGLISH_EMBEDDER}."
_BATCH_SIZE = 10_000  # In a large batch, more texts have the same length.

_E5_PREFIXES = {"default": "query: ", "query": "query: ", "passage": "passage: "}
# By a model's name, for the families that state their prefixes only on their cards.
_FAMILY_PREFIXES = {
    r"\be5-(small|base|large)": _E5_PREFIXES,
    r"\bbge-\w+-en": {"query": "Represent this sentence for searching relevant passages: "},
    r"\bbge-\w+-zh": {"query": "为这个句子生成表示以用于检索相关文章："},
}

_Encode = Callable[[Sequence[str]], Any]
_encoders: dict[str | Path, _Encode] = {}
_lock = threading.Lock()


class LocalEmbedder(dspy.Embedder):
    """A call embeds texts for comparison with their like, as demos and a classifier need.

    Attributes:
        name: The model's name on the hub, or its folder's name. It is never a path.
    """

    def __init__(self, source: str | Path, prefixes: Mapping[str, str] | None = None) -> None:
        if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
            raise missing_extra("local", f"Embedders need {', '.join(missing)}.")
        super().__init__(self._embed, batch_size=_BATCH_SIZE, caching=False)
        self._source, self._given_prefixes = source, prefixes
        self.name = source.name if isinstance(source, Path) else source

    @cached_property
    def for_queries(self) -> Self:
        """The embedder for queries, whose vectors are compared with those of `for_passages`."""
        return self._variant("query")

    @cached_property
    def for_passages(self) -> Self:
        """The embedder for the passages that are searched."""
        return self._variant("passage")

    def __call__(
        self,
        inputs: str | Iterable[str],
        batch_size: int | None = None,
        caching: bool | None = None,
    ) -> Any:
        """Return a unit vector for each text. DSPy's cache is not used, despite `caching`."""
        texts = inputs if isinstance(inputs, str) else _listed(inputs)
        if texts == []:  # DSPy would give an array without columns.
            return self._embed([])
        return np.asarray(super().__call__(texts, batch_size, caching=False))

    async def acall(
        self,
        inputs: str | Iterable[str],
        batch_size: int | None = None,
        caching: bool | None = None,
    ) -> Any:
        return await asyncio.to_thread(self, inputs, batch_size, caching)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._given_prefixes)

    def __repr__(self) -> str:
        return f"local_embedder({self.name!r})"

    def _embed(self, texts: Sequence[str]) -> Any:
        if self._source not in _encoders:
            with _lock:
                if self._source not in _encoders:
                    _encoders[self._source] = self._load()
        prefix = self._prefixes.get("default", "")
        return _encoders[self._source]([prefix + text for text in texts])

    def _variant(self, kind: str) -> Self:
        prefix = self._prefixes.get(kind, "")
        is_same = prefix == self._prefixes.get("default", "")
        return self if is_same else type(self)(self._source, {"default": prefix})

    @cached_property
    def _prefixes(self) -> Mapping[str, str]:
        """The given prefixes, or else those that the model's family, config or card names."""
        if self._given_prefixes is not None or self._source in LISTED_EMBEDDERS:
            return self._given_prefixes or {}
        for family, prefixes in _FAMILY_PREFIXES.items():
            if re.search(family, self.name, re.IGNORECASE):
                return prefixes
        try:
            config = json.loads(self._optional_text("config_sentence_transformers.json") or "{}")
        except json.JSONDecodeError as error:
            raise InputError(f"The embedder {self.name} is damaged ({error}).") from None
        if any((prompts := config.get("prompts") or {}).values()):
            return {
                "default": prompts.get(config.get("default_prompt_name"), ""),
                "query": prompts.get("query", ""),
                "passage": prompts.get("document") or prompts.get("passage", ""),
            }
        card = self._optional_text("README.md")
        return _E5_PREFIXES if '"query: "' in card and '"passage: "' in card else {}

    def _optional_text(self, file: str) -> str:
        source = self._source
        path = source / file if isinstance(source, Path) else _optional_from_hub(source, file)
        return path.read_text("utf-8-sig", "replace") if path and path.is_file() else ""

    def _load(self) -> _Encode:
        from stratagem.runtime.local.encoder import Encoder

        if isinstance(self._source, Path):
            return Encoder(self.name, partial(_in_folder, self._source))
        return Encoder(self.name, partial(_from_hub, self._source))


def local_embedder(
    model: str | os.PathLike[str] = ENGLISH_EMBEDDER, *, prefixes: Mapping[str, str] | None = None
) -> LocalEmbedder:
    """Return a `dspy.Embedder` that runs in this process. It needs the `local` extra.

    The weights are fetched and loaded at the first call, and embedders of one model share them.

    Args:
        model: A sentence-transformers model, as a name on the Hugging Face hub or a folder. It
            must be a BERT encoder that pools by the mean or by the first token.
        prefixes: The text to put before a `"query"`, a `"passage"`, and by `"default"` before any
            other text. If not given, they are those that the model's config or card names.
    """
    if prefixes is not None and not (
        isinstance(prefixes, Mapping)
        and all(kind in _E5_PREFIXES and isinstance(text, str) for kind, text in prefixes.items())
    ):
        raise InputError(f"prefixes must map query, passage or default to text, not {prefixes!r}.")
    if isinstance(model, str | os.PathLike) and model:
        if (folder := Path(model).expanduser()).is_dir():
            _in_folder(folder, "config.json")
            return LocalEmbedder(folder.resolve(), prefixes)
        if isinstance(model, str) and re.fullmatch(REPOSITORY_PATTERN, model):
            return LocalEmbedder(model, prefixes)
    raise InputError(f"There is no embedder {str(model)!r}. {_FORMS}")


def listed_name(embedder: object) -> str | None:
    """Return the embedder's name, if it is one of the few that an artifact may name."""
    if isinstance(embedder, LocalEmbedder) and embedder._source in LISTED_EMBEDDERS:
        return None if embedder._given_prefixes else embedder.name
    return None


def _listed(inputs: Iterable[str]) -> list[str]:
    texts = list(inputs) if isinstance(inputs, Iterable) else [inputs]
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"An embedder takes texts, not {type(text).__name__}.")
    return texts


def _in_folder(folder: Path, file: str) -> Path:
    if not (folder / file).is_file():
        raise InputError(f"{folder} has no {file}. {_FORMS}")
    return folder / file


def _from_hub(repository: str, file: str) -> Path:
    """Return a file's path. It is downloaded only if the hub's cache lacks it."""
    import huggingface_hub as hub

    with downloading(f"{repository}/{file}", _FORMS):
        cached = hub.try_to_load_from_cache(repository, file)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repository, file))


def _optional_from_hub(repository: str, file: str) -> Path | None:
    """Return a file's path, or None if the repository has no such file."""
    import huggingface_hub as hub

    with suppress(NotOnHubError), downloading(f"{repository}/{file}", _FORMS):
        found = hub.try_to_load_from_cache(repository, file) or hub.hf_hub_download(
            repository, file
        )
        return Path(found) if isinstance(found, str) else None
    return None
