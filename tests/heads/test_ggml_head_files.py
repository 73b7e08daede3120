"""Checkpoints and converted files that are wrong get a short error, and never reach ggml."""

import random

import ggml_head_checkpoints as made
import gguf
import numpy as np
import pytest
from ggml_head_driver import Reply, opened, random_tokens
from tiny import N_VOCAB

from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.errors import ConfigError, IncompatibleError, InputError, ModelFileError
from localspec.gguf_header import read_header
from localspec.heads import eagle, medusa, mlp_speculator

MAKERS = [made.original_medusa, made.mlp, made.eagle]
DRAFTERS = {"medusa": medusa, "mlp_speculator": mlp_speculator, "eagle": eagle}


def changed(saved, config=(), tensors=()):
    """A tensor that is changed to None is removed."""
    saved.config.update(config)
    saved.tensors = {
        key: value for key, value in (saved.tensors | dict(tensors)).items() if value is not None
    }
    return saved


def floats(*shape, value=0.0):
    return np.full(shape, value, np.float32)


@pytest.mark.parametrize("make", MAKERS)
def test_a_mismatch_is_named(make, tiny, tmp_path):
    with pytest.raises(IncompatibleError, match=r"hidden size of 128, but tiny-llama\.gguf has 256"):
        make(width=128).convert(tmp_path, tiny())
    with pytest.raises(IncompatibleError, match=f"vocabulary size of 99, but tiny-llama.gguf has {N_VOCAB}"):
        make(vocab=99).convert(tmp_path, tiny())
    saved = make()
    path = saved.convert(tmp_path, tiny())
    for options, problem in (({"n_embd": 128}, "hidden size of 256"), ({"pad_vocab": 8}, "vocabulary size")):
        with pytest.raises(IncompatibleError, match=problem), opened(saved.method, path, tiny(**options)):
            pass
    with pytest.raises(IncompatibleError, match="architecture 'llama'"), opened(saved.method, tiny(), tiny()):
        pass


REFUSED = [
    (made.original_medusa, {}, {"1.0.linear.weight": None}, "lacks the tensor blocks.1.layers.0.weight"),
    (made.original_medusa, {}, {"0.1.weight": None}, "no place for its tensor 1.1.weight"),
    (made.original_medusa, {}, {"2.0.linear.bias": floats(3)}, r"2.0.linear.bias has the shape \(3,\)"),
    (made.original_medusa, {}, {"99999.1.weight": floats(1)}, "100000 heads, and the limit is 16"),
    (made.original_medusa, {}, {"2.1.weight": floats(N_VOCAB, 256, value=1e9)}, "too large"),
    (made.original_medusa, {}, {"0.0.linear.weight": np.zeros((256, 256), np.int8)}, "holds integers"),
    (made.vllm_medusa, {"truncated_vocab_size": 9}, {}, "lacks the tensor token_map"),
    (lambda: made.vllm_medusa(2), {}, {"token_map": np.array([1, 1])}, "distinct"),
    (lambda: made.vllm_medusa(2), {}, {"token_map": np.array([1, N_VOCAB])}, "outside the vocabulary"),
    (made.mlp, {"n_predict": 4}, {}, "lacks the tensor proj.3.weight"),
    (made.mlp, {"n_predict": 2}, {}, "no place for its tensor emb.2.weight"),
    (made.mlp, {"n_predict": None, "tie_weights": True}, {}, "n_predict in config.json"),
    (made.eagle, {}, {"fc.weight": floats(256, 768)}, "its method is eagle3"),
    (made.eagle, {}, {"norm.weight": floats(256)}, "no place for its tensor norm.weight"),
    (made.eagle, {"num_hidden_layers": 2}, {}, "names 2 layers, but it has 1"),
    (made.eagle, {"num_attention_heads": 7}, {}, "do not fit its tensors"),
    (made.eagle, {"num_attention_heads": "4"}, {}, "num_attention_heads in config.json"),
    (made.eagle, {"num_key_value_heads": 2}, {}, "k_proj.weight has the shape"),
    (made.eagle, {"hidden_act": "gelu"}, {}, "not silu"),
    (made.eagle, {"rms_norm_eps": -1}, {}, "rms_norm_eps in config.json"),
    (made.eagle, {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "'dynamic', is not supported"),
    (made.eagle, {"rope_scaling": {"type": "linear"}}, {}, "rope settings"),
    (made.eagle, {"rope_theta": 0}, {}, "rope settings"),
]


@pytest.mark.parametrize(("make", "config", "tensors", "message"), REFUSED, ids=[row[3] for row in REFUSED])
@pytest.mark.slow
def test_a_bad_checkpoint_is_refused_and_leaves_no_file(make, config, tensors, message, tiny, tmp_path):
    with pytest.raises(ModelFileError, match=f"Cannot convert the-head: .*{message}"):
        changed(make(), config, tensors).convert(tmp_path, tiny())
    assert not list(tmp_path.glob("*.gguf*"))


def test_tied_tensors_may_be_saved_under_any_stage(tiny, tmp_path):
    once, copies, last = (made.mlp(tie_weights=True) for _ in range(3))
    for key, value in once.tensors.items():
        if key != "proj.0.weight":
            part, _, kind = key.split(".")
            copies.tensors |= {f"{part}.{stage}.{kind}": value for stage in (1, 2)}
            last.tensors[f"{part}.2.{kind}"] = last.tensors.pop(key)
    assert len({saved.convert(tmp_path, tiny()).read_bytes() for saved in (once, copies, last)}) == 1


@pytest.mark.parametrize(("quant", "layers"), [("f32", "Q8_0"), ("q4_k_m", "Q4_0")])
def test_types_follow_the_target_and_the_row_length(quant, layers, tiny, tmp_path):
    target = tiny(quant=quant, shards=2)
    path = made.eagle(inner=200).convert(tmp_path, target)
    types = {tensor.name.removesuffix(".weight"): tensor.type for tensor in read_header(path).tensors}
    expected = {
        "fc": layers,
        "blk.0.ffn_down": "F16",
        "fc.bias": "F32",
        "output": "Q8_0",
        "output.coarse": "Q4_0",
        "token_embd": "Q8_0",
    }
    assert types.items() >= expected.items()


def test_a_cache_type_that_does_not_fit_is_refused(tiny, tmp_path):
    path = made.eagle(head_dim=24).convert(tmp_path, tiny())
    with (
        pytest.raises(ConfigError, match="multiple of 32"),
        opened("eagle", path, tiny(), cache_type_k="q8_0"),
    ):
        pass


def test_a_target_without_our_kernels_is_refused(tiny, tmp_path, monkeypatch):
    path = made.mlp().convert(tmp_path, tiny())
    monkeypatch.setenv("LOCALSPEC_KERNELS", "off")
    with pytest.raises(IncompatibleError, match="needs our kernels"), opened("mlp_speculator", path, tiny()):
        pass


def _contents(path):
    tensors = {t.name: (np.array(t.data), t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    return read_header(path).metadata, tensors


def _write(path, metadata, tensors):
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    adders = {bool: writer.add_bool, int: writer.add_int64, float: writer.add_float32, str: writer.add_string}
    for key, value in metadata.items():
        adders[type(value)](key, value)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    "make", [lambda: made.vllm_medusa(50), lambda: made.mlp(64), lambda: made.eagle(2, 2, inner=64)]
)
def test_a_damaged_file_is_refused_or_harmless(make, tiny, tmp_path):
    saved, rng, kinds = make(), random.Random(0), gguf.GGMLQuantizationType
    metadata, tensors = _contents(saved.convert(tmp_path, tiny()))
    keys = [key for key in metadata if key.startswith(saved.method)]
    damages = [({key: value}, {}) for key in keys for value in (rng.choice([0, -1, 2**40, "x"]), 3)]
    for name, (data, kind) in tensors.items():
        shape = gguf.quant_shape_from_byte_shape(data.shape, kind) if data.dtype == np.uint8 else data.shape
        wrong = [None, (data[1:], kind), (np.full(shape, -5, np.int32), kinds.I32)]
        damages.append(({}, {name: rng.choice([*wrong, (floats(*shape, value=np.nan), kinds.F32)])}))

    target, refused = LlamaModel(tiny(), Knobs(n_threads=1)), []
    for number, (keys_changed, tensors_changed) in enumerate(damages):
        kept = {name: value for name, value in (tensors | tensors_changed).items() if value}
        path = _write(tmp_path / f"{number}.gguf", metadata | keys_changed, kept)
        try:
            head = DRAFTERS[saved.method].open_head(path, target, Knobs())
        except InputError as error:
            assert path.name in str(error)
            refused.append(str(error))
        else:
            logits, _ = Reply(head.drafter(0), target, random_tokens(30, 0), 20).first_token().ask([])
            assert np.isfinite(logits.max())
            head.close()
    target.close()
    assert len(refused) > 0.75 * len(damages)
    assert any("in format 3, and this localspec reads format 1" in message for message in refused)
