"""A server that starts again resumes its prompts from disk."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from server_support import serving, settings

pytestmark = pytest.mark.slow


def test_a_restarted_server_resumes_conversations_that_ran_together(tiny, tmp_path):
    system = {"role": "system", "content": "0123456789" * 20}
    chats = [[system, {"role": "user", "content": digit * 100}] for digit in "123"]
    runs = []
    for _ in range(2):
        catalog = {"plain": settings(tiny(), prompt_cache_dir=tmp_path)}
        with serving(catalog) as site, ThreadPoolExecutor() as pool:
            runs.append(list(pool.map(lambda chat: site.chat(messages=chat, seed=1), chats)))
    for cold, warm in zip(*runs, strict=True):
        assert warm.choices[0].logits_digest == cold.choices[0].logits_digest
        assert warm.usage.prompt_tokens_details.cached_tokens == warm.usage.prompt_tokens - 1
