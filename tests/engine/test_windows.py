"""A windowed layer gives up old cells, and no bit shows it."""

import random
from contextlib import closing

import pytest
from tiny import N_VOCAB

from localspec import Runner
from localspec.engine import Knobs, LlamaModel
from localspec.engine.llama import params, windows
from localspec.engine.native import lib
from localspec.gguf_header import read_header

WINDOW, SMALL = 8, {"n_embd": 64, "n_ff": 64}


@pytest.fixture(autouse=True)
def free_early(monkeypatch):
    monkeypatch.setattr(windows, "RECENT", 12)
    monkeypatch.setattr(windows, "STEP", 6)


def opened(path, **options):
    return closing(LlamaModel(path, Knobs(n_threads=1, context_length=512, n_batch=16), 4, **options))


@pytest.mark.parametrize("arch", ["gemma4", "gpt-oss"])
def test_random_rollbacks_and_shares_give_the_bits_of_a_lone_text(tiny, arch):
    rng, path, freed = random.Random(arch), tiny(arch, window=WINDOW, **SMALL), 0
    with opened(path, slots=2) as model, opened(path) as alone:
        for _ in range(120):
            slot = rng.randrange(2)
            cached, choice = model.cached[slot], rng.random()
            if choice < 0.15 or len(cached) > 200:
                wanted = rng.randint(0, len(cached))
                model.rollback(wanted, slot)
                assert len(cached) <= wanted
            elif choice < 0.25:
                model.share(1 - slot, slot, rng.randint(0, len(model.cached[1 - slot])))
            elif choice < 0.35:
                model.keep_windows(slot, (rng.randrange(200), len(cached)))
            logits = model.slot(slot).score(rng.choices(range(N_VOCAB), k=rng.randint(1, 20)), 1).tobytes()
            alone.rollback(0)
            assert logits == alone.score(cached, 1).tobytes()  # in one call, which frees nothing
            freed += model.whole_from(slot) > 0
    assert freed > 30


def test_old_cells_go_but_recent_and_marked_lengths_stay_reachable(tiny):
    with opened(tiny("gemma4", window=WINDOW, **SMALL)) as model:
        model.keep_windows(0, (40, 100))
        sizes = []
        for _ in range(60):
            model.score([7, 8, 9, 10, 11], 0)
            sizes.append(
                lib.llama_state_seq_get_size_ext(model.context, 0, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)
            )
        assert max(sizes) <= sizes[0] / 5 * windows.most_cells(WINDOW, 5)
        for wanted, reached in ((288, 288), (200, 100), (99, 40), (39, 0)):
            model.rollback(wanted)
            assert len(model.tokens) == reached


def test_a_chats_next_turn_reuses_its_prompt_though_the_reply_is_rewritten(tiny, tmp_path):
    chat = [{"role": "user", "content": "0123456789" * 9}]
    options = {"temperature": 0, "regex": "[xqz]{90}"}
    path, knobs = tiny("gemma4", window=WINDOW, **SMALL), {"n_threads": 1, "n_batch": 16}
    with Runner(path, prompt_cache_dir=tmp_path, **knobs) as runner:
        first = runner.chat(chat, **options)
        chat += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
        second = runner.chat(chat, **options)
    assert second.stats.cached_tokens >= 90
    for cache in ({}, {"prompt_cache_dir": tmp_path}):
        with Runner(path, **cache, **knobs) as runner:
            again = runner.chat(chat, **options)
        assert again.logits_digest == second.logits_digest != first.logits_digest
        assert (again.stats.cached_tokens >= 90) == bool(cache)


def test_only_layers_without_a_window_count_as_growing(tiny):
    def growth(arch):
        header = read_header(tiny(arch))
        return params.cache_bytes(Knobs(), header, 8192) - params.cache_bytes(Knobs(), header, 4096)

    assert 2 * growth("gemma3") == growth("llama") > 0
