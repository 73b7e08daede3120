"""A draft that computes only kept rows of its head: the kernels, the vocabulary and whole requests."""

import json
from contextlib import closing

import numpy as np
import pytest
import tiny_archs
from tiny import FIRST_BYTE, N_VOCAB, write_model

from localspec import Runner
from localspec.config.options import RequestOptions
from localspec.drafters.base import Guess
from localspec.drafters.draft_model import DraftModel
from localspec.drafters.trimmed import DraftVocabulary, open_draft_vocabulary
from localspec.drafters.vocabulary_file import TokenTable
from localspec.engine.knobs import Knobs
from localspec.engine.llama import model_file
from localspec.engine.llama.model import LlamaModel
from localspec.errors import ConfigError, EngineError
from localspec.gguf_header import read_header
from localspec.sampling.sampler import Sampler

TYPES = (  # noqa: SIM905
    "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 iq4_nl mxfp4 q2_k q3_k q4_k q5_k q6_k iq4_xs "
    "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s tq1_0 tq2_0"
).split()
TOKENS = [9, 200, 31, 77, 350]
PROMPT = "Hello world, the quick brown fox"


def opened(path, threads=1, rows=8):
    return closing(LlamaModel(path, Knobs(n_threads=threads, context_length=256), rows))


def logits_of(model, rows=1):
    model.rollback(0)
    return model.score(TOKENS, rows).copy()


def assert_only(kept, trimmed, whole):
    kept = sorted(kept)
    assert trimmed[:, kept].tobytes() == whole[:, kept].tobytes()
    assert np.isneginf(np.delete(trimmed, kept, axis=1)).all()


def check_kept_rows(model):
    """Rows are kept in any order, added and replaced, with one token or several."""
    order = np.random.default_rng(0).permutation(model.n_vocab).tolist()
    whole, kept = logits_of(model, 3), order[:37]
    rows = model.keep_rows(kept, 20)
    rows.trim(True)
    assert_only(kept, logits_of(model), whole[2:])
    for place, token in zip([*range(37, 57), 0, 17, 56], order[37:], strict=False):
        rows.keep(place, token)
        kept[place : place + 1] = [token]
    assert_only(kept, logits_of(model, 3), whole)
    rows.trim(False)
    assert logits_of(model, 3).tobytes() == whole.tobytes()


def vocabulary_file(folder, model, tokens):
    TokenTable(read_header(model)).write(folder / "kept.json", tokens)
    return folder / "kept.json"


def sure_of(token):
    logits = np.linspace(-20, -21, N_VOCAB, dtype=np.float32)[None]
    logits[0, token] = 0
    return logits


def greedy():
    return Sampler(RequestOptions(temperature=0), TOKENS)


@pytest.mark.parametrize("quant", TYPES)
def test_kept_rows_keep_their_bits_for_each_type(tiny, quant):
    with opened(tiny(quant=quant, n_layer=1, n_ff=256)) as model:
        check_kept_rows(model)


def test_a_head_that_is_not_repacked_or_ends_in_half_a_panel_on_three_threads(tiny, monkeypatch):
    path = tiny(quant="q8_0", n_layer=1, pad_vocab=7)
    with opened(path, threads=3) as model:
        check_kept_rows(model)
    monkeypatch.setattr(model_file, "free_bytes", lambda: 1000)
    with opened(path, threads=3) as model:
        assert model.kernel_paths()["tensor_types"]["Q8_0"] == "mapped tiles"
        check_kept_rows(model)


def test_a_place_or_token_out_of_range_is_refused(tiny):
    with opened(tiny()) as model:
        rows = model.keep_rows([5, 6], 2)
        for place, token in ((3, 7), (4, 7), (-1, 7), (2, N_VOCAB), (2, -1)):
            with pytest.raises(EngineError, match="Cannot keep"):
                rows.keep(place, token)
    with pytest.raises(EngineError, match="Cannot keep"):
        rows.keep(0, 5)


@pytest.mark.parametrize("arch", ["gemma2", "gemma4", "qwen2"])
def test_tied_capped_and_biased_heads(tiny, tmp_path, monkeypatch, arch):
    def with_bias(net):
        tiny_archs.TRANSFORMERS["qwen2"](net)
        net.floats("output.bias", net.n_vocab)

    monkeypatch.setitem(tiny_archs.BUILDERS, "qwen2", with_bias)
    path = write_model(tmp_path / "biased.gguf", arch) if arch == "qwen2" else tiny(arch)
    with opened(path) as model:
        whole, kept = logits_of(model), range(0, N_VOCAB, 5)
        vocabulary = DraftVocabulary(model, kept, 4, 1.0, "test")
        vocabulary.start_step()
        trimmed = logits_of(model)
        assert len(set(np.delete(trimmed[0], kept))) == 1  # the gaps were not computed
        vocabulary.close_gaps(trimmed[0])
        assert_only(kept, trimmed, whole)


def test_added_tokens_are_bounded_and_the_longest_unused_go_first(tiny):
    with opened(tiny(quant="q4_k_m")) as model:
        whole, recent = logits_of(model), []
        vocabulary, random = DraftVocabulary(model, range(20), 30, 1.0, "test"), np.random.default_rng(1)
        vocabulary.start_step()
        for _ in range(20):
            tokens = random.integers(0, N_VOCAB + 9, random.integers(50)).tolist()
            vocabulary.add(tokens)
            recent = list(dict.fromkeys([t for t in tokens[::-1] if 20 <= t < N_VOCAB] + recent))[:30]
            trimmed = logits_of(model)
            assert_only([*range(20), *recent], trimmed, whole)
            vocabulary.close_gaps(trimmed[0])
            assert_only([*range(20), *recent], trimmed, whole)
        assert vocabulary.describe()["added"] == 30


def test_a_token_can_be_drafted_once_the_text_or_the_target_has_it(tiny):
    with opened(tiny()) as model:
        whole = logits_of(model)
        best = int(whole.argmax())
        assert best not in TOKENS
        for teach in (
            lambda drafter: drafter.guess([*TOKENS, best], [], greedy()),
            lambda drafter: drafter.observe([(0, 0)], whole),
        ):
            drafter = DraftModel(
                model.slot(0), N_VOCAB, 1.0, vocabulary=DraftVocabulary(model, [0], 40, 1.0, "test")
            )
            drafter.begin(TOKENS)
            assert drafter.guess(TOKENS, [], greedy()).token in (0, *TOKENS)
            teach(drafter)
            drafter.begin(TOKENS)
            assert drafter.guess(TOKENS, [], greedy()).token == best


def test_missing_mass_lowers_confidence_and_then_brings_the_whole_head_back(tiny):
    with opened(tiny()) as model:
        whole = logits_of(model)
        vocabulary, guess = DraftVocabulary(model, range(20), 30, 0.1, "test"), Guess(1, 0.5, ((2, 0.2),))
        before = vocabulary.discount(guess)
        for token in range(100, 110):
            vocabulary.observe(sure_of(token))
        after = vocabulary.discount(guess)
        assert after.confidence < before.confidence < 0.5 and after.others[0][1] < before.others[0][1] < 0.2
        assert not vocabulary.start_step() and logits_of(model).tobytes() == whole.tobytes()
        for _ in range(120):
            vocabulary.observe(sure_of(109))
        for odd in (np.nan, np.inf, -np.inf):
            vocabulary.observe(np.full((1, N_VOCAB), odd, np.float32))
        assert vocabulary.start_step() and np.isneginf(logits_of(model)).any()


def test_out_of_its_domain_a_draft_tries_the_common_tokens_before_the_whole_head(tiny):
    with opened(tiny()) as model:
        whole = logits_of(model)
        vocabulary = DraftVocabulary(model, range(20), 30, 0.1, "test", common=range(60))
        vocabulary.observe(sure_of(100))
        assert 59 not in vocabulary
        vocabulary.observe(sure_of(101))
        vocabulary.observe(sure_of(102))
        assert vocabulary.start_step()
        assert_only([*range(60), 100, 101, 102], logits_of(model), whole)
        for token in range(103, 107):
            vocabulary.observe(sure_of(token))
        assert not vocabulary.start_step() and vocabulary.describe()["most_added"] == 70


def run(target, draft, choice, **options):
    config = {"method": "draft_model", "model": str(draft), "adaptive": False, "num_speculative_tokens": 3}
    config = {**config, "draft_vocab": choice} if draft else {"method": "none"}
    with Runner(target, speculative_config=config, n_threads=1) as runner:
        return runner.generate(PROMPT, **{"max_tokens": 40, "temperature": 0, **options})


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 3, "repeat_penalty": 1.2}])
@pytest.mark.parametrize("pads", [(0, 0), (128, 0), (0, 128)])
def test_output_is_unchanged(tiny, tmp_path, options, pads):
    target, draft = (tiny(pad_vocab=pad) for pad in pads)
    file = vocabulary_file(tmp_path, tiny(), range(0, N_VOCAB, 2))  # padding does not tie a file
    plain, trimmed = run(target, None, None, **options), run(target, draft, file, **options)
    assert (trimmed.token_ids, trimmed.logits_digest) == (plain.token_ids, plain.logits_digest)
    assert trimmed.stats.spec_draft_token_num > 0
    if pads == (0, 0):  # the whole draft is the target, and is never wrong
        assert (
            0 < trimmed.stats.spec_accept_rate < run(target, draft, "none", **options).stats.spec_accept_rate
        )


def test_a_grammar_that_allows_no_kept_token_gets_the_whole_head(tiny, tmp_path, caplog):
    file = vocabulary_file(tmp_path, tiny(), [FIRST_BYTE])
    options = {"regex": "[0-4][5-9][A-G][I-M]", "max_tokens": 4}
    trimmed = run(tiny(), tiny(), file, **options)
    assert trimmed.token_ids == run(tiny(), None, None, **options).token_ids
    assert trimmed.stats.spec_accept_rate == 1 and not caplog.records


def test_without_the_kernels_a_file_gets_a_notice(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LOCALSPEC_KERNELS", "off")
    with opened(tiny()) as model:
        assert open_draft_vocabulary("auto", model, model) is None and not caplog.records
        assert open_draft_vocabulary(vocabulary_file(tmp_path, tiny(), [5]), model, model) is None
    assert "cannot be trimmed, because the kernels are off" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": None}, "not a draft vocabulary"),
        *(({"tokens": tokens}, "damaged") for tokens in ([], [N_VOCAB], [-1], [True], "12", [[1]])),
        (b"", "not a draft vocabulary"),
        pytest.param(b"[" * 100_000, "not a draft vocabulary", id="deep"),
    ],
)
def test_a_bad_file_is_refused(tiny, tmp_path, change, message):
    file = vocabulary_file(tmp_path, tiny(), [5])
    edited = (
        change if isinstance(change, bytes) else json.dumps(json.loads(file.read_text()) | change).encode()
    )
    file.write_bytes(edited)
    with pytest.raises(ConfigError, match=message):
        TokenTable(read_header(tiny())).read(file)


def test_a_file_is_tied_to_its_tokenizer_but_not_to_its_encoding(tiny, tmp_path):
    file = vocabulary_file(tmp_path, tiny(), [9, 5])
    file.write_text(file.read_text(), "utf-16", newline="\r\n")
    assert TokenTable(read_header(tiny())).read(file) == [5, 9]
    other = tiny(tokenizer_variant="tokens")
    with pytest.raises(ConfigError, match="made for another tokenizer"):
        run(other, other, file)
    with pytest.raises(ConfigError, match=r"missing\.json"):
        run(other, other, tmp_path / "missing.json")


@pytest.mark.real_model
def test_auto_trims_a_real_draft_and_keeps_its_guesses(tiny, real_model):
    with opened(tiny()) as small:
        assert open_draft_vocabulary("auto", small, small) is None
    path = real_model("smollm2_135m:q8_0")
    with opened(path, rows=32) as model:
        text = "The zebra met a xylophonist. The zebra met a xylophonist. The zebra met a xyl"
        tokens = model.vocabulary.encode([(text, False)])
        best = int(model.score(tokens, 1).argmax())
        vocabulary = open_draft_vocabulary("auto", model, model)
        assert vocabulary.describe()["fixed"] <= 0.15 * model.n_vocab and best not in vocabulary
        drafter = DraftModel(model.slot(0), model.n_vocab, 1.0, vocabulary=vocabulary)
        drafter.begin(tokens)
        assert drafter.guess(tokens, [], greedy()).token == best
        assert vocabulary.describe()["trimmed_steps"] == 1
