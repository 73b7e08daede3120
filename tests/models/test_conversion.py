import errno
import os
import shutil
import tracemalloc
import unicodedata
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hf_checkpoints import N_VOCAB, TEMPLATE, replace_with_sentencepiece_model, write_checkpoint
from hf_reference import engine_logits, reference_logits, relative_error
from llama_cpp import Llama
from tokenizers import Tokenizer

from localspec.engine.llama.quantize import quantize
from localspec.errors import EngineError, ModelFileError, StorageError
from localspec.gguf_header import read_header
from localspec.models import hub_cache
from localspec.models.convert.writer import convert
from localspec.models.fetch import fetch, local_path
from localspec.models.quants import CONVERTIBLE
from localspec.models.ref import resolve

REAL_CACHES = hub_cache.roots()  # before the fixtures hide them
TOKENS = np.random.default_rng(1).integers(0, 300, 48).tolist()
TEXTS = [
    "the quick brown fox jumps over the lazy dog",
    "It's 12345, or 2024-01-02; THEY'RE  there\n\n  hello   world's\tend ",
    "café cafe\u0301 😀歪 ünïcode",
    "def f(x):\r\n    return x**2  # 1234567",
]
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SMOLLM3 = {"num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1]}
GRANITE = {"num_local_experts": 5, "num_experts_per_tok": 2, "logits_scaling": 6.0}
GRANITE |= {"attention_multiplier": 0.1, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def converted(folder, quant="f32"):
    return fetch(resolve(folder, quant=quant))


def engine_tokens(path, texts):
    model = Llama(str(path), vocab_only=True, verbose=False)
    return [model.tokenize(text.encode(), add_bos=True, special=True) for text in texts]


def stored_files(home):
    return [path.name for path in home.rglob("*") if path.suffix in (".gguf", ".partial")]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "dtype": "BF16", "shards": 3}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": "F16"}),
        ("llama", {"head_dim": 32, "num_key_value_heads": 4}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False}),
        ("qwen2", {"rope_scaling": YARN}),
        ("qwen3", {}),
        ("qwen3", {"rope_scaling": {**YARN, "attention_factor": 1.5}, "tie_word_embeddings": True}),
        ("smollm3", {**SMOLLM3, "tie_word_embeddings": True, "dtype": "BF16"}),
        ("smollm3", {**SMOLLM3, "rope_scaling": YARN}),
        ("granitemoe", {**GRANITE, "tie_word_embeddings": True}),
        ("gpt2", {}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_logits_equal_an_independent_forward_pass(tmp_path, kind, options):
    folder = write_checkpoint(tmp_path, kind, **options)
    error = relative_error(engine_logits(converted(folder), TOKENS), reference_logits(folder, TOKENS))
    assert error < (2e-3 if kind == "gpt2" else 1e-4)  # ggml looks GELU up in an F16 table


@pytest.mark.parametrize("quant", CONVERTIBLE)
@pytest.mark.slow
def test_every_quantisation_stays_near_the_checkpoint(tmp_path, localspec_home, quant):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    folder = write_checkpoint(tmp_path, dtype="BF16" if quant.startswith("q4") else "F32", **sizes)
    path = converted(folder, quant)

    bits = int("".join(filter(str.isdigit, quant.split("_")[0])))
    error = relative_error(engine_logits(path, TOKENS), reference_logits(folder, TOKENS))
    assert error < max(7 / 2**bits, 0.03)  # each bit halves the rounding error
    kinds = {tensor.name: tensor.type for tensor in read_header(path).tensors}
    assert quant.upper().startswith(kinds["blk.0.attn_q.weight"])
    assert kinds["output_norm.weight"] == "F32"
    assert stored_files(localspec_home) == [path.name]


@pytest.mark.parametrize("style", ["gpt2", "smollm", "qwen2", "llama3", "sentencepiece", "tokenizer.model"])
def test_token_ids_equal_those_of_the_tokenizers_package(tmp_path, style):
    folder = write_checkpoint(tmp_path, tokenizer=style.replace("tokenizer.model", "sentencepiece"))
    reference = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    texts = TEXTS if style == "tokenizer.model" else [*TEXTS, "the<think>dog</s>over"]
    if style == "qwen2":  # llama.cpp does not apply its NFC normaliser
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    if style == "tokenizer.model":
        replace_with_sentencepiece_model(folder)
    assert engine_tokens(converted(folder), texts) == [
        list(map(int, reference.encode(text).ids)) for text in texts
    ]


def test_special_tokens_padding_and_template_are_carried_over(tmp_path):
    folder = write_checkpoint(tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    metadata = read_header(converted(folder)).metadata
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot")] == [1, 2, 0]
    assert metadata["tokenizer.chat_template"] == TEMPLATE
    assert metadata["tokenizer.ggml.tokens"].read()[-1] == f"[PAD{N_VOCAB - 1}]".encode()

    (folder / "chat_template.jinja").write_text("newer", "utf-8-sig")
    assert read_header(converted(folder)).metadata["tokenizer.chat_template"] == "newer"


def test_a_changed_checkpoint_replaces_its_conversion(tmp_path):
    first = converted(write_checkpoint(tmp_path))
    assert local_path(resolve(tmp_path, quant="f32")) == first
    second = converted(write_checkpoint(tmp_path, num_hidden_layers=1))
    assert read_header(second).metadata["llama.block_count"] == 1
    assert not first.exists()


@pytest.mark.slow
def test_memory_use_is_far_below_the_size_of_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("localspec.models.convert.architectures._CHUNK_VALUES", 1 << 16)
    folder = write_checkpoint(tmp_path / "in", intermediate_size=1 << 16, num_hidden_layers=1)
    tracemalloc.start()
    convert(folder, tmp_path / "out.gguf", "f16", name="wide")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (1 << 16) * 64 * 4 / 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "mamba"}, "model type is 'mamba'"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"hidden_act": "gelu"}, "activation"),
        ({"sliding_window": 8, "use_sliding_window": True}, "sliding window"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "every fourth"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 2}, "every fourth"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {**YARN, "beta_fast": 16}}, "beta_fast"),
        ({"rope_scaling": {"type": "linear"}}, "lack the field 'factor'"),
        ({"rms_norm_eps": "small"}, "is wrong"),
        ({"vocab_size": 100}, "100 embeddings"),
        ({"tokenizer": "unknown"}, "splits text"),
        ({"edit": lambda weights: weights.pop("lm_head.weight")}, "lacks the tensor lm_head.weight"),
        ({"edit": lambda weights: weights.update(extra=np.ones(2))}, "no place for its tensor extra"),
        ({"edit": lambda weights: weights.update({"model.norm.weight": np.ones(2)})}, "has the shape"),
        ({"edit": lambda weights: weights["lm_head.weight"].fill(1e9)}, "not finite in F16"),
    ],
)
def test_a_checkpoint_that_would_convert_wrongly_is_refused(tmp_path, localspec_home, options, cause):
    with pytest.raises(ModelFileError, match=cause):
        converted(write_checkpoint(tmp_path, **options), "f16")
    assert stored_files(localspec_home) == []


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_cut_file_of_a_checkpoint_is_named(tmp_path, name, kept):
    file = write_checkpoint(tmp_path, shards=2) / name
    os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(ModelFileError, match=name):
        converted(tmp_path)


def test_a_missing_shard_of_a_checkpoint_is_named(tmp_path):
    (write_checkpoint(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelFileError, match="00002-of-00002"):
        converted(tmp_path)


@pytest.mark.parametrize("stage", ["Converting", "Quantising"])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), StorageError)],
)
@pytest.mark.slow
def test_a_stopped_conversion_leaves_nothing(tmp_path, localspec_home, stage, failure, raised):
    def fail(what, done, total):
        if what.startswith(stage):
            raise failure

    ref, children = resolve(write_checkpoint(tmp_path)), psutil.Process().children()
    with pytest.raises(raised):
        fetch(ref, fail)
    assert stored_files(localspec_home) == []
    assert psutil.Process().children() == children
    assert fetch(ref).is_file()


def test_what_a_killed_conversion_left_is_cleared(tmp_path, localspec_home):
    path = converted(write_checkpoint(tmp_path))
    path.rename(path.with_name(f".{path.name}.1234.partial"))
    assert converted(tmp_path) == path
    assert stored_files(localspec_home) == [path.name]


def test_too_little_space_is_found_before_converting(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(StorageError, match="needs at least"):
        converted(write_checkpoint(tmp_path))


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs a device that is always full")
def test_a_full_disk_under_the_quantiser_is_a_write_error(tmp_path, tiny):
    (tmp_path / "out.gguf").symlink_to("/dev/full")
    with pytest.raises(OSError, match="disk is full"):
        quantize(tiny(), tmp_path / "out.gguf", "q8_0", lambda _: None)


def test_the_quantisers_reason_is_reported(tmp_path, tiny):
    with pytest.raises(EngineError, match="requantiz"):
        quantize(tiny(quant="q8_0"), tmp_path / "out.gguf", "q4_0", lambda _: None)


@pytest.mark.real_model
@pytest.mark.slow
def test_smollm2_equals_its_checkpoint(real_model, tmp_path):
    # This repository has no GGUF file, so fetching it brings the checkpoint into a cache.
    source = resolve("smollm2_135m").safetensors
    quantised = real_model(f"{source.repo}:q8_0")
    roots = [quantised.parents[4] / "hub", *REAL_CACHES]
    snapshots = [
        path for root in roots for path in hub_cache.repo_folder(source.repo, root).glob("snapshots/*")
    ]
    folder = next(path for path in snapshots if (path / "model.safetensors").exists())

    reference = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    texts = ["<|im_start|>user\nName three colours.<|im_end|>\n<|im_start|>assistant\nRed, green and", *TEXTS]
    tokens = [list(map(int, reference.encode(text).ids)) for text in texts]
    convert(folder, path := tmp_path / "f32.gguf", "f32", name="smollm2")
    try:
        assert engine_tokens(path, texts) == tokens
        expected = reference_logits(folder, tokens[0])
        assert relative_error(engine_logits(path, tokens[0]), expected) < 1e-4
        assert relative_error(engine_logits(quantised, tokens[0]), expected) < 0.25
    finally:
        path.unlink()
