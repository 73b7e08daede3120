"""/v1/embeddings, through the official client."""

import numpy as np
import pytest
from hf_checkpoints import write_embedder
from server_support import CHAT, HELLO, serving, settings

from localspec import Runner
from localspec.models.fetch import fetch
from localspec.models.ref import resolve

EMBEDDINGS = "/v1/embeddings"
TEXTS = ["the quick fox", "Hello"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return fetch(resolve(write_embedder(tmp_path_factory.mktemp("embedder"))))


@pytest.fixture(scope="module")
def site(path, tiny):
    with serving({"embedder": settings(path), "plain": settings(tiny(quant="q8_0"))}) as running:
        yield running


def test_floats_and_base64_equal_the_librarys_vectors(site, path):
    with Runner(path, n_threads=1) as runner:
        expected, of_ids = runner.embed(TEXTS), runner.embed([[2, 5, 6, 3]])

    def vectors(texts, **fields):
        answer = site.client.embeddings.create(model="embedder", input=texts, **fields)
        assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
        return np.array([entry.embedding for entry in answer.data], np.float32), answer.usage.total_tokens

    for fields in ({}, {"encoding_format": "float"}):  # the client asks for base64 by itself
        rows, tokens = vectors(TEXTS, **fields)
        assert (rows == expected.vectors).all() and tokens == expected.prompt_tokens
    assert (vectors([2, 5, 6, 3])[0] == of_ids.vectors).all()
    kept = expected.vectors[1, :4]
    np.testing.assert_allclose(vectors(TEXTS[1], dimensions=4)[0][0], kept / np.linalg.norm(kept), atol=1e-5)


def test_what_cannot_be_embedded_is_a_400(site):
    long = {"input": "the fox " * 600}
    for fields in (long, {"input": []}, {"input": [[10**6]]}, {"dimensions": 9999}, {"model": "plain"}):
        assert site.refusal(EMBEDDINGS, {"input": "Hi", **fields})[0] == 400
    assert site.post(EMBEDDINGS, long | {"truncate": True})["data"]
    assert site.refusal(CHAT, {"messages": HELLO})[0] == 400


def test_another_tokenizers_ids_are_refused_with_the_setting_to_change(site):
    status, error = site.refusal(EMBEDDINGS, {"input": [[2, 5, 3], [15, 19]]})
    assert status == 400 and "check_embedding_ctx_length=False" in error["message"]
