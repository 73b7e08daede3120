"""Work during a pass, and a draft model's padded steps. Neither may change a bit."""

from contextlib import closing

import numpy as np
import pytest

from localspec.engine import Alongside, Knobs, LlamaModel


def opened(path, **knobs):
    return closing(LlamaModel(path, Knobs(**{"n_threads": 3, "context_length": 32} | knobs), 4, slots=2))


@pytest.mark.parametrize(("threads", "seen"), [(3, 0), (1, 2)])
def test_work_runs_once_and_inside_the_pass_if_other_threads_can_go_on(tiny, threads, seen):
    with opened(tiny(), n_threads=threads) as model:
        expected, calls = model.score([5, 6], 2).tobytes(), []
        model.rollback(0)
        with Alongside(lambda: calls.append(len(model.tokens)) or 7) as work:
            found = model.score([5], 1).tobytes() + model.score([6], 1).tobytes()
        assert (calls, work.result, found) == ([seen], 7, expected)


def test_an_error_of_the_work_is_raised_after_the_pass(tiny):
    with opened(tiny()) as model:
        with pytest.raises(ZeroDivisionError), Alongside(lambda: 1 / 0):
            model.score([5], 1)
        assert model.tokens == [5]


@pytest.mark.parametrize("arch", ["llama", "gemma3", "qwen3moe", "gpt-oss"])
def test_padded_steps_have_the_bits_of_plain_ones_up_to_the_last_cell(tiny, arch):
    def steps(model):
        rng, found = np.random.default_rng(0), []
        while room := model.context_length - len(model.tokens):
            tokens = rng.integers(3, model.n_vocab, min(rng.integers(1, 3), room)).tolist()
            found.append(model.score(tokens, 1).tobytes())
            if rng.random() < 0.2:
                model.rollback(len(model.tokens) - 1)
        return found

    with opened(tiny(arch)) as plain, opened(tiny(arch)) as padded:
        padded.keep_one_graph()
        assert steps(padded) == steps(plain)


def test_slots_that_share_a_step_get_their_own_logits(tiny):
    with opened(tiny()) as model:
        slots, texts = [model.slot(0), model.slot(1)], [[5, 6], [9]]
        together = [row.tobytes() for row in slots[0].score_with(slots, texts)]
        for slot, text, row in zip(slots, texts, together, strict=True):
            slot.rollback(0)
            assert slot.score(text, 1).tobytes() == row
