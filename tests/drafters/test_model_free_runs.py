import pytest

from localspec import Runner
from localspec.errors import IncompatibleError

pytestmark = pytest.mark.slow

PROMPT = "one two three four five six. " * 4 + "one two"


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.7, "seed": 3}])
@pytest.mark.parametrize("method", ["ngram", "suffix", "recycle", "auto"])
def test_output_equals_plain(tiny, method, sampling):
    with Runner(tiny(), n_threads=1, speculative_config={"method": "none"}) as runner:
        plain = runner.generate(PROMPT, max_tokens=80, **sampling)
    config = {"method": method, "adaptive": False, "n_draft": 4}
    if method == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 4}
    with Runner(tiny(), n_threads=1, speculative_config=config) as runner:
        results = [runner.generate(PROMPT, max_tokens=80, **sampling) for _ in range(2)]
    for result in results:
        assert (result.token_ids, result.logits_digest) == (plain.token_ids, plain.logits_digest)
    assert results[1].stats.spec_draft_token_num > 0


def test_auto_refuses_a_named_draft_unless_told_to_go_on(tiny, caplog):
    config = {"method": "auto", "model": tiny("mamba")}
    with pytest.raises(IncompatibleError, match="recurrent"):
        Runner(tiny(), n_threads=1, speculative_config=config)
    with Runner(tiny(), n_threads=1, speculative_config=config, on_incompatible="plain") as runner:
        assert runner.describe()["drafters"] == ["ngram", "suffix", "recycle"]
    assert "draft model is not used" in caplog.text
