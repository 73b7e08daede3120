"""The asyncio interface."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from server_support import ENDLESS, HELLO, PATIENCE, Turnstile

from localspec import AsyncRunner, CancelledError, ConfigError, LocalSpecError, PromptError, Runner

SHORT = {**ENDLESS, "max_tokens": 3}


@pytest.fixture
def make(tiny):
    def runner(kind=AsyncRunner, **knobs):
        return kind(tiny(quant="q8_0"), speculative_config={"method": "none"}, n_threads=1, **knobs)

    return runner


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_many_streams_equal_solo_runs_on_few_threads_and_not_the_loops(make):
    async def read(runner, seed):
        chunks = [chunk async for chunk in runner.stream("Hello", seed=seed, max_tokens=6)]
        threads.append(sum(thread.name.startswith("localspec-") for thread in threading.enumerate()))
        return "".join(chunk.text for chunk in chunks), chunks[-1].result.logits_digest

    async def main():
        unusable = ThreadPoolExecutor(1)
        unusable.shutdown()
        asyncio.get_running_loop().set_default_executor(unusable)
        async with make(n_parallel=3) as runner:
            chat = await runner.chat(HELLO, seed=1, max_tokens=6)
            return chat, await asyncio.gather(*(read(runner, seed) for seed in range(60)))

    threads, before = [], threading.active_count()
    chat, streamed = run(main())
    with make(Runner) as solo:
        assert chat.logits_digest == solo.chat(HELLO, seed=1, max_tokens=6).logits_digest
        results = [solo.generate("Hello", seed=seed, max_tokens=6) for seed in range(60)]
    assert streamed == [(result.text, result.logits_digest) for result in results]
    assert max(threads) <= before + 6


@pytest.mark.parametrize("how", ["cancel a call", "cancel between reads", "break", "close"])
def test_work_stops_and_the_loop_runs_while_the_engine_is_held(make, monkeypatch, how):
    turnstile, kept = Turnstile(monkeypatch), []

    async def use(runner):
        if how == "cancel a call":
            await runner.generate("Hello", **ENDLESS)
        elif how == "break":
            async for _ in runner.stream("Hello", **ENDLESS):
                await until(lambda: turnstile.tokens == 4)
                break
        else:
            kept.append(runner.stream("Hello", **ENDLESS))
            async for _ in kept[0]:
                await asyncio.sleep(PATIENCE * (how != "close"))

    async def main():
        async with make() as runner:
            with turnstile.held_after(4):
                task = asyncio.create_task(use(runner))
                await until(lambda: turnstile.tokens == 4)
                await asyncio.sleep(0.02)
                if how.startswith("cancel"):
                    task.cancel()
                elif how == "close":
                    kept[0].close()
                [ending] = await asyncio.gather(task, return_exceptions=True)
            assert type(ending) is {"break": type(None), "close": CancelledError}.get(
                how, asyncio.CancelledError
            )
            await runner.generate("Hello", **SHORT)

    run(main())
    assert turnstile.tokens - 3 in (4, 5)


def test_a_paused_stream_blocks_nobody_and_close_ends_running_and_waiting_ones(make, monkeypatch):
    turnstile = Turnstile(monkeypatch)

    async def main():
        runner = await make().open()
        paused = runner.stream("Hello", **SHORT)
        await anext(paused)
        await runner.generate("Hello", **SHORT)
        assert len([chunk async for chunk in paused]) == 2
        with turnstile.held_after(1):
            tasks = [asyncio.create_task(runner.generate("Hello", **ENDLESS)) for _ in range(3)]
            await until(lambda: turnstile.tokens == 7)
            await asyncio.sleep(0.1)
            closing = asyncio.create_task(runner.close())
            await asyncio.sleep(0.05)
        await closing
        await runner.close()
        for ending in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(ending, LocalSpecError) and "closed" in str(ending)
        with pytest.raises(LocalSpecError, match="closed"):
            await runner.generate("Hello")

    run(main())


def test_errors_come_where_they_are_awaited(make):
    async def main():
        with pytest.raises(LocalSpecError, match="not open"):
            await make().generate("Hello")
        with pytest.raises(ConfigError, match="n_parallel"):
            await make(n_parallel=0).open()
        async with make() as runner:
            with pytest.raises(ConfigError, match="temperature"):
                async with runner.stream("Hello", temperature=-1):
                    pass
            with pytest.raises(PromptError):
                await anext(runner.stream(""))

    run(main())


def test_progress_comes_on_the_loop(make):
    seen = set()

    async def main():
        async with make(progress=lambda what, *_: seen.add((what, threading.current_thread()))) as runner:
            await runner.generate("1" * 700, max_tokens=1)

    run(main())
    assert seen == {(what, threading.current_thread()) for what in ("load", "prefill")}


def test_a_cancelled_open_leaves_nothing_loaded(make, monkeypatch):
    started, go, made, load = threading.Event(), threading.Event(), [], Runner.from_plan

    def slow(*arguments):
        made.append(load(*arguments))
        started.set()
        go.wait(PATIENCE)
        return made[0]

    async def main():
        runner = make()
        opening = asyncio.create_task(runner.open())
        await until(started.is_set)
        opening.cancel()
        with pytest.raises(asyncio.CancelledError):
            await opening
        go.set()
        await until(lambda: not made[0]._release.alive)

    monkeypatch.setattr(Runner, "from_plan", slow)
    run(main())
