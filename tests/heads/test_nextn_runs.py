"""Each kind of head, through the whole of the runner."""

from concurrent.futures import ThreadPoolExecutor

import nextn_models as models
import pytest

from localspec import Runner
from localspec.errors import IncompatibleError

pytestmark = pytest.mark.slow

PROMPT = "Hello world, the quick brown fox jumps over the lazy dog"
REQUESTS = [
    (PROMPT, {"temperature": 0}),
    (
        f"{PROMPT} and the",
        {"temperature": 20.0, "seed": 3},
    ),  # so hot that any head often draws the same token
    ("A", {"temperature": 20.0, "seed": 4, "max_tokens": 200}),  # runs into the end of the context
]


def eagle3(folder, tiny):
    head = models.write_checkpoint(folder / "head", *models.eagle3_checkpoint("specforge", output="none"))
    return tiny("llama", n_layer=models.LAYERS, quant="q4_0", **models.SMALL), {"model": str(head)}


def inside(folder, tiny, architecture="glm4moe", heads=1):
    path = models.write_gguf(
        folder / "model.gguf", architecture, *models.mtp_model(architecture, heads), "q8_0"
    )
    return path, {"method": "mtp"}


def several(folder, tiny):
    return inside(folder, tiny, "step35", 3)


def assistant(folder, tiny):
    head = models.write_gguf(folder / "head.gguf", "gemma4-assistant", *models.assistant(), "q8_0")
    return tiny("gemma4", window=models.WINDOW, quant="q8_0", **models.SMALL), {"model": str(head)}


def replies(path, config, n_parallel=1):
    def ask(request):
        prompt, options = request
        return runner.generate(
            prompt, **{"max_tokens": 30, "top_k": 0, "top_p": 1.0, "min_p": 0.0, **options}
        )

    knobs = {"n_threads": 1, "context_length": 96, "n_parallel": n_parallel}
    with Runner(path, speculative_config=config, **knobs) as runner, ThreadPoolExecutor(n_parallel) as pool:
        return list(pool.map(ask, REQUESTS))


@pytest.mark.parametrize("pair", [eagle3, inside, several, assistant])
def test_replies_equal_plain_ones_to_the_bit(tmp_path, tiny, pair):
    path, config = pair(tmp_path, tiny)
    plain = [(each.token_ids, each.logits_digest) for each in replies(path, {"method": "none"})]
    chain = {"adaptive": False, "num_speculative_tokens": 3}
    tree = {"adaptive": False, "speculative_token_tree": "[(0,), (1,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]"}
    for fields, n_parallel in ((chain, 1), (tree, 2), ({}, 1)):
        results = replies(path, config | fields, n_parallel)
        assert [(each.token_ids, each.logits_digest) for each in results] == plain
        if fields:
            accepted = sum(each.stats.spec_accept_token_num for each in results)
            assert 0 < accepted < sum(each.stats.spec_draft_token_num for each in results)


def test_a_hybrid_target_is_refused(tiny):
    with pytest.raises(IncompatibleError, match="hybrid"):
        Runner(tiny("hybrid"), speculative_config={"method": "mtp"})
