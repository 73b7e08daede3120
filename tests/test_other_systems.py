"""What can be checked of Windows, ARM and macOS on any machine. `scripts/platforms` runs the rest."""

import ctypes
import os
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from systems import OWN_CONSOLE, WINDOWS

from localspec import ModelFileError, Runner, machine
from localspec.cli.terminal import is_terminal
from localspec.engine import Watch, native
from localspec.errors import PromptError
from localspec.gguf_header import stamp_of

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "scripts"))
import toolchain  # noqa: E402


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="one system that cross-compiles is enough")
@pytest.mark.parametrize("name", [name for name in toolchain.TARGETS if name != "linux-x86_64"])
def test_the_kernels_compile_for_every_system(name, tmp_path):
    compiler = toolchain.zig_compiler(toolchain.zig_of(sys.executable), toolchain.TARGETS[name])
    flags = [*toolchain.FLAGS, "-O1", "-DLS_COMPACT", "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"]
    for source in (ROOT / toolchain.KERNELS).rglob("*.c"):
        made = tmp_path / f"{source.stem}.o"
        subprocess.run(
            [*compiler, *flags, f"-I{ROOT / toolchain.KERNELS}", "-c", source, "-o", made], check=True
        )


def test_the_engines_long_paths_are_never_unpacked(tmp_path):
    names = ["e/vendor/llama.cpp/src/llama.cpp", "e/vendor/llama.cpp/ui/" + "deep/" * 35 + "a.ts"]
    with tarfile.open(tmp_path / "e.tar", "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    unpack = "from pip._internal.utils.unpacking import untar_file; untar_file('e.tar', 'out')"
    script = (
        f"import runpy, sys; runpy.run_module = lambda *_, **__: 0; runpy.run_path(sys.argv[1]); {unpack}"
    )
    subprocess.run(
        [sys.executable, "-c", script, ROOT / "scripts" / "pip_for_engine.py"], cwd=tmp_path, check=True
    )
    assert [path.name for path in (tmp_path / "out").rglob("*.*") if path.is_file()] == ["llama.cpp"]


@pytest.fixture
def mac(monkeypatch):
    known = {b"hw.perflevel0.physicalcpu": (1).to_bytes(4, "little")}

    def sysctlbyname(name, value, size, *_):
        ctypes.memmove(value, found := known.get(name, b""), len(found))
        size._obj.value = len(found)
        return 0 if found else -1

    monkeypatch.setattr(machine, "_MAC", True)
    monkeypatch.setattr(machine, "_cgroups", lambda _: [])
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 10)
    return known


def test_a_mac_starts_on_its_performance_cores(mac):
    assert machine.physical_cores() == 1
    mac.clear()  # an older one
    assert machine.physical_cores() == 10


@pytest.mark.parametrize(("active", "free"), [(6, 8), (1, 4)])
def test_a_mac_counts_memory_that_it_can_compress(mac, monkeypatch, active, free):
    memory = SimpleNamespace(total=16 << 30, available=4 << 30, active=active << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert machine.free_bytes() == free << 30


@pytest.mark.parametrize(
    ("gpu", "given", "seen"), [(False, None, "0"), (True, None, None), (False, "1", "1")]
)
def test_metal_is_hidden_unless_a_gpu_or_the_user_asks(monkeypatch, gpu, given, seen):
    found = []
    monkeypatch.setattr(os, "environ", {native.METAL_VARIABLE: given} if given else {})
    monkeypatch.setattr(native, "_started", False)
    monkeypatch.setattr(
        native.lib, "llama_backend_init", lambda: found.append(os.environ.get(native.METAL_VARIABLE))
    )
    native.start(gpu)
    native.start(True)
    assert (found, os.environ.get(native.METAL_VARIABLE)) == ([seen], given)


def test_an_exception_of_the_tokenizer_is_a_short_error(tiny, monkeypatch):
    def throw(*_):
        raise OSError("[WinError -529697949] Windows Error 0xe06d7363")

    with Runner(tiny(), speculative_config={"method": "none"}) as runner:
        monkeypatch.setattr(native.lib, "llama_tokenize", throw)
        with pytest.raises(PromptError, match="Break it up"):
            runner.generate("a" * 2000)


@pytest.mark.parametrize("keep_the_date", [False, True])
def test_every_system_notices_a_write_in_place(tmp_path, keep_the_date):
    """Windows refuses to empty a mapped file, but not to write into it."""
    (path := tmp_path / "model.gguf").write_bytes(b"a" * 1000)
    with closing(Watch([path])) as watch, path.open("r+b", buffering=0) as file:
        before, stamp = path.stat(), stamp_of(file)
        with watch.reading():
            pass
        while stamp_of(file) == stamp:  # its clock is coarse
            file.seek(0)
            file.write(b"b")
            if keep_the_date:
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(ModelFileError, match="was changed"), watch.reading():
            pass


def test_the_null_device_is_no_terminal():
    with Path(os.devnull).open() as stream:
        assert not is_terminal(stream)


@pytest.mark.skipif(not WINDOWS, reason="needs a Windows console")
def test_a_console_is_told_to_obey_control_sequences():
    script = """import ctypes, msvcrt, sys
from localspec.cli import terminal
sys.stderr, mode, k = open("CONOUT$", "w"), ctypes.c_uint32(), ctypes.windll.kernel32
handle = ctypes.c_void_p(msvcrt.get_osfhandle(sys.stderr.fileno()))
k.SetConsoleMode(handle, 3)
terminal.set_up()
k.GetConsoleMode(handle, ctypes.byref(mode))
print(terminal.is_terminal(sys.stderr), mode.value)"""
    assert subprocess.check_output([sys.executable, "-c", script], **OWN_CONSOLE) == b"True 7\n"
