"""Cached tokens leave llama.cpp and come back with their bits, wherever their cells lie."""

from contextlib import closing

import numpy as np
import pytest

from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.errors import EngineError

TOKENS = np.random.default_rng(2).integers(4, 384, 200).tolist()


def opened(path, **knobs):
    return closing(LlamaModel(path, Knobs(n_threads=2, context_length=256, n_ubatch=48, **knobs), 8, slots=2))


@pytest.mark.parametrize(("arch", "cache"), [("llama", "f32"), ("llama", "q8_0"), ("gemma4", "f16")])
def test_any_prefix_comes_back_with_its_bits(tiny, arch, cache):
    knobs = {"cache_type_k": cache, "cache_type_v": cache}
    with opened(tiny(arch), **knobs) as first, opened(tiny(arch), **knobs) as second:
        for model in (first, second):  # so that later tokens land in earlier cells
            model.slot(1).score(TOKENS[::-2], 0)
        first.score(TOKENS[:30], 0)
        first.rollback(0, 1)
        expected = first.score(TOKENS[30:158], 8).tobytes()
        first.score(TOKENS[158:], 0)
        rows = np.concatenate([first.export_rows(0, 0, 70), first.export_rows(0, 70, 150)])
        assert first.tokens == TOKENS and rows.shape == (150, first.token_bytes)

        second.import_rows(0, TOKENS[:20], rows[:20])
        second.rollback(0, 1)
        second.import_rows(0, TOKENS[20:150], rows[20:])
        assert second.score(TOKENS[150:158], 8).tobytes() == expected


def test_a_cache_that_cannot_be_moved_is_refused(tiny):
    with opened(tiny(), flash_attn=False) as model:
        model.score(TOKENS, 0)
        with pytest.raises(EngineError, match="Cannot copy"):
            model.export_rows(0, 0, 10)
