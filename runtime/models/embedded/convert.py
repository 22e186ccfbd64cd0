"""Converting Llama-family safetensors to a quantized GGUF, one tensor at a time."""

import json
import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open

from stratagem.runtime.common.errors import InputError
from stratagem.runtime.models.embedded.vocabulary import write_vocabulary

CONVERTER_VERSION = 1  # Raise it when the output changes, and cached files are made again.

_Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
}
_BLOCK = 32
_ROWS_AT_ONCE = 2048


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Can't read the model's config.json in {folder}: {error}") from None
    kind, scaling = config.get("model_type"), _rope(config)["rope_type"]
    if kind not in _ARCHITECTURES or "quantization_config" in config:
        raise InputError(
            f"Only unquantized {', '.join(_ARCHITECTURES)} safetensors can be converted, "
            f"and this model is {kind!r}. Name a GGUF of it instead."
        )
    if scaling not in ("default", "llama3"):
        raise InputError(f"Can't convert {scaling!r} rope scaling. Name a GGUF of the model.")
    return config


class Checkpoint:
    """A folder of safetensors with its config and tokenizer."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = read_config(folder)
        self._tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118
                        if not name.endswith("rotary_emb.inv_freq"):
                            self._tensors[name] = path, tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is damaged ({error}). Download it again.") from None

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self._tensors.values())

    def write_gguf(self, target: Path, name: str, quantization: str) -> None:
        architecture = _ARCHITECTURES[self._config["model_type"]]
        with closing(gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
            try:
                writer.add_name(name)
                writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization}"])
                self._describe(writer)
                write_vocabulary(writer, self._folder, self._config["vocab_size"])
                types = dict(self._declare(writer, architecture, getattr(_Type, quantization)))
            except KeyError as missing:
                raise InputError(
                    f"The model in {self._folder} lacks {missing}. Download it again."
                ) from None
            if (factors := self._rope_factors()) is not None:
                writer.add_tensor_info(
                    "rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            title = f"Converting {name} to {quantization}"
            for tensor, kind in track(types.items(), title, console=Console(stderr=True)):
                writer.write_tensor_data(self._quantized(tensor, kind))
            if factors is not None:
                writer.write_tensor_data(factors)

    @property
    def _heads(self) -> tuple[int, int]:
        heads = self._config["num_attention_heads"]
        return heads, self._config.get("num_key_value_heads") or heads

    @property
    def _head_size(self) -> int:
        return int(self._config.get("head_dim") or self._config["hidden_size"] // self._heads[0])

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(self._heads[0])
        writer.add_head_count_kv(self._heads[1])
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(float(_rope(config)["rope_theta"]))
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    def _declare(
        self, writer: gguf.GGUFWriter, architecture: gguf.MODEL_ARCH, wanted: _Type
    ) -> Iterator[tuple[str, _Type]]:
        layers = self._config["num_hidden_layers"]
        if absent := {f"model.layers.{n}.mlp.down_proj.weight" for n in range(layers)}.difference(
            self._tensors
        ):
            raise KeyError(min(absent))
        names = gguf.get_tensor_name_map(architecture, layers)
        output = (
            "lm_head.weight" if "lm_head.weight" in self._tensors else "model.embed_tokens.weight"
        )
        for tensor, (_, shape) in self._tensors.items():
            if (name := names.get_name(tensor, try_suffixes=(".weight", ".bias"))) is None:
                raise InputError(f"Can't convert the tensor {tensor}. Name a GGUF of the model.")
            if len(shape) == 1:
                kind = _Type.F32
            elif shape[-1] % _BLOCK:
                kind = _Type.F16
            else:  # Four bits harm the output layer most.
                kind = _Type.Q8_0 if tensor == output and wanted == _Type.Q4_0 else wanted
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
            yield tensor, kind

    def _quantized(self, name: str, kind: _Type) -> NDArray[Any]:
        with safe_open(self._tensors[name][0], "numpy") as file:
            weights = file.get_tensor(name)
        # The hub stores each head's rotary pairs as two halves; llama.cpp wants them side by side.
        for projection, heads in zip((".q_proj.", ".k_proj."), self._heads, strict=True):
            if projection in name:
                halves = weights.reshape(heads, 2, -1, *weights.shape[1:])
                weights = halves.swapaxes(1, 2).reshape(weights.shape)
        return np.concatenate(
            [
                gguf.quantize(weights[start : start + _ROWS_AT_ONCE].astype(np.float32), kind)
                for start in range(0, len(weights), _ROWS_AT_ONCE)
            ]
        )

    def _rope_factors(self) -> NDArray[np.float32] | None:
        """Llama 3 slows its long wavelengths by `factor`, keeps the short, and blends between."""
        rope = _rope(self._config)
        if rope["rope_type"] != "llama3":
            return None
        exponents = np.arange(0, self._head_size, 2) / self._head_size
        turns = rope["original_max_position_embeddings"] / (
            2 * np.pi * rope["rope_theta"] ** exponents
        )
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), dtype=np.float32)


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    defaults = {
        "rope_theta": config.get("rope_theta", 10_000),
        "rope_type": given.get("type", "default"),
    }
    return defaults | given
