"""A language model's config.json: whether it can be converted, and how a GGUF describes it."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from stratagem.runtime.core.errors import InputError

_FAMILIES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    # Granite 4 has this type even where it has neither experts nor Mamba layers.
    "granitemoehybrid": gguf.MODEL_ARCH.GRANITE,
}


class Architecture:
    """Making one refuses a model that can't be converted, and needs only its config.json."""

    def __init__(self, folder: Path) -> None:
        try:
            self._config = dict(json.loads((folder / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Can't read the model's config.json in {folder}: {error}") from None
        kind = self._config.get("model_type")
        if kind not in _FAMILIES or "quantization_config" in self._config:
            raise InputError(
                f"Only unquantized {', '.join(_FAMILIES)} safetensors can be converted, "
                f"and this model is {kind!r}. Name a GGUF of it instead."
            )
        self.family = _FAMILIES[kind]
        if feature := self._unsupported_feature():
            raise InputError(f"Can't convert a model with {feature}. Name a GGUF of it instead.")

    @property
    def layers(self) -> int:
        return int(self._config["num_hidden_layers"])

    @property
    def vocabulary_size(self) -> int:
        return int(self._config["vocab_size"])

    @property
    def query_heads(self) -> int:
        return int(self._config["num_attention_heads"])

    @property
    def key_heads(self) -> int:
        return int(self._config.get("num_key_value_heads") or self.query_heads)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        granite = self.family == gguf.MODEL_ARCH.GRANITE
        writer.add_vocab_size(self.vocabulary_size)
        writer.add_block_count(self.layers)
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(
            config["shared_intermediate_size" if granite else "intermediate_size"]
        )
        writer.add_head_count(self.query_heads)
        writer.add_head_count_kv(self.key_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(float(self._rope["rope_theta"]))
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        if granite:
            writer.add_attention_scale(config["attention_multiplier"])
            writer.add_embedding_scale(config["embedding_multiplier"])
            writer.add_residual_scale(config["residual_multiplier"])
            writer.add_logit_scale(config["logits_scaling"])

    def rope_factors(self) -> NDArray[np.float32] | None:
        """Llama 3 slows its long wavelengths by `factor`, keeps the short, and blends between."""
        rope = self._rope
        if rope["rope_type"] != "llama3":
            return None
        exponents = np.arange(0, self._head_size, 2) / self._head_size
        turns = rope["original_max_position_embeddings"] / (
            2 * np.pi * rope["rope_theta"] ** exponents
        )
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), dtype=np.float32)

    @property
    def _head_size(self) -> int:
        return int(self._config.get("head_dim") or self._config["hidden_size"] // self.query_heads)

    @property
    def _rope(self) -> dict[str, Any]:
        given = self._config.get("rope_parameters") or self._config.get("rope_scaling") or {}
        defaults = {
            "rope_theta": self._config.get("rope_theta", 10_000),
            "rope_type": given.get("type", "default"),
        }
        return defaults | given

    def _unsupported_feature(self) -> str | None:
        if (scaling := self._rope["rope_type"]) not in ("default", "llama3"):
            return f"{scaling!r} rope scaling"
        if self.family != gguf.MODEL_ARCH.GRANITE:
            return None
        layer_types = self._config.get("layer_types") or ["mamba"]  # The hub's default.
        if not set(layer_types) <= {"attention", "full_attention"}:
            return "Mamba layers"
        if self._config.get("num_local_experts"):
            return "a mixture of experts"
        if self._config.get("position_embedding_type") != "rope":
            return "no rotary position embedding"
        return None
