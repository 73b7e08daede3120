"""What the tests of the runner share."""

from localspec import Runner

PROMPT = "Hello world, the quick brown fox"
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 1.0, "seed": 42}


def plain(path, **knobs) -> Runner:
    return Runner(path, speculative_config={"method": "none"}, **{"n_threads": 1, **knobs})


def forced(draft, n_draft=4, /, **fields) -> dict:
    """A speculative_config that always drafts `n_draft` tokens."""
    fixed = {"method": "draft_model", "adaptive": False}
    return {**fixed, "model": str(draft), "num_speculative_tokens": n_draft, **fields}


def drafted(path, draft, n_draft=4, fields=None, **knobs) -> Runner:
    return Runner(
        path, speculative_config=forced(draft, n_draft, **(fields or {})), **{"n_threads": 1, **knobs}
    )


def prompt_of(count: int) -> str:
    """A prompt of exactly `count` tokens: the tiny vocabulary never merges digits."""
    return "".join(str(n * n) for n in range(count))[:count]


def outcome(result) -> tuple:
    """Everything in a result that speculation must not change."""
    usage = result.stats.prompt_tokens, result.stats.completion_tokens
    return result.token_ids, result.logits_digest, result.text, result.finish_reason, result.logprobs, usage


def assert_accepted_and_rejected(*results) -> None:
    accepted = sum(result.stats.spec_accept_token_num for result in results)
    assert 0 < accepted < sum(result.stats.spec_draft_token_num for result in results)
