"""Converting a language model's safetensors to a quantized GGUF, one tensor at a time."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.local.architecture import Architecture
from stratagem.runtime.local.vocabulary import write_vocabulary

CONVERTER_VERSION = 1  # Raise it when the output changes, and cached files are made again.

_Type = gguf.GGMLQuantizationType
_BLOCK = 32
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class _Source:
    """Where a tensor's weights are: in some or all of the rows of a stored tensor."""

    file: Path
    key: str
    shape: tuple[int, ...]
    first_row: int = 0

    def read(self) -> NDArray[Any]:
        with safe_open(self.file, "numpy") as file:
            stored: NDArray[Any] = file.get_tensor(self.key)
        return stored[self.first_row : self.first_row + self.shape[0]]


class Checkpoint:
    """A folder of safetensors with its config and tokenizer."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._architecture = Architecture(folder)
        self._tensors: dict[str, _Source] = {}
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118
                        shape = tuple(file.get_slice(key).get_shape())
                        self._tensors |= _by_llama_names(_Source(path, key, shape))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is damaged ({error}). Download it again.") from None

    @property
    def size(self) -> int:
        return sum(math.prod(source.shape) for source in self._tensors.values())

    def write_gguf(self, target: Path, name: str, quantization: str) -> None:
        architecture = self._architecture
        with closing(gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture.family])) as writer:
            try:
                writer.add_name(name)
                writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization}"])
                writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
                architecture.describe(writer)
                write_vocabulary(writer, self._folder, architecture.vocabulary_size)
                types = dict(self._declare(writer, getattr(_Type, quantization)))
            except KeyError as missing:
                raise InputError(
                    f"The model in {self._folder} lacks {missing}. Download it again."
                ) from None
            if (factors := architecture.rope_factors()) is not None:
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

    def _declare(self, writer: gguf.GGUFWriter, wanted: _Type) -> Iterator[tuple[str, _Type]]:
        layers = self._architecture.layers
        if absent := {f"model.layers.{n}.mlp.down_proj.weight" for n in range(layers)}.difference(
            self._tensors
        ):
            raise KeyError(min(absent))
        names = gguf.get_tensor_name_map(self._architecture.family, layers)
        output = (
            "lm_head.weight" if "lm_head.weight" in self._tensors else "model.embed_tokens.weight"
        )
        for tensor, source in self._tensors.items():
            if (name := names.get_name(tensor, try_suffixes=(".weight", ".bias"))) is None:
                raise InputError(f"Can't convert the tensor {tensor}. Name a GGUF of the model.")
            if len(source.shape) == 1:
                kind = _Type.F32
            elif source.shape[-1] % _BLOCK:
                kind = _Type.F16
            else:  # Four bits harm the output layer most.
                kind = _Type.Q8_0 if tensor == output and wanted == _Type.Q4_0 else wanted
            size = math.prod(gguf.quant_shape_to_byte_shape(source.shape, kind))
            writer.add_tensor_info(name, source.shape, np.dtype(np.float32), size, raw_dtype=kind)
            yield tensor, kind

    def _quantized(self, name: str, kind: _Type) -> NDArray[Any]:
        weights = self._tensors[name].read()
        if ".q_proj." in name:
            weights = _pair_rotary_rows(weights, self._architecture.query_heads)
        elif ".k_proj." in name:
            weights = _pair_rotary_rows(weights, self._architecture.key_heads)
        return np.concatenate(
            [
                gguf.quantize(weights[start : start + _ROWS_AT_ONCE].astype(np.float32), kind)
                for start in range(0, len(weights), _ROWS_AT_ONCE)
            ]
        )


def _by_llama_names(stored: _Source) -> dict[str, _Source]:
    """Return the tensors that a stored one holds, under a Llama checkpoint's names."""
    key = stored.key
    if key.endswith("rotary_emb.inv_freq"):  # llama.cpp works it out.
        return {}
    if "shared_mlp.input_linear" in key:  # Granite stores the gate, then the up projection.
        rows = stored.shape[0] // 2
        gate = replace(stored, shape=(rows, *stored.shape[1:]))
        return {
            key.replace("shared_mlp.input_linear", "mlp.gate_proj"): gate,
            key.replace("shared_mlp.input_linear", "mlp.up_proj"): replace(gate, first_row=rows),
        }
    return {key.replace("shared_mlp.output_linear", "mlp.down_proj"): stored}


def _pair_rotary_rows(weights: NDArray[Any], heads: int) -> NDArray[Any]:
    """The hub stores each head's rotary pairs as two halves; llama.cpp wants them side by side."""
    halves = weights.reshape(heads, 2, -1, *weights.shape[1:])
    return halves.swapaxes(1, 2).reshape(weights.shape)
