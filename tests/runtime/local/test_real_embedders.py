"""The listed embedders, on their real weights."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

import stratagem as sg
from stratagem.data import tickets
from stratagem.runtime.local.embedder import MULTILINGUAL_EMBEDDER

pytestmark = pytest.mark.real_model

ONNX_COPY = "Xenova/all-MiniLM-L6-v2"


def test_the_english_vectors_are_those_of_onnx_runtime():
    texts = [example.text for example in tickets()[:40]]
    texts += ["", "Café №5 costs 1,299.00 😀", "我的包裹在哪里？", " ".join(texts)]
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_COPY, "tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_COPY, "onnx/model.onnx"))

    def by_onnx(text):
        tokens = np.array([tokenizer.encode(text, padding=None, truncation=Truncation(256)).ids])
        inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        }
        mean = session.run(None, inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    assert np.abs(sg.local_embedder()(texts) - [by_onnx(text) for text in texts]).max() < 1e-3


def test_the_multilingual_model_puts_a_text_next_to_its_translation():
    translations = {
        "Where is my parcel?": "我的包裹在哪里？",
        "I forgot my password.": "我忘记了密码。",
        "The weather is fine today.": "今天天气很好。",
    }
    embedder = sg.local_embedder(MULTILINGUAL_EMBEDDER)
    likeness = embedder(list(translations)) @ embedder(list(translations.values())).T
    assert likeness.diagonal().min() > 0.7
    assert likeness[~np.eye(3, dtype=bool)].max() < 0.5
