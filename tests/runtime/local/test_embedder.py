import asyncio
import copy
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dspy
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import stratagem as sg
from stratagem.runtime.local import encoder
from stratagem.runtime.local.bert import Bert

WIDTH = 8
CONFIG = {
    "model_type": "bert",
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}
MODULES = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]
VOCABULARY = {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "b": 4, "c": 5}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "model": {
        "type": "WordPiece",
        "vocab": VOCABULARY,
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    },
}
FILES = {
    "tokenizer.json": TOKENIZER,
    "config.json": CONFIG,
    "modules.json": MODULES,
    "sentence_bert_config.json": {"max_seq_length": 6},
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
}


def random_weights():
    shapes = {
        "embeddings.word_embeddings.weight": (len(VOCABULARY), WIDTH),
        "embeddings.position_embeddings.weight": (16, WIDTH),
        "embeddings.token_type_embeddings.weight": (2, WIDTH),
    }
    layer = "encoder.layer.0"
    dense = [f"attention.self.{part}" for part in ("query", "key", "value")]
    for name in (*dense, "attention.output.dense", "intermediate.dense", "output.dense"):
        shapes |= {f"{layer}.{name}.weight": (WIDTH, WIDTH), f"{layer}.{name}.bias": (WIDTH,)}
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        shapes |= {f"{name}.LayerNorm.weight": (WIDTH,), f"{name}.LayerNorm.bias": (WIDTH,)}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "tiny"
    (folder / "1_Pooling").mkdir(parents=True)
    for name, content in FILES.items():
        (folder / name).write_text(json.dumps(content))
    save_file(random_weights(), folder / "model.safetensors")
    return folder


def test_vectors_have_unit_length_and_do_not_depend_on_the_batch(folder):
    embedder = sg.local_embedder(folder)
    texts = ["a b", "", "c", "b a", "a b c " * 5000, "退款 \ud800"]
    vectors = embedder(texts * 200)
    assert isinstance(embedder, dspy.Embedder)
    assert vectors.dtype == np.float32
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert np.allclose(vectors, [embedder(text) for text in texts] * 200, atol=1e-5)
    assert not np.allclose(embedder("a b"), embedder("b a"), atol=1e-3)
    assert np.allclose(asyncio.run(embedder.acall(texts)), embedder(texts))
    assert embedder([]).shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("e5-small-v2", "README.md", ""),
        ("renamed", "README.md", 'Each text starts with "query: " or "passage: ".'),
    ],
)
def test_e5_gets_the_prefixes_of_its_card(folder, name, file, content):
    (folder / file).write_text(content)
    embedder = sg.local_embedder(folder := folder.rename(folder.with_name(name)))
    assert embedder._prefixes["passage"] == "passage: "
    assert embedder.for_queries is embedder
    assert np.allclose(embedder("a"), sg.local_embedder(folder, prefixes={})("query: a"))


def test_queries_and_passages_get_the_prefixes_of_the_config(folder):
    bare = sg.local_embedder(folder)
    assert bare.for_queries is bare.for_passages is bare
    config = {"prompts": {"query": "a ", "document": "b "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    embedder = sg.local_embedder(folder)
    passages = pickle.loads(pickle.dumps(embedder.for_passages))
    vectors = [embedder("c"), embedder.for_queries("c"), passages("c")]
    assert np.allclose(vectors, bare(["c", "a c", "b c"]), atol=1e-5)
    with pytest.raises(sg.InputError):
        sg.local_embedder(folder, prefixes={"question": "a "})


def test_pooling_by_the_first_token(folder):
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    first = Bert(CONFIG, random_weights())(np.array([[1, 3, 2]]))[0, 0]
    assert np.allclose(sg.local_embedder(folder)("a"), first / np.linalg.norm(first), atol=1e-5)


def test_a_text_is_cut_at_the_length_that_the_model_names(folder):
    embedder = sg.local_embedder(folder)
    assert np.allclose(embedder("a a a b"), embedder("a a a b c"))
    assert not np.allclose(embedder("a a a"), embedder("a a a b"), atol=1e-3)


def test_the_weights_load_once_and_at_the_first_call(folder, monkeypatch):
    loads = []
    load_file = encoder.load_file
    monkeypatch.setattr(encoder, "load_file", lambda path: loads.append(path) or load_file(path))
    embedders = [sg.local_embedder(folder) for _ in range(8)]
    assert loads == []
    with ThreadPoolExecutor(8) as pool:
        vectors = list(pool.map(lambda embedder: embedder("a"), embedders))
    assert len(loads) == 1
    assert np.allclose(vectors, vectors[0])


def test_making_one_imports_no_runtime():
    code = "import sys, stratagem as sg; sg.local_embedder(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"huggingface_hub", "safetensors", "tokenizers"}.intersection(modules)


def test_it_has_a_name_and_is_copied_without_its_weights(folder):
    embedder = sg.local_embedder(folder)
    vector = embedder("a")
    assert embedder.name == "tiny"
    assert sg.local_embedder().name == "sentence-transformers/all-MiniLM-L6-v2"
    assert copy.deepcopy(embedder) is embedder
    assert len(pickle.dumps(embedder)) < 500
    assert np.allclose(pickle.loads(pickle.dumps(embedder))("a"), vector)


def test_a_failed_download_is_tried_again_and_files_that_are_here_need_no_hub(folder, monkeypatch):
    def offline(repository, file):
        raise ConnectionError

    embedder = sg.local_embedder("owner/tiny")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(sg.InputError, match="Can't download owner/tiny"):
        embedder("a")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, f: str(folder / f))
    assert embedder("a").shape == (WIDTH,)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", CONFIG | {"model_type": "mpnet"}, "of the type 'mpnet'"),
        ("config.json", CONFIG | {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("config.json", CONFIG | {"num_hidden_layers": 2}, "lacks 'encoder.layer.1"),
        ("modules.json", [*MODULES, {"type": "models.Dense", "path": "2"}], "Pooling, Dense"),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pools by 'max'"),
        ("tokenizer.json", "nonsense", "damaged"),
        ("model.safetensors", "nonsense", "damaged"),
    ],
)
def test_a_model_that_cannot_run_is_refused(folder, file, content, message):
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(sg.InputError, match=message):
        sg.local_embedder(folder)(["a"])


def test_what_is_no_embedder_is_refused_at_once(tmp_path):
    for model in ("all-MiniLM-L6-v2", "", None, tmp_path / "missing", "./models/missing"):
        with pytest.raises(sg.InputError, match="There is no embedder"):
            sg.local_embedder(model)
    with pytest.raises(sg.InputError, match=r"has no config\.json"):
        sg.local_embedder(tmp_path)


@pytest.mark.parametrize("inputs", [None, ["a", None]])
def test_what_is_no_text_is_refused(folder, inputs):
    with pytest.raises(sg.InputError, match="takes texts, not NoneType"):
        sg.local_embedder(folder)(inputs)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(sg.InputError, match=r"pip install '\.\[local\]'"):
        sg.local_embedder()
