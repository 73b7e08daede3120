"""The tiny models must be good test subjects on stock llama.cpp, or exactness tests prove little."""

import gguf
import llama_cpp
import numpy as np
import pytest
from tiny import BOS, EOS, FIRST_BYTE, HYBRIDS, N_VOCAB, TRANSFORMERS, WINDOWED, write_model

from localspec.engine.native import lib

TOKENS = np.random.default_rng(0).integers(FIRST_BYTE, N_VOCAB, 64).tolist()
QUANTS = [
    "f16",
    "bf16",
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
    "iq3_s",
    "tq2_0",
    "q4_k_m",
]


def load(path):
    return llama_cpp.Llama(
        str(path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )


def score(path, tokens=TOKENS):
    model = load(path)
    model.eval(tokens)
    return model.scores[: len(tokens)].copy()


def greedy(path, count):
    model = load(path)
    model.eval(TOKENS[:8])
    for _ in range(count):
        model.eval([int(model.scores[model.n_tokens - 1].argmax())])
    return model.input_ids[8 : model.n_tokens].tolist()


@pytest.mark.parametrize("arch", [*TRANSFORMERS, *HYBRIDS, "mamba"])
def test_logits_are_finite_and_depend_on_earlier_tokens(tiny, arch):
    logits = score(tiny(arch))
    other = score(tiny(arch), TOKENS[32:] + TOKENS[32:])
    assert logits.shape == (len(TOKENS), N_VOCAB)
    assert np.isfinite(logits).all()
    assert (logits[32:36].argmax(1) != other[32:36].argmax(1)).any()
    confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    assert confidence.min() < 0.35
    assert confidence.max() > 0.8


@pytest.mark.parametrize("arch", [*TRANSFORMERS, *HYBRIDS, "mamba"])
def test_greedy_output_is_varied_and_does_not_end(tiny, arch):
    reply = greedy(tiny(arch), 100)
    assert len(set(reply)) > 40
    assert min(reply) >= FIRST_BYTE


@pytest.mark.parametrize("arch", WINDOWED)
def test_the_window_takes_effect_where_it_ends(tiny, arch):
    change = np.abs(score(tiny(arch, window=16)) - score(tiny(arch))).max(1)
    assert change[:16].max() < 1e-3
    assert change[24:].min() > 0.1


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.slow
def test_quantised_models_resemble_their_source(tiny, quant):
    path = tiny(quant=quant)
    stored = {t.tensor_type.name.lower() for t in gguf.GGUFReader(path).tensors if len(t.shape) > 1}
    assert stored == ({"q4_k", "q6_k"} if quant == "q4_k_m" else {quant})
    logits = score(path)
    assert np.isfinite(logits).all()
    if quant != "tq2_0":  # it rounds most normal weights to zero
        assert np.corrcoef(logits.ravel(), score(tiny()).ravel())[0, 1] > (0.4 if quant == "q2_k" else 0.7)


def test_noise_makes_a_draft_that_agrees_only_sometimes(tiny):
    def agreement(**options):
        return (score(tiny(**options)).argmax(1) == score(tiny()).argmax(1)).mean()

    assert 0.3 < agreement(noise=0.1) < 0.9
    assert agreement(seed=1) < 0.1


def test_padding_and_shards_leave_the_model_alone(tiny):
    first = tiny(shards=3)
    assert first.name == "tiny-llama-00001-of-00003.gguf"
    assert np.array_equal(score(first), score(tiny()))
    padded = score(tiny(pad_vocab=128))
    assert padded.shape[1] == N_VOCAB + 128
    assert np.allclose(padded[:, :N_VOCAB], score(tiny()), atol=1e-3)


def test_the_same_arguments_give_the_same_file(tiny, tmp_path):
    assert write_model(tmp_path / "again.gguf", quant="q4_0").read_bytes() == tiny(quant="q4_0").read_bytes()


def test_the_tokenizer_merges_and_covers_every_byte(tiny):
    model = load(tiny(add_bos=True))
    text = "Hello world 😀歪é\x00\n".encode()
    assert model.detokenize(model.tokenize(text, add_bos=False)) == text
    assert len(model.tokenize(b"Hello world", add_bos=False)) == 2
    assert model.tokenize(b"A<|im_end|>", special=True) == [BOS, FIRST_BYTE + ord("A"), EOS]


@pytest.mark.parametrize("variant", ["tokens", "merges", "pre", "bos", "eos"])
def test_tokenizer_variants_differ_and_load(tiny, variant):
    assert tiny(tokenizer_variant=variant).read_bytes() != tiny().read_bytes()
    assert load(tiny(tokenizer_variant=variant)).n_vocab() == N_VOCAB


def test_llama_cpp_recognises_the_kinds_that_cannot_speculate(tiny):
    models = {kind: load(tiny(kind)) for kind in ("mamba", "hybrid", "diffusion", "bert")}
    assert lib.llama_model_is_recurrent(models["mamba"].model)
    assert lib.llama_model_is_hybrid(models["hybrid"].model)
    assert lib.llama_model_is_diffusion(models["diffusion"].model)
    assert not lib.llama_get_memory(models["bert"].ctx)
