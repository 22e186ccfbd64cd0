"""llama.cpp, running inside this process."""

import hashlib
import importlib.util
import os
import threading
import weakref
from pathlib import Path
from typing import Any, Literal

import dspy

from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.errors import InputError, missing_extra
from stratagem.runtime.lm.connect import on_endpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_EXTRA = ("filelock", "gguf", "huggingface_hub", "ml_dtypes", "safetensors", "xllamacpp")
_PIECES = 2048
_endpoints: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def local(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    quantization: Literal["Q4_0", "Q8_0", "F16"] | None = None,
    context: int = 8192,
    threads: int | None = None,
    cache: bool = False,
    temperature: float | None = 0.0,
    max_tokens: int | None = 1024,
    **options: Any,
) -> dspy.LM:
    """Return a model that runs in this process. It needs the `local` extra.

    Args:
        model: A `.gguf` file, a folder of Llama or Granite safetensors, a repository on the
            Hugging Face hub that holds either, or `owner/repository/file.gguf`.
        quantization: What safetensors are converted to, and which GGUF of a repository is
            taken. Safetensors default to Q8_0 under a billion weights, and Q4_0 above.
        context: The context window in tokens, if the model's own is not smaller.
        threads: By default, one for each core that this process may use, up to eight.
        cache: Whether to keep replies in DSPy's cache.
        **options: Further generation options, as for `dspy.LM`.
    """
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise missing_extra("local", f"Embedded models need {', '.join(missing)}.")
    from stratagem.runtime.local.endpoint import Embedded
    from stratagem.runtime.local.weights import find_gguf

    check_count("context", context)
    if threads is not None:
        check_count("threads", threads)
    if quantization not in (None, "Q4_0", "Q8_0", "F16"):
        raise InputError(f"quantization must be Q4_0, Q8_0 or F16, not {quantization!r}.")
    name, path = find_gguf(os.fspath(model), quantization)
    identity = (_sampled(path), context)
    with _lock:  # Models on the same file share its memory.
        if (endpoint := _endpoints.get((identity, threads))) is None:
            endpoint = _endpoints[identity, threads] = Embedded(path, context, threads)
    lm = on_endpoint(
        name,
        endpoint,
        identity=identity,
        cache=cache,
        retries=0,
        temperature=temperature,
        max_tokens=max_tokens,
        **options,
    )
    lm.prices, lm.embedded = (0.0, 0.0), True
    source = str(Path(model).absolute()) if Path(model).exists() else os.fspath(model)
    sizes = {"quantization": quantization, "context": context, "threads": threads}
    lm.opened_with = {"model": source, **sizes}
    return lm


def _sampled(path: Path) -> str:
    """Return a digest of evenly spaced samples of the file."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for piece in range(_PIECES):
            file.seek(size * piece // _PIECES)
            digest.update(file.read(4096))
    return f"{size}/{digest.hexdigest()}"
