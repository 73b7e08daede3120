"""`exact` and `portable` say what held of every pass up to the end of a reply."""

import pytest
from runner_support import PROMPT, SEEDED, plain

from localspec import IncompatibleError
from localspec.engine.kernels import binding
from localspec.engine.llama import params

Q8_0 = 8


@pytest.fixture(autouse=True)
def _tiles_on_any_cpu(monkeypatch):
    monkeypatch.setenv(binding.CHOICE_VARIABLE, binding.instruction_sets()[0])


def promised(runner):
    """(exact, portable), on which a result, its dictionary and `describe` agree."""
    with runner:
        result, described = runner.generate(PROMPT, max_tokens=3, **SEEDED), runner.describe()
    for fields in (result.to_dict(), described):
        told = fields["exact"], fields["portable"], fields["numerics"]
        assert told == (result.exact, result.portable, binding.NUMERICS) == (*told[:2], result.numerics)
    return result.exact, result.portable


def test_only_our_own_arithmetic_is_portable(tiny, monkeypatch):
    model = tiny(quant="q8_0")
    assert promised(plain(model)) == (True, True)
    assert promised(plain(model, flash_attn=False)) == (True, False)
    assert promised(plain(tiny(quant="tq2_0", n_layer=1, n_ff=256))) == (True, False)
    with monkeypatch.context() as patch:
        patch.setattr(params, "has_gpu", lambda: True)
        assert promised(plain(model, gpu_layers=1, exact=False)) == (False, False)
    monkeypatch.setenv(binding.CHOICE_VARIABLE, "off")
    assert promised(plain(model)) == (False, False)


def decline_products(monkeypatch):
    """From the next graph on the kernels know no product of Q8_0, and hand those nodes to ggml."""
    monkeypatch.setattr(binding._engine().types[Q8_0], "dot", None)


def test_a_node_that_is_declined_in_mid_reply_withdraws_both_promises(tiny, monkeypatch, caplog):
    with plain(tiny(quant="q8_0")) as runner:
        before = runner.generate("Hello", max_tokens=4, **SEEDED)
        stream = runner.stream(PROMPT, max_tokens=20, **SEEDED)
        next(stream)
        assert before.exact and before.portable and runner.describe()["exact"]
        decline_products(monkeypatch)
        during = list(stream)[-1].result
        assert (during.exact, during.portable) == (False, False)
        assert runner.generate("Hello", max_tokens=4, **SEEDED).logits_digest != before.logits_digest
        assert promised(runner) == (False, False)
    assert caplog.text.count("a product or an attention that our kernels do not know") == 1


def test_with_exact_required_a_declined_node_is_an_error(tiny, monkeypatch):
    with plain(tiny(quant="q8_0"), exact=True) as runner:
        decline_products(monkeypatch)
        with pytest.raises(IncompatibleError, match="our kernels do not know"):
            runner.generate(PROMPT, max_tokens=4)
    with pytest.raises(IncompatibleError, match="our kernels do not know"):
        plain(tiny(quant="q8_0"), exact=True)
