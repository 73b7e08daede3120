"""A draft with another tokenizer, through the runner."""

from localspec import Runner


def test_a_draft_with_another_tokenizer_drafts_and_changes_nothing(tiny):
    config = {"method": "universal", "model": str(tiny(tokenizer_variant="tokens")), "adaptive": False}
    with Runner(tiny(), speculative_config=config, n_threads=1) as runner:
        drafted = runner.generate("Hello world", max_tokens=40, temperature=0)
    with Runner(tiny(), speculative_config={"method": "none"}, n_threads=1) as runner:
        assert (
            runner.generate("Hello world", max_tokens=40, temperature=0).logits_digest
            == drafted.logits_digest
        )
    assert drafted.stats.spec_draft_token_num
