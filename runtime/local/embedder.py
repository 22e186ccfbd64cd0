"""A sentence embedder that runs inside this process, and loads at its first call."""

import asyncio
import importlib.util
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import dspy
from dspy.utils.lazy_import import require

from stratagem.runtime.core.errors import InputError, missing_extra
from stratagem.runtime.local.hub import REPOSITORY_PATTERN, downloading

np = require("numpy")

ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LISTED_EMBEDDERS = (ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER)

_EXTRA = ("huggingface_hub", "ml_dtypes", "safetensors", "tokenizers")
_FORMS = f"Give a sentence-transformers folder, or a hub name such as {ENGLISH_EMBEDDER}."
_TEXTS_AT_ONCE = 10_000  # The more there are, the more have the same length.

_Encode = Callable[[Sequence[str]], Any]
_encoders: dict[str | Path, _Encode] = {}
_lock = threading.Lock()


class LocalEmbedder(dspy.Embedder):
    """`name` is the model's name on the hub, or its folder's name. It is never a path."""

    def __init__(self, source: str | Path) -> None:
        if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
            raise missing_extra("local", f"Embedders need {', '.join(missing)}.")
        super().__init__(self._embed, batch_size=_TEXTS_AT_ONCE, caching=False)
        self._source = source
        self.name = source.name if isinstance(source, Path) else source

    def __call__(
        self,
        inputs: str | Iterable[str],
        batch_size: int | None = None,
        caching: bool | None = None,
    ) -> Any:
        """A unit vector for each text. DSPy's cache is never used, whatever `caching` says."""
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
        return type(self), (self._source,)

    def __repr__(self) -> str:
        return f"local_embedder({self.name!r})"

    def _embed(self, texts: Sequence[str]) -> Any:
        if self._source not in _encoders:
            with _lock:
                if self._source not in _encoders:
                    _encoders[self._source] = self._load()
        return _encoders[self._source](texts)

    def _load(self) -> _Encode:
        from stratagem.runtime.local.encoder import Encoder

        if isinstance(self._source, Path):
            return Encoder(self.name, partial(_in_folder, self._source))
        return Encoder(self.name, partial(_from_hub, self._source))


def local_embedder(model: str | os.PathLike[str] = ENGLISH_EMBEDDER) -> LocalEmbedder:
    """Return a `dspy.Embedder` that runs in this process. It needs the `local` extra.

    The weights are fetched and loaded at the first call, and embedders of one model share them.

    Args:
        model: A sentence-transformers model, as a name on the Hugging Face hub or a folder. It
            must be a BERT encoder with mean pooling.
    """
    if isinstance(model, str | os.PathLike) and model:
        if (folder := Path(model).expanduser()).is_dir():
            _in_folder(folder, "config.json")
            return LocalEmbedder(folder.resolve())
        if isinstance(model, str) and re.fullmatch(REPOSITORY_PATTERN, model):
            return LocalEmbedder(model)
    raise InputError(f"There is no embedder {str(model)!r}. {_FORMS}")


def listed_name(embedder: object) -> str | None:
    """Its name, if it is one of the few that an artifact may name."""
    source = embedder._source if isinstance(embedder, LocalEmbedder) else None
    return str(source) if source in LISTED_EMBEDDERS else None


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
    """The hub is asked only for a file that isn't here yet."""
    import huggingface_hub as hub

    with downloading(f"{repository}/{file}", _FORMS):
        cached = hub.try_to_load_from_cache(repository, file)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repository, file))
