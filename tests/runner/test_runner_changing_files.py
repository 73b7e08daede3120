"""A model's file that changes while it is loaded gives the same reply or a short error."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from runner_support import GREEDY, PROMPT, drafted, outcome, plain
from systems import WINDOWS, overwrite, posix

from localspec import ModelFileError
from localspec.engine.llama.model import LlamaModel
from localspec.gguf_header import stamp_of


@pytest.fixture
def path(tiny, tmp_path):
    return shutil.copy2(tiny(quant="q8_0"), tmp_path / "model.gguf")


def answer(runner):
    return outcome(runner.generate(PROMPT, max_tokens=6, **GREEDY))


def overwrite_keeping_the_date(path, other):
    with path.open("rb") as file:
        before, stamp = path.stat(), stamp_of(file)
        while stamp_of(file) == stamp:  # its clock is coarse
            overwrite(path, other)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def empty(path, _):
    if WINDOWS:
        pytest.skip("it does not let a mapped file shrink")
    os.truncate(path, 0)


CHANGES = {
    "overwritten": overwrite,
    "overwritten with the old date": overwrite_keeping_the_date,
    "emptied": empty,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("role", ["target", "draft"])
def test_a_change_between_requests(tiny, path, change, role):
    with plain(path) if role == "target" else drafted(tiny(quant="q8_0"), path) as runner:
        answer(runner)
        CHANGES[change](path, tiny(quant="q8_0", seed=5))
        for _ in range(2):
            with pytest.raises(ModelFileError, match=r"model\.gguf was changed"):
                answer(runner)


@pytest.mark.parametrize("change", ["overwritten", "emptied"])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_change_in_the_middle_of_a_pass(tiny, path, change, threads, monkeypatch):
    with plain(path, n_threads=threads) as runner:
        target, other = runner._loaded.target, tiny(quant="q8_0", seed=5)
        decode = target._decode
        monkeypatch.setattr(target, "_decode", lambda *rest: (CHANGES[change](path, other), decode(*rest))[1])
        with pytest.raises(ModelFileError, match="was changed"):
            next(runner.stream(PROMPT))


@posix("an open file that can be renamed")
def test_renaming_replacing_and_deleting_change_nothing(tiny, path):
    with plain(path) as runner:
        expected, moved = answer(runner), path.with_name("moved.gguf")
        for change in (
            lambda: path.chmod(0o400),
            lambda: path.rename(moved),
            lambda: shutil.copy(tiny(quant="q8_0", seed=5), path).replace(moved),
        ):
            change()
            assert answer(runner) == expected


OTHER_BUS_ERROR = """
import mmap, os, resource, sys
from pathlib import Path
from localspec.engine.isolation.watch import Watch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open(sys.argv[2], "rb") as file, Watch([Path(sys.argv[1])]).reading():
    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    os.truncate(sys.argv[2], 0)
    data[0]
"""


@posix("SIGBUS")
def test_a_bus_error_of_the_hosts_own_reaches_its_handler(tiny, path):
    command = [sys.executable, "-X", "faulthandler", "-c", OTHER_BUS_ERROR, tiny(), path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == -signal.SIGBUS and "Bus error" in done.stderr


@posix("an open file that can be replaced")
@pytest.mark.parametrize("moment", ["before", "after", "started"])
def test_a_file_that_is_replaced_while_it_loads_poisons_no_stored_prompt(
    tiny, path, tmp_path, monkeypatch, moment
):
    def replace_once():
        with suppress(FileNotFoundError):
            Path(new).replace(path)

    def hooked(*arguments):
        if moment != "after":
            replace_once()
        made = work(*arguments)
        replace_once()
        return made

    def reply(model, **knobs):
        with plain(model, **knobs) as runner:
            return answer(runner)

    other, name = tiny(quant="q8_0", seed=1), "start" if moment == "started" else "_load"
    new, work = shutil.copy2(other, tmp_path / "new.gguf"), getattr(LlamaModel, name)
    expected, old = reply(other), reply(path)
    monkeypatch.setattr(LlamaModel, name, hooked)
    assert reply(path, prompt_cache_dir=tmp_path) == (old if moment == "started" else expected)
    assert reply(path, prompt_cache_dir=tmp_path) == expected != old
