import json
from types import SimpleNamespace

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import stratagem as sg
from stratagem.runtime.local import weights
from stratagem.runtime.local.convert import Checkpoint

CONFIG = {
    "model_type": "llama",
    "vocab_size": 5,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 8,
    "rms_norm_eps": 1e-5,
}
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
    "added_tokens": [{"id": 3, "content": "<|end|>", "special": True}],
    "pre_tokenizer": {"type": "ByteLevel"},
}
ROWS = np.arange(32, dtype=ml_dtypes.bfloat16).repeat(32).reshape(32, 32)
LLAMA_MLP = {"model.layers.0.mlp.down_proj.weight": ROWS}
GRANITE_MLP = {
    "model.layers.0.shared_mlp.input_linear.weight": np.concatenate([ROWS, -ROWS]),
    "model.layers.0.shared_mlp.output_linear.weight": ROWS,
}
GRANITE = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"],
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "intermediate_size": 8,
    "shared_intermediate_size": 32,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.25,
    "logits_scaling": 4,
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATAGEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weights.hub, "model_info", lambda name: pytest.fail("The hub was asked."))
    return tmp_path / "cache" / "models"


def checkpoint(folder, tokenizer=TOKENIZER, mlp=LLAMA_MLP, **config):
    folder.mkdir()
    for name, content in (
        ("config", CONFIG | config),
        ("tokenizer", tokenizer),
        ("tokenizer_config", {"chat_template": "{{ messages }}", "eos_token": "<|end|>"}),
    ):
        (folder / f"{name}.json").write_text(json.dumps(content))
    tensors = {
        "model.embed_tokens.weight": ROWS[:5],
        "model.layers.0.self_attn.q_proj.weight": ROWS,
        "model.norm.weight": ROWS[1],
    }
    save_file(tensors | mlp, folder / "model.safetensors")
    return str(folder)


def test_conversion_permutes_quantizes_and_carries_the_vocabulary(tmp_path):
    name, path = weights.find_gguf(checkpoint(tmp_path / "tiny"), "Q4_0")
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert name == "tiny"
    assert [
        tensors[f"{n}.weight"].tensor_type.name
        for n in ("token_embd", "blk.0.attn_q", "output_norm")
    ] == ["Q8_0", "Q4_0", "F32"]
    query = gguf.dequantize(tensors["blk.0.attn_q.weight"].data, gguf.GGMLQuantizationType.Q4_0)
    assert query[:8, 0].round().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
    assert reader.fields["tokenizer.ggml.tokens"].contents() == [
        "a",
        "b",
        "ab",
        "<|end|>",
        "[PAD4]",
    ]
    assert reader.fields["tokenizer.ggml.eos_token_id"].contents() == 3


def test_sentencepiece_and_llama_3_rope_are_carried(tmp_path):
    tokenizer = TOKENIZER | {"model": TOKENIZER["model"] | {"byte_fallback": True}}
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 64
    _, path = weights.find_gguf(
        checkpoint(tmp_path / "tiny", tokenizer, rope_scaling=scaling), None
    )
    reader = gguf.GGUFReader(path)
    assert reader.fields["tokenizer.ggml.model"].contents() == "llama"
    assert reader.fields["tokenizer.ggml.scores"].contents()[1:3] == [-1, 0]
    assert reader.tensors[-1].data.tolist() == [1, 8]


def test_granite_keeps_its_scales_and_has_its_gate_and_up_projection_apart(tmp_path):
    _, path = weights.find_gguf(checkpoint(tmp_path / "tiny", mlp=GRANITE_MLP, **GRANITE), "F16")
    reader = gguf.GGUFReader(path)
    expected = {
        "general.architecture": "granite",
        "granite.feed_forward_length": 32,
        "granite.attention.scale": 0.125,
        "granite.embedding_scale": 12,
        "granite.residual_scale": 0.25,
        "granite.logit_scale": 4,
    }
    assert {key: reader.fields[key].contents() for key in expected} == expected
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    assert tensors["blk.0.ffn_gate.weight"].tolist() == ROWS.tolist()
    assert tensors["blk.0.ffn_up.weight"].tolist() == (-ROWS).tolist()
    assert tensors["blk.0.ffn_down.weight"].tolist() == ROWS.tolist()
    assert tensors["blk.0.attn_q.weight"][:4, 0].tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ({"num_local_experts": 64}, "experts"),
        ({"position_embedding_type": "nope"}, "no rotary position"),
        ({"model_type": "granitemoe"}, "'granitemoe'"),
    ],
)
def test_a_granite_that_cannot_be_converted_is_refused(tmp_path, change, cause):
    with pytest.raises(sg.InputError, match=f"{cause}.*Name a GGUF"):
        sg.local(checkpoint(tmp_path / "tiny", mlp=GRANITE_MLP, **GRANITE | change))


def test_an_interrupted_conversion_leaves_nothing_and_a_whole_one_is_not_redone(
    tmp_path, cache, monkeypatch
):
    folder = checkpoint(tmp_path / "tiny")

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "_quantized", interrupted)
        weights.find_gguf(folder, None)
    assert not [path for path in cache.iterdir() if path.suffix != ".lock"]
    done = weights.find_gguf(folder, None)
    monkeypatch.setattr(Checkpoint, "write_gguf", interrupted)
    assert weights.find_gguf(folder, None) == done


def test_what_a_killed_conversion_left_is_cleared(tmp_path, cache):
    _, path = weights.find_gguf(folder := checkpoint(tmp_path / "tiny"), None)
    leftover = path.rename(cache / f".{path.name}.1234.partial")
    assert weights.find_gguf(folder, None)[1].exists()
    assert not leftover.exists()


def test_a_gguf_on_the_hub_is_chosen_fetched_again_after_a_failure_and_then_needs_no_hub(
    tmp_path, monkeypatch
):
    files = ["m-Q8_0.gguf", "m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"]
    files += [f"{kind}-m-Q4_K_M.gguf" for kind in ("dflash", "dspark", "eagle3", "imatrix")]
    info = SimpleNamespace(sha="1", siblings=[SimpleNamespace(rfilename=name) for name in files])
    faults = [None, ConnectionError(), None, None]

    def download(repository, name, revision):
        if fault := faults.pop(0):
            raise fault
        (tmp_path / name).write_bytes(b"GGUF")
        return tmp_path / name

    with monkeypatch.context() as patch:
        patch.setattr(weights.hub, "model_info", lambda name: info)
        patch.setattr(weights.hub, "hf_hub_download", download)
        with pytest.raises(sg.InputError, match="run this again"):
            weights.find_gguf("owner/m", None)
        weights.find_gguf("owner/m", None)
    assert weights.find_gguf("owner/m", None) == ("owner/m", tmp_path / files[1])


def test_what_is_no_model_is_refused(tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "cut.gguf").write_bytes(b"GGUF\3\0\0\0")
    (tmp_path / "empty").mkdir()
    for model, message in (
        ("gpt-4o", "give its base URL"),
        ("models/missing.gguf", "There is no model"),
        (tmp_path / "page.gguf", "not a GGUF"),
        (tmp_path / "cut.gguf", "can't load"),
        (tmp_path / "empty", "neither a GGUF nor safetensors"),
        (checkpoint(tmp_path / "bert", model_type="bert"), "Name a GGUF"),
        (checkpoint(tmp_path / "part", num_hidden_layers=2), "lacks 'model.layers.1"),
    ):
        with pytest.raises(sg.InputError, match=message):
            sg.local(model)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(sg.InputError, match=r"pip install '\.\[local\]'"):
        sg.local()


def test_a_whole_model_is_told_from_its_draft():
    files = ["mtp-Qwen-Q4_K_M.gguf", "Qwen-MTP-Q4_K_M.gguf", "qwen-bf16.gguf", "qwen-fp16.gguf"]
    assert [weights._choose(files, each) for each in (None, "F16")] == [files[1], files[3]]
