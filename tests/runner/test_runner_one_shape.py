"""What keeps a GPU exact, on llama.cpp's own CPU kernels, whose bits depend on a pass's shape too."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from systems import stock_differs

from localspec import IncompatibleError, Runner
from localspec.engine.kernels import binding
from localspec.engine.llama import model, params
from localspec.engine.llama.batch import chain_rows
from localspec.engine.llama.one_shape import in_one_shape


@given(st.integers(0, 600), st.integers(1, 40), st.integers(0, 300))
def test_a_token_meets_one_shape_and_one_width_whatever_is_drafted_with_it(start, count, spare):
    def shapes(rows):
        for call, padding in in_one_shape(rows, 512, start + count + spare):
            assert call[-1].position + padding < start + count + spare
            yield from [(len(call) + padding, (call[-1].position + padding) // 256)] * len(call)

    rows = chain_rows(range(count), start, 0, count)
    assert list(shapes(rows)) == [next(shapes([row])) for row in rows]


@pytest.fixture
def reply(tiny, monkeypatch):
    monkeypatch.setattr(params, "has_gpu", lambda: True)
    monkeypatch.setattr("localspec.session.plan.has_gpu", lambda: True)
    monkeypatch.setenv(binding.CHOICE_VARIABLE, "off")

    def run(drafts, **knobs):
        draft = {"model": str(tiny(quant="q4_k_m")), "num_speculative_tokens": 6, "adaptive": False}
        speculative = draft if drafts else {"method": "none"}
        with Runner(
            tiny(quant="q4_k_m"), speculative_config=speculative, gpu_layers=1, n_threads=1, **knobs
        ) as runner:
            return runner.generate("x y z " * 39, max_tokens=40, ignore_eos=True, seed=1)

    return run


@stock_differs
def test_one_shape_makes_it_exact_unless_the_user_gives_that_up(reply, caplog):
    plain, drafted = reply(False), reply(True)
    assert (
        drafted.exact and drafted.stats.spec_accept_token_num and drafted.logits_digest == plain.logits_digest
    )
    plain, drafted = reply(False, exact=False), reply(True, exact=False)
    assert not drafted.exact and drafted.logits_digest != plain.logits_digest
    assert not caplog.text


@stock_differs
def test_a_device_that_fails_the_self_test_decodes_plainly_with_a_notice(reply, monkeypatch, caplog):
    monkeypatch.setattr(model, "in_one_shape", lambda rows, size, _: model.in_batches(rows, size))
    drafted = reply(True)
    assert not drafted.exact and not drafted.stats.spec_draft_token_num and "--no-exact" in caplog.text
    assert drafted.logits_digest == reply(False).logits_digest
    with pytest.raises(IncompatibleError, match="GPU gives other logits"):
        reply(True, exact=True)
