"""What a desktop app needs: counting tokens, fitting a conversation, and progress that moves."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec import AsyncRunner, PromptError, Runner

SYSTEM = {"role": "system", "content": "Be brief."}
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def runner(tiny):
    with Runner(tiny(), context_length=1024, n_threads=1) as runner:
        yield runner


@pytest.mark.parametrize(
    ("prompt", "options"), [("Café <|im_end|>", {}), (HELLO, {"system": "Hi"}), (HELLO, {"tools": TOOLS})]
)
def test_the_count_is_the_requests(runner, prompt, options):
    *_, last = runner.stream(prompt, max_tokens=1, **options)
    assert runner.count_tokens(prompt, **options) == last.result.stats.prompt_tokens


def test_what_does_not_fit_is_counted_too(runner):
    assert runner.count_tokens("x y " * 5000) > 5000
    with pytest.raises(PromptError):
        runner.count_tokens([{"content": "no role"}])


@settings(max_examples=25)
@given(st.lists(st.integers(1, 150), max_size=12), st.integers(1, 400))
def test_fit_keeps_the_system_message_and_as_many_of_the_newest_turns_as_fit(runner, sizes, room):
    turns = [[{"role": role, "content": "x " * size} for role in ("user", "assistant")] for size in sizes]
    choices = [[SYSTEM, *sum(turns[first:], []), *HELLO] for first in range(len(turns) + 1)]  # noqa: RUF017
    wanted = next(each for each in choices if runner.count_tokens(each) + room <= 1024)
    assert runner.fit(choices[0], max_tokens=room) == wanted


def test_the_last_turn_stays_even_if_it_is_too_long(runner):
    last = [{"role": "user", "content": "x y " * 5000}]
    assert runner.fit([*HELLO, {"role": "assistant", "content": "Hi"}, *last]) == last


def test_asyncio_has_both(runner, tiny):
    async def both():
        async with AsyncRunner(tiny(), context_length=1024) as other:
            return await other.count_tokens(HELLO), await other.fit(HELLO)

    assert asyncio.run(both()) == (runner.count_tokens(HELLO), HELLO)


@pytest.mark.slow
def test_load_progress_moves_and_never_goes_back(real_model, monkeypatch):
    monkeypatch.setattr("localspec.engine.isolation.engine_thread.WAKE_SECONDS", 0.002)
    path, seen = real_model("smollm2_135m:q4_0"), []
    Runner(path, progress=lambda what, done, total: what == "load" and seen.append(done / total)).close()
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1)
    assert len({share for share in seen if 0.1 < share < 0.9}) >= 3
