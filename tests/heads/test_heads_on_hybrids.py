"""Heads that read only the target's last state draft for a hybrid, also after a prompt from disk."""

import ggml_head_checkpoints as made
import pytest

from localspec import Runner

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("make", [made.original_medusa, made.mlp, made.eagle])
def test_output_equals_plain(make, tiny, tmp_path):
    head = str(make().save(tmp_path / "head"))
    config = {"model": head, "hybrid": "rollback", "adaptive": False, "num_speculative_tokens": 3}
    results = []
    for speculative in ({"method": "none"}, config):
        with Runner(
            tiny("qwen35"), speculative_config=speculative, n_threads=1, prompt_cache_dir=tmp_path
        ) as runner:
            results.append(runner.generate("0123456789" * 3, temperature=1.5, seed=3, regex="[xqz]{32}"))
    plain, drafted = results
    assert (drafted.token_ids, drafted.logits_digest) == (plain.token_ids, plain.logits_digest)
    assert (plain.stats.cached_tokens, drafted.stats.cached_tokens) == (0, 22)
    assert 0 < drafted.stats.spec_accept_token_num < drafted.stats.spec_draft_token_num
