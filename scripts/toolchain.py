"""Compilers for the kernels and the engine: the system's, or else Zig's clang, which comes through pip.

setup.py uses this too, so it needs only the standard library.
"""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ZIG = "ziglang==0.17.1"
KERNELS = "localspec/engine/kernels"
TARGET_VARIABLE = "LOCALSPEC_TARGET"  # tells setup.py to build for another system

# Contraction would fuse multiplies and adds differently for each instruction set, and change the bits.
FLAGS = [
    *("-std=c11", "-O3", "-g0", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"),
    *("-fomit-frame-pointer", "-fno-stack-protector"),  # Zig's defaults are the opposite
]
_NAMES = {"C": ("CC", ["cc", "gcc", "clang"]), "C++": ("CXX", ["c++", "g++", "clang++"])}


class SetupError(Exception):
    """Set-up cannot go on. The message says why."""


class Target(NamedTuple):
    system: str  # as CMake names it
    processor: str
    triple: str  # as Zig names it
    tag: str  # of its wheels


TARGETS = {
    "linux-x86_64": Target("Linux", "x86_64", "x86_64-linux-gnu.2.28", "manylinux_2_28_x86_64"),
    "linux-aarch64": Target("Linux", "aarch64", "aarch64-linux-gnu.2.28", "manylinux_2_28_aarch64"),
    "windows-x86_64": Target("Windows", "AMD64", "x86_64-windows-gnu", "win_amd64"),
    "windows-aarch64": Target("Windows", "ARM64", "aarch64-windows-gnu", "win_arm64"),
    "macos-x86_64": Target("Darwin", "x86_64", "x86_64-macos.13.3", "macosx_13_0_x86_64"),
    "macos-aarch64": Target("Darwin", "arm64", "aarch64-macos.13.3", "macosx_13_0_arm64"),
}


def host() -> Target:
    """Of this Python. On Windows that may be an x86 program on an ARM machine."""
    system = {"win32": "windows", "darwin": "macos"}.get(sys.platform, sys.platform)
    machine = sysconfig.get_platform().removeprefix("win-") if system == "windows" else platform.machine()
    name = f"{system}-{machine}".replace("amd64", "x86_64").replace("arm64", "aarch64")
    if name not in TARGETS or (system == "linux" and platform.libc_ver()[0] != "glibc"):
        raise SetupError("No compiler was found, and pip has none for this system. Install gcc or clang.")
    return TARGETS[name]


def system_compiler(language: str) -> list[str] | None:
    """That of CC or CXX, or the usual one. Windows has no usual one that the kernels can use."""
    variable, names = _NAMES[language]
    chosen, usual = os.environ.get(variable), [] if sys.platform == "win32" else names
    if sys.platform == "darwin" and not _runs(["xcode-select", "--print-path"]):
        usual = []  # those names would only offer to install one
    for command in [[chosen], chosen.split()] if chosen else [[name] for name in usual]:
        if _runs([*command, "--version"]):
            return command
    if chosen:
        raise SetupError(f"{variable} is set to {chosen!r}, which is not a working {language} compiler.")
    return None


def _runs(command: list[str]) -> bool:
    with suppress(OSError):
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
    return False


def zig_of(python: str | Path) -> Path:
    """The program in that Python's `ziglang` package."""
    command = [str(python), "-X", "utf8", "-c", "import ziglang; print(ziglang.__path__[0])"]
    folder = subprocess.check_output(command, stdin=subprocess.DEVNULL, encoding="utf-8").strip()
    return Path(folder, "zig.exe" if sys.platform == "win32" else "zig")


def zig_compiler(zig: Path, target: Target, driver: str = "cc", cpu: str = "baseline") -> list[str]:
    """With a target, Zig uses its own headers and needs none of the system's."""
    return [zig.as_posix(), driver, f"--target={target.triple}", f"-mcpu={cpu}"]


def compile_kernels(root: Path, compiler: list[str], library: Path, flags: list[str] = FLAGS) -> None:
    """Side by side, since each instruction set's file takes up to a minute."""
    extra = shlex.split(" ".join(os.environ.get(name, "") for name in ("ARCHFLAGS", "CFLAGS")))
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compiled(source: Path) -> Path:
            made = Path(scratch, f"{source.stem}.o")
            subprocess.check_call(
                [*compiler, *extra, *flags, f"-I{root / KERNELS}", "-c", source, "-o", made]
            )
            return made

        objects = list(pool.map(compiled, sorted((root / KERNELS).rglob("*.c"))))
        linked, needs = Path(scratch, library.name), [] if library.suffix == ".dll" else ["-lm", "-pthread"]
        subprocess.check_call([*compiler, *extra, "-shared", "-O2", "-g0", *objects, *needs, "-o", linked])
        library.unlink(missing_ok=True)  # a process may have it mapped
        library.write_bytes(linked.read_bytes())


def cmake_toolchain(zig: Path, target: Target, cpu: str) -> str:
    """A file that has CMake build llama.cpp with Zig, which has neither OpenMP nor Apple's frameworks."""
    values = {
        "SYSTEM_NAME": target.system,
        "SYSTEM_PROCESSOR": target.processor,
        "TRY_COMPILE_CONFIGURATION": "Release",
        **dict.fromkeys(("LINK_DEPENDS_USE_LINKER", "CXX_SCAN_FOR_MODULES"), "OFF"),
        **dict.fromkeys(("AR", "RANLIB", "RC_COMPILER"), zig.as_posix()),
    }
    for language, driver in (("C", "cc"), ("CXX", "c++")):
        # Zig builds its C++ library anew for each set of these, so CMake's own probes get them too.
        values[f"{language}_COMPILER"] = ";".join(
            [*zig_compiler(zig, target, driver, cpu), "-O2", "-g0", "-s"]
        )
    lines = [f"set(CMAKE_{name} [=[{value}]=])" for name, value in values.items()]
    lines += [f"set(GGML_{name} OFF)" for name in ("METAL", "ACCELERATE", "BLAS")]
    return "\n".join([*lines, ""])
