"""Each kind of head, through the whole of the runner."""

import os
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


def qwen35(folder, tiny, architecture="qwen35", pad=0):
    made = models.qwen35_with_mtp(architecture, models.new_net(4, pad=pad))
    path = models.write_gguf(folder / "model.gguf", architecture, *made, "q8_0", pad=pad)
    return path, {"method": "mtp", "hybrid": "rollback"}


def qwen35moe(folder, tiny):
    return qwen35(folder, tiny, "qwen35moe")


def eagle3_on_qwen35(folder, tiny):
    config = eagle3(folder, tiny)[1] | {"hybrid": "rollback"}
    return tiny("qwen35", n_layer=models.LAYERS, quant="q4_0", **models.SMALL), config


def replies(path, config, n_parallel=1):
    def ask(request):
        prompt, options = request
        return runner.generate(
            prompt, **{"max_tokens": 30, "top_k": 0, "top_p": 1.0, "min_p": 0.0, **options}
        )

    knobs = {"n_threads": 1, "context_length": 96, "n_parallel": n_parallel}
    with Runner(path, speculative_config=config, **knobs) as runner, ThreadPoolExecutor(n_parallel) as pool:
        return list(pool.map(ask, REQUESTS))


@pytest.mark.parametrize("pair", [eagle3, inside, several, assistant, qwen35, qwen35moe, eagle3_on_qwen35])
def test_replies_equal_plain_ones_to_the_bit(tmp_path, tiny, pair):
    path, config = pair(tmp_path, tiny)
    plain = [(each.token_ids, each.logits_digest) for each in replies(path, {"method": "none"})]
    chain = {"adaptive": False, "num_speculative_tokens": 3}
    tree = {"adaptive": False, "speculative_token_tree": "[(0,), (1,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]"}
    for fields, n_parallel in ((chain, 1), ({}, 1), *[(tree, 2)] * ("hybrid" not in config)):
        results = replies(path, config | fields, n_parallel)
        assert [(each.token_ids, each.logits_digest) for each in results] == plain
        if fields:
            accepted = sum(each.stats.spec_accept_token_num for each in results)
            assert 0 < accepted < sum(each.stats.spec_draft_token_num for each in results)


@pytest.mark.parametrize("pair", [qwen35, eagle3_on_qwen35])
def test_a_hybrid_target_is_refused_unless_asked(tmp_path, tiny, pair):
    path, config = pair(tmp_path, tiny)
    del config["hybrid"]
    with pytest.raises(IncompatibleError, match="runs plainly unless --hybrid rollback"):
        Runner(path, speculative_config=config)


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def test_a_trimmed_head_leaves_the_targets_matrix_whole(tmp_path, tiny, family):
    pad = 20_000
    if family == "qwen35":
        path, config = qwen35(tmp_path, tiny, pad=pad)
    else:
        made = models.assistant(pad)
        config = {
            "model": str(models.write_gguf(tmp_path / "h.gguf", "gemma4-assistant", *made, "q8_0", pad=pad))
        }
        path = tiny("gemma4", window=models.WINDOW, quant="q8_0", pad_vocab=pad, **models.SMALL)
    config |= {"adaptive": False, "num_speculative_tokens": 3}
    plain, drafted = (replies(path, each) for each in ({"method": "none"}, config))
    assert [each.logits_digest for each in drafted] == [each.logits_digest for each in plain]
    with Runner(path, speculative_config=config, n_threads=1) as runner:
        assert runner.generate(PROMPT, max_tokens=4).stats.spec_draft_token_num
        assert runner.describe()["head"]["vocabulary"]["trimmed_steps"] > 0


@pytest.mark.skipif(not os.environ.get("LOCALSPEC_TEST_GPU"), reason="needs LOCALSPEC_TEST_GPU")
@pytest.mark.parametrize("layers", [-1, 2])
@pytest.mark.parametrize("make", [eagle3, inside, assistant])
def test_on_a_gpu_a_head_changes_nothing(tiny, tmp_path, caplog, make, layers):
    def hot(config):
        with Runner(path, speculative_config=config, context_length=96, gpu_layers=layers) as runner:
            return runner.generate(
                PROMPT, max_tokens=30, ignore_eos=True, temperature=20.0, top_p=1.0, seed=3
            )

    path, config = make(tmp_path, tiny)
    plain, drafted = hot({"method": "none"}), hot(config | {"adaptive": False, "num_speculative_tokens": 3})
    assert (drafted.token_ids, drafted.logits_digest) == (plain.token_ids, plain.logits_digest)
    assert drafted.stats.spec_accept_token_num or ("--no-exact" in caplog.text and make is not inside)
