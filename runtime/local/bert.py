"""The forward pass of a BERT encoder, in numpy."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Bert:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]]) -> None:
        self.width: int = config["hidden_size"]
        self._layers: int = config["num_hidden_layers"]
        self._heads: int = config["num_attention_heads"]
        self._epsilon: float = config.get("layer_norm_eps", 1e-12)
        self._weights: dict[str, Floats] = {
            name.removeprefix("bert."): tensor.astype(np.float32, copy=False)
            for name, tensor in weights.items()
        }

    def __call__(self, tokens: NDArray[np.int64]) -> Floats:
        """Return a vector for each token. `tokens` has a row for each text, and no padding."""
        texts, length = tokens.shape
        states = self._weights["embeddings.word_embeddings.weight"][tokens]
        states += self._weights["embeddings.position_embeddings.weight"][:length]
        states += self._weights["embeddings.token_type_embeddings.weight"][0]
        # With a row for each token, a dense layer is one product of matrices.
        states = self._normalized("embeddings", states.reshape(-1, self.width))
        for index in range(self._layers):
            layer = f"encoder.layer.{index}"
            attended = self._attention(f"{layer}.attention.self", states, texts)
            states += self._dense(f"{layer}.attention.output.dense", attended)
            states = self._normalized(f"{layer}.attention.output", states)
            widened = _gelu(self._dense(f"{layer}.intermediate.dense", states))
            states += self._dense(f"{layer}.output.dense", widened)
            states = self._normalized(f"{layer}.output", states)
        return states.reshape(texts, length, self.width)

    def _attention(self, name: str, states: Floats, texts: int) -> Floats:
        head_size = self.width // self._heads

        def by_head(part: str) -> Floats:
            projected = self._dense(f"{name}.{part}", states)
            return projected.reshape(texts, -1, self._heads, head_size).swapaxes(1, 2)

        scores = by_head("query") @ by_head("key").swapaxes(2, 3) / math.sqrt(head_size)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
        attended: Floats = shares @ by_head("value")
        return attended.swapaxes(1, 2).reshape(states.shape)

    def _dense(self, name: str, states: Floats) -> Floats:
        result = states @ self._weights[f"{name}.weight"].T
        result += self._weights[f"{name}.bias"]
        return result

    def _normalized(self, name: str, states: Floats) -> Floats:
        result: Floats = states - states.mean(axis=-1, keepdims=True)
        result /= np.sqrt(np.square(result).mean(axis=-1, keepdims=True) + self._epsilon)
        result *= self._weights[f"{name}.LayerNorm.weight"]
        result += self._weights[f"{name}.LayerNorm.bias"]
        return result


def _gelu(values: Floats) -> Floats:
    """GELU in its tanh form, worked out in place. The exact form's erf is far slower."""
    result = np.square(values)
    result *= 0.044715
    result += 1
    result *= values
    result *= math.sqrt(2 / math.pi)
    np.tanh(result, out=result)
    result += 1
    result *= values
    result *= 0.5
    return result
