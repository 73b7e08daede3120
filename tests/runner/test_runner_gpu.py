"""Layers on a GPU. `scripts/platforms gpu` builds an engine for one, and runs these on a software device."""

import os

import pytest

from localspec import Runner
from localspec.engine import StepTimes, has_gpu

pytestmark = pytest.mark.skipif(not os.environ.get("LOCALSPEC_TEST_GPU"), reason="needs LOCALSPEC_TEST_GPU")

PROMPT = "x y z " * 39  # the reply crosses 256 tokens
OPTIONS = {"max_tokens": 40, "ignore_eos": True, "temperature": 0.8, "seed": 3}


@pytest.fixture(autouse=True)
def _a_gpu():
    assert has_gpu()


def reply(model, speculative=None, **knobs):
    with Runner(
        model, speculative_config=speculative or {"method": "none"}, context_length=512, **knobs
    ) as runner:
        result = runner.generate(PROMPT, **OPTIONS)
    assert result.stats.prompt_tokens < 250 and result.stats.prompt_tokens + 40 > 260
    return result


def forced(draft, length=3, **knobs):
    return {"model": str(draft), "num_speculative_tokens": length, "adaptive": False, "draft": knobs}


@pytest.mark.parametrize(
    ("arch", "knobs", "draft_layers"),
    [
        ("llama", {"gpu_layers": -1}, -1),
        ("llama", {"gpu_layers": -1}, 0),
        ("llama", {"gpu_layers": 2}, 2),
        ("llama", {"gpu_layers": 0}, -1),
        ("llama", {"gpu_layers": 1}, 0),
        ("llama", {"gpu_layers": -1, "cache_type_k": "q8_0", "cache_type_v": "q8_0"}, 0),
        ("llama", {"gpu_layers": 2, "cache_type_k": "q4_0", "cache_type_v": "q4_0"}, 0),
        ("llama", {"gpu_layers": -1, "flash_attn": False}, 0),
        ("llama", {"gpu_layers": -1, "offload_kqv": False}, 0),
        ("gemma3", {"gpu_layers": -1}, 0),
        ("qwen3moe", {"gpu_layers": 2}, 0),
    ],
)
def test_a_draft_changes_nothing(tiny, arch, knobs, draft_layers):
    model, draft = tiny(arch, quant="q8_0", n_layer=3), tiny(arch, quant="q4_0", n_layer=3)
    plain = reply(model, **knobs)
    drafted = reply(model, forced(draft, 6, gpu_layers=draft_layers), **knobs)
    assert (drafted.token_ids, drafted.logits_digest) == (plain.token_ids, plain.logits_digest)
    stats = drafted.stats
    assert (
        0 < stats.spec_accept_token_num < stats.spec_draft_token_num
        if drafted.exact
        else not stats.spec_draft_token_num
    )
    assert drafted.exact or arch != "llama"
    assert drafted.portable is (not knobs["gpu_layers"])


@pytest.mark.parametrize("arch", ["llama", "gemma3", "qwen3moe", "qwen35"])
def test_layers_on_the_cpu_keep_our_kernels_and_agree_with_the_cpu_alone(tiny, arch):
    def logprobs(runner):
        found = runner.generate("Hello there", max_tokens=1, temperature=0, logprobs=True, top_logprobs=3)
        return [each.logprob for each in found.logprobs[0].top]

    model, times, plain = tiny(arch, n_layer=4), StepTimes(), {"method": "none"}
    with (
        Runner(model, speculative_config=plain) as cpu,
        Runner(model, speculative_config=plain, gpu_layers=2) as both,
    ):
        with times.counting(both._loaded.target.hook):
            found = logprobs(both)
        assert found == pytest.approx(logprobs(cpu), abs=0.1)
    assert {"target mul_mat", "target flash_attn_ext"} & set(times.kinds())


def test_no_exact_drafts_with_trees_and_several_requests(tiny, caplog):
    model = tiny(quant="q8_0", n_layer=3)
    with Runner(
        model, speculative_config={"model": str(model)}, gpu_layers=-1, exact=False, n_parallel=2
    ) as runner:
        assert not runner.generate("Hello", max_tokens=8).exact
        assert (runner.describe()["trees"], runner.describe()["n_parallel"], caplog.text) == (True, 2, "")
