"""The disk prompt cache: a new runner resumes a stored prompt, with the bits of a cold one."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from fuzzing import fuzz, mutate_bytes
from runner_support import SEEDED, drafted, outcome, plain, prompt_of
from tiny import CHATML, HYBRIDS

from localspec import ConfigError, Runner
from localspec.cache import folder as cache_folder
from localspec.config.build import from_file, from_keywords
from localspec.engine import LlamaModel
from localspec.engine.isolation.engine_thread import on_engine_thread
from localspec.engine.kernels import binding
from localspec.errors import EngineError
from localspec.session import loading
from localspec.session.plan import Plan

LONG = prompt_of(300)
REPLY = {"max_tokens": 6, **SEEDED}


@pytest.fixture(autouse=True)
def localspec_home(_session_home):
    """One for all of these tests, which spares them each model's trial and self-tests."""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def entries(folder, kind="rows"):
    return sorted(folder.glob(f"prompts-v1/*.{kind}"))


def ask(path, folder, prompt=LONG, **knobs):
    """The outcome and the cached tokens of a new runner's reply."""
    with plain(path, prompt_cache_dir=folder, **knobs) as runner:
        return answer(runner, prompt)


def answer(runner, prompt=LONG):
    result = runner.stream(prompt, **REPLY)._result()
    return outcome(result), result.stats.cached_tokens


def forget(runner):
    """Wait for the writes, and empty the slots."""
    done = threading.Event()
    runner._loaded._disk.files._jobs.put(done.set)
    assert done.wait(60)
    on_engine_thread(lambda: runner._loaded.target.rollback(0))


def limited(path, folder, max_bytes):
    config = folder.with_name("limited.yaml")
    config.write_text(f"inference: {{prompt_cache: {{dir: {folder.name}, max_bytes: {max_bytes}}}}}")
    return Runner.from_plan(Plan.of(from_file(config, path, {"n_threads": 1})))


@pytest.mark.parametrize(("arch", "knobs"), [("llama", {"cache_type_k": "q8_0"}), ("gemma4", {})])
@pytest.mark.slow
def test_the_longest_stored_prefix_is_found(tiny, folder, arch, knobs):
    path = tiny(arch)
    prompts = {LONG: 299, LONG[:200] + "x" * 70: 200, LONG[:128]: 127, LONG[:129]: 128, "y" + LONG: 0}
    with plain(path, **knobs) as cold:
        expected = {prompt: answer(cold, prompt)[0] for prompt in prompts}
    assert ask(path, folder, **knobs) == (expected[LONG], 0)
    others = {"n_threads": 2, "n_parallel": 2, "n_ubatch": 40, "context_length": 700}  # which change no bit
    with drafted(path, tiny(noise=0.1), prompt_cache_dir=folder, **knobs, **others) as warm:
        for prompt, cached in prompts.items():
            assert answer(warm, prompt) == (expected[prompt], cached)
            forget(warm)
            on_engine_thread(lambda: warm._loaded.target.rollback(0, 1))


def test_a_slot_is_extended_from_disk_and_a_reply_is_stored(tiny, folder):
    sevens = {"max_tokens": 100, "logit_bias": {4 + ord("7"): 100}, **SEEDED}
    with plain(tiny(), prompt_cache_dir=folder) as runner:
        turn = LONG + runner.generate(LONG, **sevens).text + " and"
    assert len(entries(folder)) == 4  # the prompt's last block has given way to a longer one
    with plain(tiny(), prompt_cache_dir=folder) as runner:
        answer(runner, LONG[:150])
        assert answer(runner, turn) == (ask(tiny(), None, turn)[0], 399)


@pytest.mark.parametrize("arch", [*HYBRIDS, "mamba"])
@pytest.mark.slow
def test_a_recurrent_state_is_stored_where_prompts_part(tiny, folder, arch):
    path, system = tiny(arch, chat_template=CHATML), {"role": "system", "content": LONG}
    first, other = ([system, {"role": "user", "content": text}] for text in (LONG[:90], "Bye"))
    speculative = {"method": "none"} if arch == "mamba" else {"hybrid": "rollback"}
    with plain(path) as cold:
        expected = [answer(cold, messages)[0] for messages in (first, other)]
    for warm in (False, True):
        with Runner(path, speculative_config=speculative, prompt_cache_dir=folder, n_threads=1) as runner:
            found, cached = answer(runner, first)
            assert found == expected[0] and (cached > 390 if warm else cached == 0)
            forget(runner)
            found, cached = answer(runner, other)
            assert found == expected[1] and 300 < cached < 330


def test_all_that_changes_the_bits_is_in_the_key(tiny, folder, tmp_path, monkeypatch):
    path = shutil.copy(tiny(), tmp_path / "model.gguf")
    ask(path, folder)
    assert ask(tiny(), folder)[1] == 299  # the same bytes in another file
    for knobs in ({"cache_type_v": "f32"}, {"rope_freq_base": 500}, {"rope_freq_scale": 0.5}):
        assert ask(path, folder, **knobs)[1] == 0
    with monkeypatch.context() as patch:
        patch.setattr("localspec.cache.disk.NUMERICS", binding.NUMERICS + 1)
        assert ask(path, folder)[1] == 0
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_fitted_here", lambda plan: replace(plan, repack=False))
        assert ask(path, folder)[1] == 299  # which changes no bit
    before = path.stat()
    with path.open("rb+") as file:
        file.seek(before.st_size // 8 * 4)
        file.write(b"\0\0\x80\x3f")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(path, folder)[1] == 0


def test_only_a_portable_model_shares_entries_between_cpus(tiny, folder, monkeypatch):
    for name in ("one", "another"):
        monkeypatch.setattr("localspec.cache.disk.cpu_name", lambda name=name: name)
        cached = ask(tiny(), folder)[1]
    assert cached == 299
    monkeypatch.setattr(binding.Hook, "portable", property(lambda _: False, lambda *_: None), raising=False)
    ask(tiny(), folder)
    monkeypatch.setattr("localspec.cache.disk.cpu_name", lambda: "a third")
    assert [ask(tiny(), folder)[1] for _ in range(2)] == [0, 299]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_entries_are_private(tiny, folder):
    (folder / "prompts-v1").mkdir(0o755, parents=True)
    ask(tiny(), folder)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("*/*")}
    assert modes == {0o600} and stat.S_IMODE((folder / "prompts-v1").stat().st_mode) == 0o700


def test_the_least_recently_used_go_first_and_chains_from_their_end(tiny, folder, caplog):
    a, b, c = (letter + LONG[:249] for letter in "abc")  # each is 255 KiB with its reply
    with limited(tiny(), folder, 660 << 10) as runner:
        (mine := folder / "prompts-v1" / "notes.txt").write_text("not an entry")
        found = []
        for prompt in (a, b, a, c, a, b):
            found.append(answer(runner, prompt)[1])
            forget(runner)
            assert sum(path.stat().st_size for path in entries(folder)) <= 660 << 10
    assert found == [0, 0, 249, 0, 249, 128] and mine.exists() and not caplog.text
    with limited(tiny(), folder, 200 << 10) as runner:
        for _ in range(2):
            forget(runner)
            assert answer(runner, b)[1] == 128
    assert len(entries(folder)) == 1 and caplog.text.count("max_bytes") == 1


def test_what_a_dead_process_left_is_removed(tiny, folder):
    ask(tiny(), folder)
    old, new = (path.with_name(f".{path.name}.0123abcd.partial") for path in entries(folder)[:2])
    old.touch(), new.touch()
    os.utime(old, (time.time() - 3600,) * 2)
    assert ask(tiny(), folder)[1] == 299 and not old.exists() and new.exists()


def test_a_full_disk_or_a_deleted_folder_costs_only_speed(tiny, folder, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = ask(tiny(), None)
    with plain(tiny(), prompt_cache_dir=folder) as runner:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert answer(runner) == expected
            forget(runner)
        assert not entries(folder) and not entries(folder, "partial")
        shutil.rmtree(folder)
        assert answer(runner) == expected
    assert caplog.text.count("No space left") == 1 and ask(tiny(), folder) == (expected[0], 299)


def test_a_slow_disk_holds_up_no_reply_and_fills_no_memory(tiny, folder, monkeypatch):
    go = threading.Event()
    monkeypatch.setattr(cache_folder, "_BACKLOG_BYTES", 150 << 10)
    with plain(tiny(), prompt_cache_dir=folder) as runner:
        forget(runner)
        runner._loaded._disk.files._jobs.put(lambda: go.wait(60))
        answer(runner)
        assert not entries(folder)
        go.set()
    assert len(entries(folder)) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_the_child_of_a_fork_writes_too(tiny, folder):
    script = (
        "import os, sys; from localspec import Runner\n"
        "runner = Runner(sys.argv[1], prompt_cache_dir=sys.argv[2], n_threads=1)\n"
        "os.wait() if os.fork() else runner.generate(sys.argv[3], max_tokens=1)"
    )  # and the runner is left for the exit to close
    subprocess.run([sys.executable, "-c", script, tiny(), folder, LONG], check=True, timeout=120)
    assert ask(tiny(), folder) == (ask(tiny(), None)[0], 299)


def test_a_cancelled_request_leaves_what_it_has_read(tiny, folder):
    def stop(what, done, _):
        if what == "prefill" and done > 200:
            raise InterruptedError

    with plain(tiny(), prompt_cache_dir=folder, progress=stop) as runner, pytest.raises(InterruptedError):
        answer(runner)
    assert ask(tiny(), folder) == (ask(tiny(), None)[0], 256)


@pytest.mark.parametrize(
    ("arch", "knobs", "reason"),
    [
        ("llama", {"flash_attn": False}, "flash_attn off"),
        ("llama", {}, "bits"),
        ("lfm2", {}, "cannot be copied"),
    ],
)
def test_a_cache_that_cannot_be_kept_gets_one_notice(tiny, folder, monkeypatch, caplog, arch, knobs, reason):
    if reason == "bits":
        monkeypatch.setenv(binding.CHOICE_VARIABLE, "off")
    with plain(tiny(arch, window=16 if arch == "lfm2" else None), prompt_cache_dir=folder, **knobs) as runner:
        answer(runner)
        assert runner.describe()["prompt_cache_dir"] is None
    notices = [message for message in caplog.messages if "not kept on disk" in message]
    assert len(notices) == 1 and reason in notices[0] and not folder.exists()


def test_a_folder_that_cannot_be_made_gets_a_notice(tiny, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert ask(tiny(), tmp_path / "file" / "below")[1] == 0 and "cannot be used" in caplog.text


def test_the_self_test_catches_rows_that_do_not_come_back(tiny, folder, tmp_path, monkeypatch, caplog):
    real = LlamaModel.import_rows
    monkeypatch.setattr(LlamaModel, "import_rows", lambda *given: real(*given[:3], given[3][::-1] // 2))
    ask(shutil.copy(tiny(), tmp_path / "untested.gguf"), folder)
    assert "cannot be copied" in caplog.text and not entries(folder)


@pytest.mark.parametrize("step", ["import_rows", "export_rows"])
def test_a_transfer_that_fails_later_costs_only_speed(tiny, folder, monkeypatch, caplog, step):
    def fail(*_):
        raise EngineError("It failed.")

    ask(tiny(), folder, LONG[:100])
    monkeypatch.setattr(LlamaModel, step, fail)
    assert ask(tiny(), folder)[0] == ask(tiny(), None)[0] and caplog.text.count("It failed.") == 1


def test_the_settings(tiny, tmp_path, caplog):
    def read(section, **overrides):
        (file := tmp_path / "a.yaml").write_text(f"inference: {{prompt_cache: {section}}}")
        settings = from_file(file, tiny(), overrides)
        return settings.prompt_cache, settings.prompt_cache_dir, settings.prompt_cache_max_bytes

    assert read("{dir: kept, max_bytes: 5}") == (True, tmp_path / "kept", 5)
    assert read("{enabled: false, max_bytes: 5}", prompt_cache_dir=tmp_path) == (True, tmp_path, 5)
    assert read("{dir: ''}") == (True, None, 4 << 30) and not caplog.text
    assert read("{dir: kept, enabled: false}")[:2] == (False, None) and "has no effect" in caplog.text
    for section, problem in (
        ("{dir: a.yaml}", "dir must be a folder"),
        ("{dir: [1]}", "dir must be a folder's path"),
        ("{dir: kept, max_bytes: 0}", "max_bytes must be at least 1"),
    ):
        with pytest.raises(ConfigError, match=f"inference.prompt_cache.{problem}"):
            read(section)
    with pytest.raises(ConfigError, match="prompt_cache_dir must be a folder's path"):
        from_keywords(tiny(), None, {"prompt_cache_dir": ""})


@pytest.mark.parametrize("arch", ["llama", "qwen35"])
@pytest.mark.slow
def test_fuzz_prompt_cache_entries(tiny, folder, arch):
    """Whatever happens to the files, the reply is the cold one and the cache mends itself."""
    with plain(tiny(arch, n_embd=64, n_ff=64), prompt_cache_dir=folder) as runner:
        expected = answer(runner)[0]
        forget(runner)
        whole = {path: path.read_bytes() for path in entries(folder) + entries(folder, "state")}

        def case(rng):
            for path, data in whole.items():
                path.write_bytes(data)
            for path in rng.sample(list(whole), rng.randint(1, 2)):
                mutated = mutate_bytes(rng, whole[path], within=rng.choice([40, 600, None]))
                path.write_bytes(rng.choice([mutated] * 4 + [b"", rng.choice(list(whole.values()))]))
                if rng.random() < 0.1:
                    path.unlink()
            for _ in range(3):  # one damaged entry may hide the next
                found, cached = answer(runner)
                assert found == expected
                forget(runner)
            assert cached >= 292

        fuzz(case, 12)


@pytest.mark.slow
def test_a_requests_work_does_not_grow_with_the_folder(tiny, tmp_path, monkeypatch):
    """It counts the entries that are listed or opened."""

    def scandir(folder, listed=os.scandir):
        touched.extend(os.listdir(folder))  # noqa: PTH208
        return listed(folder)

    touched, opened = [], Path.open
    with plain(tiny(quant="q8_0"), prompt_cache_dir=tmp_path) as runner, monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        patch.setattr(Path, "open", lambda path, *a, **k: touched.append(path) or opened(path, *a, **k))
        for number in range(400):
            runner.generate(f"Hello world {number} the quick brown fox", max_tokens=2, seed=1)
    assert len(touched) < 400 * 80  # a look at every entry for each request would be 400 * 200
