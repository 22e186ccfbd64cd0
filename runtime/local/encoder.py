"""A sentence-transformers model, read from its files: texts in, unit vectors out."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.local.bert import Bert, Floats

_BATCH_TOKENS = 512


class Encoder:
    """`find` gives the path of one of the model's files. The weights are asked for last."""

    def __init__(self, name: str, find: Callable[[str], Path]) -> None:
        self._name = name
        self._find = find
        try:
            self._load()
        except InputError:
            raise
        except KeyError as missing:
            raise InputError(f"The embedder {name} lacks {missing}. Download it again.") from None
        except (OSError, ValueError, TypeError, IndexError, SafetensorError) as error:
            raise InputError(
                f"The embedder {name} is damaged ({error}). Download it again."
            ) from None

    def __call__(self, texts: Sequence[str]) -> Floats:
        encodings = self._tokenizer.encode_batch([self._prepared(text) for text in texts])
        # Texts of one length go together, so that there is no padding to compute or to mask.
        rows_by_length = defaultdict(list)
        for row, encoding in enumerate(encodings):
            rows_by_length[len(encoding)].append(row)
        vectors = np.empty((len(texts), self._bert.width), dtype=np.float32)
        for length, rows in rows_by_length.items():
            step = max(_BATCH_TOKENS // length, 1)
            for start in range(0, len(rows), step):
                batch = rows[start : start + step]
                tokens = np.array([encodings[row].ids for row in batch])
                states = self._bert(tokens)
                vectors[batch] = states.mean(axis=1) if self._pools_by_mean else states[:, 0]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def _prepared(self, text: str) -> str:
        text = text.strip().encode(errors="replace").decode()  # The tokenizer refuses surrogates.
        return text.lower() if self._lower_case else text

    def _load(self) -> None:
        config = dict(self._json("config.json"))
        self._check_bert(config)
        self._pools_by_mean = self._pooling_mode().startswith("mean")
        options = dict(self._json("sentence_bert_config.json"))
        self._lower_case = bool(options.get("do_lower_case"))
        positions = config["max_position_embeddings"]
        tokenizer = Tokenizer.from_file(self._find("tokenizer.json"))
        tokenizer.padding = None
        tokenizer.truncation = Truncation(
            min(options.get("max_seq_length") or positions, positions)
        )
        self._tokenizer = tokenizer.compile()
        self._bert = Bert(config, load_file(self._find("model.safetensors")))
        self([""])  # A missing or misshapen tensor shows now.

    def _check_bert(self, config: dict[str, Any]) -> None:
        if (kind := config.get("model_type")) != "bert":
            raise self._refusal(f"is of the type {kind!r}")
        for option, usual in {"hidden_act": "gelu", "position_embedding_type": "absolute"}.items():
            if config.get(option, usual) != usual:
                raise self._refusal(f"has the {option} {config[option]!r}")

    def _pooling_mode(self) -> str:
        modules = self._json("modules.json")
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if folders.keys() - {"Normalize"} != {"Transformer", "Pooling"}:
            raise self._refusal(f"has the modules {', '.join(folders)}")
        pooling = dict(self._json(f"{folders['Pooling']}/config.json"))
        # Older files have a flag for each mode, and newer ones name the mode.
        flagged = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
        mode = pooling.get("pooling_mode") or ", ".join(flagged).replace("pooling_mode_", "")
        if mode not in ("mean", "mean_tokens", "cls", "cls_token"):
            raise self._refusal(f"pools by {mode!r}")
        return mode

    def _json(self, file: str) -> Any:
        return json.loads(self._find(file).read_bytes())

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"Only BERT models with mean or CLS pooling run here, and {self._name} {reason}. "
            "Wrap another runtime in a dspy.Embedder instead."
        )
