import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hf_checkpoints import add_pooling, write_checkpoint, write_embedder
from mock_hub import COMMIT, hub  # noqa: F401 (a fixture)
from models.hf_reference import reference_vector
from tokenizers import Tokenizer

from localspec import AsyncRunner, IncompatibleError, LocalSpecError, ModelFileError, PromptError, Runner
from localspec.engine.llama.embedding_model import EmbeddingModel
from localspec.models import hub_cache
from localspec.models.fetch import fetch
from localspec.models.ref import resolve

REAL_CACHES = hub_cache.roots()  # before the fixtures hide them
TEXTS = ["The quick brown fox, jumping!", "Café 歪 한 12345 😀 it's", "", "over the lazy dog and " * 7, "a"]


def ids(folder, text):
    document = json.loads((folder / "tokenizer.json").read_bytes()) | {"padding": None, "truncation": None}
    return list(map(int, Tokenizer.from_str(json.dumps(document)).compile().encode(text).ids))


def errors(vectors, folder, texts, pooling="mean_tokens"):
    expected = [reference_vector(folder, ids(folder, text), pooling) for text in texts]
    return np.linalg.norm(vectors - expected, axis=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def runner(folder):
    with Runner(f"{folder}:f32") as runner:
        yield runner


@pytest.fixture
def batches(monkeypatch):
    """The batches that models embed from now on."""
    seen, embed = [], EmbeddingModel.embed
    monkeypatch.setattr(EmbeddingModel, "embed", lambda self, batch: seen.append(batch) or embed(self, batch))
    return seen


@pytest.mark.parametrize(
    ("pooling", "lowercase", "quant", "knobs", "bound"),
    [
        ("mean_tokens", True, "f32", {}, 2e-3),
        ("cls_token", False, "f32", {"flash_attn": False}, 2e-3),
        ("lasttoken", True, "f16", {"n_batch": 8}, 4e-3),
        ("mean_tokens", True, "q8_0", {}, 0.03),
    ],
)
@pytest.mark.slow
def test_vectors_equal_an_independent_forward_pass(tmp_path, caplog, pooling, lowercase, quant, knobs, bound):
    folder = write_embedder(tmp_path, pooling, lowercase=lowercase)
    with Runner(f"{folder}:{quant}", **knobs) as runner:
        result = runner.embed(TEXTS)
        assert runner.describe()["dimensions"] == 64
    assert (result.vectors.shape, result.vectors.dtype) == ((len(TEXTS), 64), np.float32)
    assert np.linalg.norm(result.vectors, axis=1) == pytest.approx(1, abs=1e-6)
    assert errors(result.vectors, folder, TEXTS, pooling).max() < bound
    assert result.prompt_tokens == sum(len(ids(folder, text)) for text in TEXTS)
    assert caplog.text == ""


@pytest.mark.parametrize("pooling", ["lasttoken", "mean_tokens"])
def test_a_decoder_embeds_too(tmp_path, pooling):
    folder = add_pooling(write_checkpoint(tmp_path, "qwen3", tokenizer="llama3"), pooling)
    with Runner(f"{folder}:f32", n_batch=24) as runner:  # the longest text takes several of those
        assert errors(runner.embed(TEXTS).vectors, folder, TEXTS, pooling).max() < 2e-3
        with pytest.raises(PromptError, match="is an embedding model"):
            runner.generate("a")


def test_texts_share_passes_and_keep_their_own_vectors(runner, batches):
    random = np.random.default_rng(0)
    texts = [random.integers(0, 150, random.choice([1, 2, 3, 9, 60, 128])).tolist() for _ in range(40)]
    texts += [[5]] * 70
    together = runner.embed(texts).vectors
    assert len(batches) < len(texts) / 3
    alone = [runner.embed([text]).vectors[0] for text in texts[:41]]
    assert np.array_equal(together[:41], alone)
    assert (together[40:] == alone[40]).all()


@pytest.mark.parametrize("pooling", ["mean_tokens", "lasttoken"])
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
@pytest.mark.slow
def test_neighbours_change_no_bit_of_a_vector(tmp_path, kind, pooling):
    if kind == "encoder":
        folder = write_embedder(tmp_path, pooling, max_position_embeddings=512)
    else:
        folder = add_pooling(write_checkpoint(tmp_path, "qwen3", tokenizer="llama3"), pooling)
    random = np.random.default_rng(1)
    texts = [random.integers(0, 150, length).tolist() for length in (1, 100, 77, 200, 3, 33, 140, 17, 17)]
    with Runner(f"{folder}:q8_0", context_length=512) as runner:
        alone = [runner.embed([text]).vectors[0] for text in texts]
        assert np.array_equal(runner.embed(texts).vectors, alone)
        assert np.array_equal(runner.embed(texts[::-1]).vectors, alone[::-1])


@pytest.mark.parametrize("context", [2, 33, 100])
def test_any_context_length_works(runner, folder, context):
    with Runner(f"{folder}:f32", context_length=context, n_batch=5) as short:
        vectors = short.embed(["dog " * 200] * 3, truncate=True).vectors
    assert np.abs(vectors - runner.embed("dog " * (context - 2)).vectors).max() < 1e-3


def test_a_string_a_list_and_token_ids_agree(runner, folder):
    vectors = [runner.embed(texts).vectors for texts in (TEXTS[0], (TEXTS[0],), [ids(folder, TEXTS[0])])]
    assert vectors[0].tobytes() == vectors[1].tobytes() == vectors[2].tobytes()


def test_the_text_of_a_control_token_stays_text(runner):
    assert np.array_equal(runner.embed("a [SEP] b").vectors, runner.embed("a [ sep ] b").vectors)


def test_too_long_a_text_is_refused_before_any_work_or_else_truncated(runner, batches):
    with pytest.raises(PromptError, match=r"Text 1 has 129 tokens, and .* at most 128"):
        runner.embed(["fox", "dog " * 127])
    assert batches == []
    cut = runner.embed("dog " * 126 + "fox " * 500, truncate=True)
    assert cut.prompt_tokens == 128
    assert np.array_equal(cut.vectors, runner.embed("dog " * 126).vectors)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        *((texts, "a string or a list of") for texts in (None, b"fox", {"fox": 1}, [])),
        *(([item], "Text 0 must be") for item in (None, 5, [True], [-1], [10**6], [1.0], ["a"])),
        (["a", []], "Text 1 is empty"),
    ],
)
def test_bad_texts(runner, texts, message):
    with pytest.raises(PromptError, match=message):
        runner.embed(texts)


def test_each_kind_of_model_refuses_the_others_work(runner, folder, tiny):
    for call in (
        runner.generate,
        runner.stream,
        lambda text: runner.chat([{"role": "user", "content": text}]),
    ):
        with pytest.raises(PromptError, match="is an embedding model, which cannot generate"):
            call("Hello")
    with (
        Runner(tiny()) as chat,
        pytest.raises(PromptError, match=r"not an embedding model.*all_minilm_l6_v2"),
    ):
        chat.embed("Hello")
    with pytest.raises(IncompatibleError, match="embedding model"):
        Runner(tiny(), speculative_config={"model": str(fetch(resolve(folder)))})
    with pytest.raises(IncompatibleError, match="embedding model"):
        Runner(folder, speculative_config={"method": "ngram"})
    with pytest.raises(ModelFileError, match="no pooling"):
        Runner(tiny("bert"))


def test_threads_share_a_runner_until_it_closes(folder):
    with Runner(folder) as runner, ThreadPoolExecutor(4) as pool:
        expected = [runner.embed(text).vectors.tobytes() for text in TEXTS]
        assert [done.vectors.tobytes() for done in pool.map(runner.embed, TEXTS * 4)] == expected * 4
    with pytest.raises(LocalSpecError, match="closed"):
        runner.embed("a")


def test_the_async_twin_agrees_and_stops_when_cancelled(runner, folder, monkeypatch):
    started, go_on, calls, embed = threading.Event(), threading.Event(), [], EmbeddingModel.embed

    def held(self, batch):
        calls.append(batch)
        started.set()
        go_on.wait(60)
        return embed(self, batch)

    async def main():
        async with AsyncRunner(f"{folder}:f32") as twin:
            assert np.array_equal((await twin.embed(TEXTS)).vectors, runner.embed(TEXTS).vectors)
            monkeypatch.setattr(EmbeddingModel, "embed", held)
            task = asyncio.create_task(twin.embed(["dog " * 100] * 20))
            await asyncio.to_thread(started.wait, 60)
            task.cancel()
            await asyncio.wait([task])
            go_on.set()
            await asyncio.to_thread(twin._checking.shutdown)  # closing would stop it too

    asyncio.run(main())
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: (folder / "modules.json").unlink(), "no modules.json"),
        (lambda folder: add_pooling(folder, "max_tokens"), "'max_tokens'"),
        (lambda folder: add_pooling(folder, "mean_tokens", ("Transformer", "Pooling", "Dense")), "Dense"),
        (lambda folder: write_embedder(folder, position_embedding_type="relative_key"), "unusual way"),
        (lambda folder: write_embedder(folder, hidden_act="relu"), "activation"),
    ],
)
@pytest.mark.slow
def test_an_embedder_that_would_convert_wrongly_is_refused(tmp_path, change, cause):
    fetch(resolve(write_embedder(tmp_path)))
    change(tmp_path)
    with pytest.raises(ModelFileError, match=cause):
        fetch(resolve(tmp_path))


def test_the_pooling_is_downloaded_even_if_the_weights_are_cached(hub, folder):  # noqa: F811
    source = resolve("all_minilm_l6_v2").safetensors
    hub.add(source.repo, folder)
    snapshot = hub_cache.repo_folder(source.repo) / "snapshots" / COMMIT
    shutil.copytree(folder, snapshot, ignore=shutil.ignore_patterns("modules.json", "1_Pooling"))
    with Runner("all_minilm_l6_v2") as runner:
        assert errors(runner.embed(TEXTS).vectors, folder, TEXTS).max() < 4e-3
    assert hub.transfers("model.safetensors") == []


@pytest.mark.real_model
@pytest.mark.slow
def test_all_minilm_equals_its_checkpoint(real_model):
    path, source = real_model("all_minilm_l6_v2"), resolve("all_minilm_l6_v2").safetensors
    roots = [path.parents[4] / "hub", *REAL_CACHES]
    snapshots = [
        path for root in roots for path in hub_cache.repo_folder(source.repo, root).glob("snapshots/*")
    ]
    folder = next(path for path in snapshots if (path / "1_Pooling").exists())
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium.", *TEXTS]
    with Runner(path) as runner:
        vectors = runner.embed(texts).vectors
    assert errors(vectors, folder, texts).max() < 5e-3
    # The similarities that sentence-transformers' documentation gives for the first three.
    assert (vectors @ vectors.T)[[0, 0, 1], [1, 2, 2]] == pytest.approx([0.6660, 0.1046, 0.1411], abs=1e-3)


def test_odd_words_get_the_references_tokens(runner, folder):
    texts = ["a" * 101 + " dog", "dog\u093f\u0915\u093f fox", "İ dog\u200b\x00fox \ue000"]
    assert errors(runner.embed(texts).vectors, folder, texts).max() < 2e-3


@pytest.mark.parametrize("kept_by_the_converter", [True, False])
def test_a_decoder_gets_the_ends_and_the_normaliser_of_its_tokenizer(
    tmp_path, monkeypatch, kept_by_the_converter
):
    """As in Qwen3-Embedding, the last token is not the model's EOS, and the config denies a BOS."""
    folder = add_pooling(write_checkpoint(tmp_path, "qwen3", tokenizer="qwen2"), "lasttoken")
    fast = json.loads((folder / "tokenizer.json").read_bytes())
    special = {token["content"]: token["id"] for token in fast["added_tokens"] if token["special"]}
    first, last = (
        [{"SpecialToken": {"id": text, "type_id": 0}} for text in side]
        for side in ([*special][:2], [*special][:1])
    )
    single = [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last]
    listed = {text: {"id": text, "ids": [token], "tokens": [text]} for text, token in special.items()}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    fast["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": pair,
        "special_tokens": listed,
    }
    (folder / "tokenizer.json").write_text(json.dumps(fast))
    if not kept_by_the_converter:
        monkeypatch.setattr("localspec.models.convert.writer.companion_metadata", lambda *_: {})
    texts = [*TEXTS, "cafe\u0301"]
    with Runner(f"{folder}:f32") as runner:
        assert errors(runner.embed(texts).vectors, folder, texts, "lasttoken").max() < 2e-3


def test_the_checkpoints_default_prompt_and_lower_case_are_applied(tmp_path):
    folder = write_embedder(tmp_path, lowercase=False)
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    prompts = {"prompts": {"q": "query: "}, "default_prompt_name": "q"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    with Runner(f"{folder}:f32") as runner:
        assert errors(runner.embed("The DOG").vectors, folder, ["query: the dog"]).max() < 2e-3


def test_a_flood_of_combining_marks_is_refused_or_cut_before_any_work(runner):
    text = "a" + "\u0301\u0316" * 2_000_000
    with pytest.raises(PromptError, match="4000001 characters"):
        runner.embed(text)
    assert np.array_equal(runner.embed(text, truncate=True).vectors, runner.embed("a").vectors)
