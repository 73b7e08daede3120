"""Whatever a runner did before, and whatever shares its passes, a reply has the bits of a fresh runner's."""

from random import Random

import pytest
from fuzzing import fuzz
from runner_support import SEEDED, outcome, plain
from tiny import WINDOWED

from localspec import Runner

SMALL = {"n_embd": 64, "n_ff": 64, "n_head": 2, "n_head_kv": 1}
CACHES = ("f16", "f32", "bf16", "q8_0", "q4_0", "q5_1")
TREE = "[(0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]"


def digits(rng, count):
    """`count` tokens: the tiny vocabulary never merges digits."""
    return "".join(rng.choices("0123456789", k=count))


def overlapping_prompts(rng, count, longest):
    """Each starts like one of two texts, for a stretch, so slots share cells and free them out of order."""
    stems = [digits(rng, longest // 2) for _ in range(2)]
    starts = (rng.choice(stems)[: rng.randint(0, longest // 2)] for _ in range(count))
    return [start + digits(rng, rng.randint(1, longest // 2)) for start in starts]


def assert_as_when_fresh(path, knobs, answered):
    """One slot, emptied before each reply, with no drafter and whole micro-batches."""
    with plain(path, **knobs) as alone:
        for prompt, options, result in answered:
            alone._loaded.target.rollback(0)
            expected = alone.generate(prompt, **options)
            assert expected.stats.cached_tokens == 0
            assert result.exact and outcome(result) == outcome(expected)


def one_after_another(path, same, differing, count):
    options = {"max_tokens": 3, "top_logprobs": 1, **SEEDED}
    prompts = overlapping_prompts(Random(1), count, same["context_length"] - 30)
    with plain(path, **same, **differing) as used:
        answered = [(prompt, options, used.generate(prompt, **options)) for prompt in prompts]
    assert sum(result.stats.cached_tokens > 0 for *_, result in answered) > count // 2
    assert_as_when_fresh(path, same, answered)


def test_a_window_with_four_slots_and_passes_of_several_micro_batches(tiny):
    path = tiny("gemma3", window=32, **SMALL)
    one_after_another(path, {"context_length": 256}, {"n_parallel": 4, "n_ubatch": 31}, 40)


def test_a_key_cache_of_f32_with_two_slots(tiny):
    one_after_another(tiny(**SMALL), {"context_length": 256, "cache_type_k": "f32"}, {"n_parallel": 2}, 20)


def read_in_turns(rng, runner, prompts):
    """Starts, reads and cancels requests in a random order, and returns those that finished."""
    waiting, running, answered = list(prompts), [], []
    while waiting or running:
        if waiting and (not running or (len(running) < 5 and rng.random() < 0.3)):
            options = {
                "max_tokens": rng.randint(1, 24),
                "temperature": rng.choice((0, 1)),
                "seed": len(waiting),
            }
            prompt = waiting.pop()
            running.append((prompt, options, runner.stream(prompt, **options)))
        prompt, options, stream = job = rng.choice(running)
        if rng.random() < 0.03:
            stream.close()
            running.remove(job)
        elif result := next(stream).result:
            running.remove(job)
            answered.append((prompt, options, result))
    return answered


@pytest.mark.slow
def test_fuzz_histories(tiny):
    def case(rng):
        arch = rng.choice((*WINDOWED, "llama", "qwen3moe"))
        shape = {"window": rng.choice((5, 32)) if arch in WINDOWED else None, "quant": "q8_0", **SMALL}
        path, draft = tiny(arch, **shape), str(tiny(arch, noise=0.05, **shape))
        same = {"context_length": 256, "cache_type_k": rng.choice(CACHES), "cache_type_v": rng.choice(CACHES)}
        tree = {"model": draft, "adaptive": False, "speculative_token_tree": TREE}
        chain = {"model": draft, "adaptive": False, "num_speculative_tokens": 5}
        differing = {
            "speculative_config": rng.choice((tree, tree, chain, {"method": "auto"}, {"method": "none"})),
            "n_parallel": rng.randint(1, 4),
            "n_ubatch": rng.choice((3, 7, 31, 512)),
            "n_threads": rng.randint(1, 3),
        }
        with Runner(path, **same, **differing) as used:
            answered = read_in_turns(rng, used, overlapping_prompts(rng, 16, 220))
        assert answered
        assert_as_when_fresh(path, same, answered)

    fuzz(case, 6)
