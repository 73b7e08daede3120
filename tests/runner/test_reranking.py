"""Runner.rerank and /v1/rerank."""

import asyncio

import pytest
from hf_checkpoints import write_embedder, write_reranker
from server.server_support import serving, settings

from localspec import AsyncRunner, PromptError, Runner

QUERY, DOCUMENTS = "the quick fox", ["over the lazy dog", "", "Café [SEP] 😀", "the fox " * 30]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def runner(folder):
    with Runner(f"{folder}:f32") as runner:
        yield runner


@pytest.mark.slow
def test_ms_marco_has_the_scores_of_its_model_card(real_model):
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "Berlin is well known for its museums.",
    ]
    with Runner(real_model("ms_marco_minilm_l6_v2")) as runner:
        scores = runner.rerank("How many people live in Berlin?", documents)
    assert scores == pytest.approx([8.607138, -4.320078], abs=0.01)


def test_a_score_does_not_depend_on_the_other_documents(runner):
    scores = runner.rerank(QUERY, DOCUMENTS * 20)
    assert scores == [runner.rerank(QUERY, [each])[0] for each in DOCUMENTS] * 20
    assert len(set(scores)) == len(DOCUMENTS) and runner.rerank(QUERY, []) == []


@pytest.mark.parametrize(
    ("query", "documents", "says"),
    [
        (" ", ["a"], "query must be"),
        ("a", "one text", "list of texts"),
        ("a", [1], "list of texts"),
        ("a", ["a"] * 2049, "limit is 2048"),
        ("a", ["a", "the fox " * 100], "Document 1 is too long"),
        ("a", ["a" + " " * 10**7], "Document 0 is too long"),
        ("the fox " * 100, ["a"], "query is too long"),
    ],
    ids=range(7),
)
def test_bad_input_is_refused_before_any_pass(runner, monkeypatch, query, documents, says):
    monkeypatch.delattr(type(runner._loaded.target), "rank")
    with pytest.raises(PromptError, match=says):
        runner.rerank(query, documents)


def test_truncate_cuts_the_end(runner):
    first, second = runner.rerank("the fox " * 100, ["a dog " * 99, "a dog " * 200], truncate=True)
    assert first == second


def test_each_kind_of_model_does_only_its_own_work(runner, tiny, tmp_path):
    for ask in (runner.embed, runner.generate):
        with pytest.raises(PromptError):
            ask("a")
    for other in (tiny(), write_embedder(tmp_path)):
        with Runner(other) as loaded, pytest.raises(PromptError, match="not a reranker"):
            loaded.rerank("a", ["b"])


def test_asyncio_and_the_server_give_the_same_scores(runner, folder):
    async def scores():
        async with AsyncRunner(f"{folder}:f32") as other:
            return await other.rerank(QUERY, DOCUMENTS)

    wanted = runner.rerank(QUERY, DOCUMENTS)
    assert asyncio.run(scores()) == wanted
    body = {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "return_documents": True}
    with serving({"reranker": settings(f"{folder}:f32")}) as site:
        results = site.post("/v1/rerank", body | {"top_n": 3})["results"]
        for fields in ({"documents": ["a"] * 2049}, {"documents": ["a " * 999]}, {"top_n": 0}, {"query": 1}):
            assert site.refusal("/rerank", body | fields)[0] == 400
    assert [each["relevance_score"] for each in results] == sorted(wanted, reverse=True)[:3]
    for each in results:
        assert (each["relevance_score"], each["document"]["text"]) == (
            wanted[each["index"]],
            DOCUMENTS[each["index"]],
        )
