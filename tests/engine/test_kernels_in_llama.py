"""The kernels inside real llama.cpp: right values for every type, whatever the batch and the cache cells."""

from contextlib import closing

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.engine.knobs import Knobs
from localspec.engine.llama import model_file
from localspec.engine.llama.model import LlamaModel

pytestmark = pytest.mark.slow

REPACKED = "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 iq4_nl mxfp4 q2_k q3_k q4_k q5_k q6_k iq4_xs".split()  # noqa: SIM905
GRIDDED = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s".split()  # noqa: SIM905
PATHS = dict.fromkeys(REPACKED, "repacked tiles") | dict.fromkeys(GRIDDED, "expanded tiles")
PATHS |= {"tq1_0": "row by row", "tq2_0": "row by row"}
TOKENS = np.random.default_rng(1).integers(4, 384, 70).tolist()


def opened(path, stock=False, slots=1, **knobs):
    knobs = Knobs(**{"n_threads": 2, "context_length": 256, **knobs})
    return closing(LlamaModel(path, knobs, len(TOKENS), stock_kernels=stock, slots=slots))


def in_pieces(model, sizes):
    model.rollback(0)
    pieces = [piece.tolist() for piece in np.split(np.array(TOKENS), np.cumsum(sizes)) if len(piece)]
    return np.concatenate([model.score(piece, len(piece)).copy() for piece in pieces])


@pytest.mark.parametrize("quant", PATHS)
def test_each_type_is_row_invariant_and_agrees_with_stock(tiny, quant):
    path = tiny(quant=quant, n_layer=1, n_ff=256)
    with opened(path) as ours, opened(path, stock=True) as stock:
        assert ours.kernel_paths()["tensor_types"][quant.upper()] == PATHS[quant]
        together, expected = in_pieces(ours, []), in_pieces(stock, [])
        assert in_pieces(ours, [1, 1, 2, 3, 8, 33, 1]).tobytes() == together.tobytes()
    # Rounding activations to 8 bits explains a few hundredths; one misread bit field gives about 1.
    assert np.abs(together - expected).mean() < 0.04 * expected.std()


@pytest.mark.parametrize("quant", [*REPACKED, *GRIDDED])
def test_a_product_matches_the_files_weights(tiny, tmp_path, quant):
    """With the layers' outputs zeroed, the logits are one product: the head times the normed embedding."""
    path = tmp_path / "head.gguf"
    path.write_bytes(tiny(quant=quant, n_layer=1, n_ff=256).read_bytes())
    reader = gguf.GGUFReader(path, "r+")
    for tensor in reader.tensors:
        if tensor.name in ("blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"):
            tensor.data[:] = 0
    reader.data.flush()
    weights = {t.name: gguf.dequantize(t.data, t.tensor_type).astype(np.float64) for t in reader.tensors}
    x = weights["token_embd.weight"][TOKENS]
    x = x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * weights["output_norm.weight"]
    if quant not in ("f32", "f16", "bf16"):
        blocks = x.reshape(len(x), -1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[quant.upper()]][0])
        step = np.abs(blocks).max(2, keepdims=True) / 127
        x = (np.rint(blocks / step) * step).reshape(x.shape)
    expected = x @ weights["output.weight"].T
    with opened(path) as model:
        errors = np.abs(in_pieces(model, [1]) - expected).max(1) / expected.std()
    assert np.median(errors) < 1e-5  # an activation on a rounding boundary may go the other way
    assert errors.max() < 0.02


def test_any_split_and_thread_count_gives_the_same_bits(tiny):
    with opened(tiny("qwen3moe", quant="q4_k_m")) as model:
        expected = in_pieces(model, []).tobytes()

        @settings(max_examples=25)
        @given(st.lists(st.integers(1, 35), max_size=8), st.integers(1, 3))
        def check(sizes, threads):
            model.set_threads(threads)
            assert in_pieces(model, sizes).tobytes() == expected

        check()


@pytest.mark.parametrize("head_size", [64, 80, 128, 256, 512])
@pytest.mark.parametrize("n_head_kv", [1, 4])
def test_attention_matches_stock_for_each_head_size(tiny, head_size, n_head_kv):
    path = tiny(head_size=head_size, n_head_kv=n_head_kv, n_layer=1)
    with opened(path) as ours, opened(path, stock=True) as stock:
        together, expected = in_pieces(ours, []), in_pieces(stock, [])
        assert in_pieces(ours, [1, 17, 1, 2]).tobytes() == together.tobytes()
    assert np.abs(together - expected).mean() < 2e-3 * expected.std()


@pytest.mark.parametrize(("arch", "cache"), [("llama", "f16"), ("llama", "q8_0"), ("gpt-oss", "f16")])
@pytest.mark.parametrize("stock", [False, True])
def test_attention_does_not_depend_on_which_cells_hold_the_sequence(tiny, arch, cache, stock):
    """Another sequence takes the low cells and leaves, so our later tokens land before our earlier ones."""
    with opened(tiny(arch), stock, slots=2, cache_type_k=cache, cache_type_v=cache) as model:
        expected = in_pieces(model, [30])[30:]
        model.rollback(0)
        model.slot(1).score(TOKENS[::-1], 0)
        model.score(TOKENS[:30], 30)
        model.rollback(10, 1)
        moved = model.score(TOKENS[30:], 40)
        assert (moved.tobytes() == expected.tobytes()) is not stock  # the stock kernel shows that cells moved


def test_a_model_too_large_to_repack_is_still_row_invariant(tiny, monkeypatch):
    monkeypatch.setattr(model_file, "free_bytes", lambda: 1000)
    with opened(tiny("qwen3moe", quant="q4_k_m")) as model:
        assert set(model.kernel_paths()["tensor_types"].values()) == {"mapped tiles"}
        assert in_pieces(model, [1, 2, 9, 33]).tobytes() == in_pieces(model, []).tobytes()


@pytest.mark.parametrize("arch", ["mamba", "lfm2", "qwen35", "qwen35moe", "nemotron_h"])
def test_recurrent_layers_are_ours_and_agree_with_stock(tiny, arch):
    with opened(tiny(arch)) as ours, opened(tiny(arch), stock=True) as stock:
        together, expected = in_pieces(ours, []), in_pieces(stock, [])
        assert in_pieces(ours, [1, 17, 1, 2]).tobytes() == together.tobytes()
        assert ours.hook.portable and not ours.hook.foreign
    assert np.abs(together - expected).mean() < 2e-3 * expected.std()


@pytest.mark.parametrize("cache", ["f32", "bf16", "q8_0", "q4_0", "q5_1"])
def test_each_cache_type_agrees_with_stock(tiny, cache):
    knobs = {"cache_type_k": cache, "cache_type_v": cache}
    with opened(tiny(n_layer=1), **knobs) as ours, opened(tiny(n_layer=1), stock=True, **knobs) as stock:
        together, expected = in_pieces(ours, []), in_pieces(stock, [])
        assert ours.hook.portable == (cache != "q5_1")  # ggml rounds that one
    assert np.abs(together - expected).mean() < 0.01 * expected.std()
