"""Whatever shares a pass or the cache, a token's logits are those of its own text alone."""

import random
from contextlib import closing

import pytest
from tiny import N_VOCAB

from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.engine.protocol import Part
from localspec.errors import CancelledError, EngineError

SLOTS = 3


def opened(path, **knobs):
    settings = Knobs(**{"n_threads": 1, "context_length": 96, **knobs})
    return closing(LlamaModel(path, settings, 32, slots=SLOTS, branches=12))


def random_part(rng, slot):
    tokens = rng.choices(range(N_VOCAB), k=rng.randint(1, 5))
    if rng.random() < 0.5:
        return Part(slot, tokens, len(tokens), [-1, *map(rng.randrange, range(1, len(tokens)))])
    return Part(slot, [*rng.choices(range(N_VOCAB), k=rng.randint(0, 12)), *tokens], len(tokens))


def texts_of(part, cached):
    texts = []
    for token, parent in zip(part.tokens, part.parents or range(-1, len(part.tokens) - 1), strict=True):
        texts.append([*(texts[parent] if parent >= 0 else cached), token])
    return texts[len(texts) - part.rows :]


@pytest.mark.parametrize(
    ("arch", "knobs"),
    [
        ("llama", {"n_threads": 2}),
        ("llama", {"n_batch": 3, "cache_type_k": "q8_0", "cache_type_v": "q8_0"}),
        ("qwen3moe", {}),
        ("gemma3", {}),
        ("gpt-oss", {"n_ubatch": 2}),
    ],
)
@pytest.mark.slow
def test_random_trees_slots_and_shared_prefixes_give_the_bits_of_a_lone_text(tiny, arch, knobs):
    rng = random.Random(arch)
    with opened(tiny(arch), **knobs) as model, opened(tiny(arch), **{**knobs, "n_threads": 1}) as alone:
        for _ in range(40):
            parts = [random_part(rng, slot) for slot in rng.sample(range(SLOTS), rng.randint(1, SLOTS))]
            texts = [texts_of(part, model.cached[part.slot]) for part in parts]
            for part, own, scored in zip(parts, texts, model.score_parts(parts), strict=True):
                row = rng.randrange(part.rows)
                alone.rollback(0)
                assert scored.logits[row].tobytes() == alone.score(own[row], 1).tobytes()
                if part.parents:
                    model.keep_branch(part.slot, row)
                    assert model.cached[part.slot] == own[row]
            for slot, cached in enumerate(model.cached):
                if len(cached) > 78 or rng.random() < 0.1:
                    model.share(rng.randrange(SLOTS), slot, rng.randrange(78))


@pytest.mark.parametrize("anchors", [True, False])
def test_cells_behind_a_window_are_kept_or_known_to_be_lost(tiny, monkeypatch, anchors):
    """Slot 1 leaves a hole at the start of the cache, so slot 0's next tokens land on its own early ones."""
    text = [7 * i % N_VOCAB for i in range(90)]
    if not anchors:
        monkeypatch.setattr("localspec.engine.pinned.LLAMA_MAX_SEQ", SLOTS + 12)
    with opened(tiny("gemma3")) as model:
        expected = model.score(text[:40], 1).tobytes()
        model.rollback(0)
        model.slot(1).score([5], 0)
        model.score(text[:80], 0)
        model.rollback(0, 1)
        model.score(text[80:], 0)
        model.rollback(39)
        assert model.tokens == text[: 39 * anchors]
        assert model.score(text[len(model.tokens) : 40], 1).tobytes() == expected


def test_a_pass_that_fails_leaves_every_slot_and_branch_as_it_was(tiny):
    tree = Part(0, list(range(14)), 14, [-1] + [0] * 13)
    with opened(tiny()) as model:
        model.score([1, 2, 3], 0)
        model.interrupt()
        with pytest.raises(CancelledError):
            model.score_parts([tree, Part(1, [4], 1)])
        model.interrupt(False)
        with pytest.raises(EngineError, match="branches"):
            model.score_parts([tree, tree._replace(slot=1)])
        assert model.cached == [[1, 2, 3], [], []]
        row = model.score_parts([tree])[0].logits[13].tobytes()
        model.rollback(3)
        assert model.score([0, 13], 1).tobytes() == row
