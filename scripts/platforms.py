"""Builds localspec for other systems, and runs on Debian what can be run there. It installs what it needs.

python   the first command, with the system's compilers hidden, and its kernels' speed beside gcc's
windows  the wheels, the commands, a frozen app and the tests, under Wine
arm      the wheels and a real model, under qemu
macos    the kernels for both architectures, which are only linked
gpu      a Vulkan engine and its tests, on Mesa's software device

Each system that runs a model writes receipts, and then verifies those of the others.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import stat
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import toolchain
import wheels
from bootstrap import ROOT, Environment, say, status_of, user_cache
from toolchain import SetupError

WORK = user_cache() / "platforms"
MODEL, QUESTION = "smollm2_135m:q4_0", "Why is the sky blue?"
SAMPLINGS = {"greedy": ["--temperature", "0"], "seeded": ["--temperature", "0.9", "--seed", "7"]}
ODD = "Zo\u00eb's \u6a21\u578b files"  # a folder's name
PYTHON = "python=3.11"  # under Wine, 3.12 crashes when it asks WMI about the system
APP = """import sys, localspec
print(localspec.Runner(sys.argv[1]).generate("One, two,", max_tokens=4, temperature=0).text)
"""
# Wine 8 lacks this library, which every extension that is written in Rust needs.
PRIMITIVES = """unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *to, unsigned long long n) { return SystemFunction036(to, n); }
"""
REPORT = {"stdout": None}


def run(*command: object, env: dict[str, str] | None = None, **options: Any) -> str:
    words = [str(word) for word in command]
    say(shlex.join(words))
    options = {"stdout": subprocess.PIPE, "input": "", "cwd": WORK, "encoding": "utf-8", **options}
    done = subprocess.run(words, env=os.environ | (env or {}), check=False, **options)
    require(done.returncode == 0, f"That failed with status {done.returncode}. {done.stdout or ''}")
    return done.stdout or ""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise SetupError(otherwise)


def apt(*packages: str) -> None:
    if subprocess.run(["dpkg", "-s", *packages], capture_output=True, check=False).returncode:
        get = [*["sudo"] * bool(os.geteuid()), "apt-get", "-qq"]
        run(*get, "update")
        run(*get, "install", "-y", "--no-install-recommends", *packages)


def conda(name: str, platform: str, *packages: str) -> Path:
    if not (folder := WORK / name).exists():
        require(shutil.which("micromamba"), f"micromamba is needed, to fetch {packages[0]} for {platform}.")
        create = "micromamba", "create", "-qy", "-c", "conda-forge"
        run(*create, "-p", folder, "--platform", platform, *packages)
    return folder


def fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def wheels_for(target: str) -> list[Path]:
    wheels.build(folder := fresh(WORK / "wheels" / target), target)
    return sorted(folder.glob("*.whl"))


def copy_of_checkout(name: str) -> Path:
    """The tracked files. An environment that an earlier run made there stays."""
    for file in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (WORK / name / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / file, WORK / name / file)
    return WORK / name


class Systems:
    """Each check, and the commands that start localspec on the systems that have been set up."""

    def __init__(self) -> None:
        self.here = Environment(ROOT)
        self.here.prepare(dev=True)
        self.commands: dict[str, list[object]] = {"linux": [self.here.command]}
        run(self.here.command, "pull", MODEL)
        self.model = json.loads(run(self.here.command, "show", "-m", MODEL, "--json"))["target"]["path"]

    def python(self) -> None:
        checkout, programs = copy_of_checkout("bare"), fresh(WORK / "programs")
        for name in ("sh", "dirname", "readlink", "uname"):
            (programs / name).symlink_to(shutil.which(name) or name)
        (programs / "python3").symlink_to(Path(sys.executable).resolve())
        # In a namespace of its own, the compilers' programs, headers and libraries are empty folders.
        hide = 'for at in /usr/include /usr/lib/gcc; do mount -t tmpfs none $at || exit; done; exec "$@"'
        unset = [f"-u{name}" for name in ("CC", "CXX", "CMAKE_ARGS", "LOCALSPEC_VENV", "LOCALSPEC_WHEELS")]
        command = ["unshare", "-rm", "sh", "-c", hide, "sh", "env", *unset, f"PATH={programs}"]
        self.commands["bare"] = [*command, checkout / "scripts" / "localspec"]
        require(run(*self.commands["bare"], "run", "-m", MODEL, QUESTION, "--max-tokens", 16), "No answer.")
        versus = self.here.python, ROOT / "benchmarks" / "versus.py", checkout
        run(*versus, "passes", MODEL, "--rows", "1,4,8,32", "--repeats", 9, **REPORT)

    def windows(self, *tests: str) -> None:
        require(not stat.S_ISREG(os.fstat(2).st_mode), "Wine cannot write to a file. Pipe the output to tee.")
        apt("wine", "wine64")
        os.environ.update(WINEPREFIX=str(WORK / "wine"), WINEDEBUG="-all", LC_ALL="C.UTF-8")
        os.environ["WINEDLLOVERRIDES"] = "ucrtbase=n,b;winedbg.exe=d"  # Wine's own lacks what NumPy calls
        os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"  # one that suits a Linux mirror can overflow on Windows
        os.environ.pop("PIP_FIND_LINKS", None)
        engine, package = wheels_for("windows-x86_64")
        python = "wine", conda("win-64", "win-64", PYTHON) / "python.exe"
        shutil.rmtree(python[1].with_name("lib"), ignore_errors=True)  # where Linux has put pip, beside `Lib`
        run("wine", "winecfg", "-v", "win10")
        (WORK / "primitives.c").write_text(PRIMITIVES)
        zig = toolchain.zig_compiler(toolchain.zig_of(self.here.python), toolchain.TARGETS["windows-x86_64"])
        run(*zig, "-shared", "primitives.c", "-o", "wine/drive_c/windows/system32/bcryptprimitives.dll")
        run(*python, "-m", "ensurepip")
        install = *python, "-m", "pip", "install", "-q", "--no-warn-script-location"
        run(*install, "--force-reinstall", "--no-deps", engine, package)
        run(*install, f"{package}[dev]")
        command = self.commands["windows"] = [*python, "-m", "localspec"]

        folder = fresh(WORK / ODD)
        own = {"LOCALSPEC_HOME": f"Z:{folder / 'data'}"}
        run(*command, "pull", MODEL, env=own)
        cache = "--prompt-cache", f"Z:{folder / 'prompts'}"
        asked = "run", "-m", MODEL, "--json", "--max-tokens", 16, *cache
        replies = [json.loads(run(*command, *asked, input="Caf\u00e9. " * 200, env=own)) for _ in range(2)]
        require(replies[1]["stats"]["cached_tokens"] > 200, "The disk cache was not used.")

        (folder / "app.py").write_text(APP)
        libraries = {"WINEPATH": f"Z:{python[1].parent / 'Library' / 'bin'}"}  # as activating conda would
        run(*python, "-m", "PyInstaller", "--log-level", "ERROR", "app.py", cwd=folder, env=libraries)
        app = folder / "dist" / "app" / "app.exe"
        shutil.copy(python[1].with_name("ucrtbase.dll"), app.parent)  # which Windows has
        answer = run("wine", app, self.model, env={"LOCALSPEC_HOME": f"Z:{folder}"})
        require("three" in answer, f"The frozen app answered {answer!r}.")

        ratios = [self._speed("windows") / self._speed("linux") for _ in range(5)]
        print(f"Speed over Linux's: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")

        checkout = copy_of_checkout("windows")  # with the wheel's files in place of the source
        shutil.copytree(
            python[1].parent / "Lib/site-packages/localspec", checkout / "localspec", dirs_exist_ok=True
        )
        if not (link := checkout / ".pytest_cache").exists():
            link.symlink_to(ROOT / ".pytest_cache")
        pytest = "-m", "pytest", "-q", "-ra", "-n0", f"--basetemp=Z:{folder / 'tests'}"
        run(*python, *pytest, *tests, cwd=checkout, **REPORT)

    def _speed(self, system: str) -> float:
        asked = "run", "-m", self.model, QUESTION, "--json", "--max-tokens", 200, "--method", "none"
        stats = json.loads(run(*self.commands[system], *asked, *SAMPLINGS["greedy"]))["stats"]
        return float(stats["completion_tokens"] / stats["decode_seconds"])

    def arm(self) -> None:
        apt("qemu-user", "libc6-arm64-cross", "libstdc++6-arm64-cross")
        engine, package = wheels_for("linux-aarch64")
        folder, site = conda("linux-aarch64", "linux-aarch64", PYTHON), fresh(WORK / "arm-packages")
        tags = ["2014", *(f"_2_{glibc}" for glibc in range(17, 37))]
        platforms = [f"--platform=manylinux{tag}_aarch64" for tag in tags]
        install = "-m", "pip", "install", "-q", "--no-compile", "--python-version=3.11", "--only-binary=:all:"
        run(self.here.python, *install, *platforms, "--target", site, engine, package)
        # The trial's child is started by this name, and the system may not know how to run ARM programs.
        python = WORK / "python-arm"
        qemu = 'qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "$CPU" -0 "$0" "$PYTHONHOME/bin/python3"'
        variables = f"PYTHONHOME={shlex.quote(str(folder))} PYTHONPATH={shlex.quote(str(site))}"
        python.write_text(f'#!/bin/sh\nexport {variables}\nexec {qemu} "$@"\n')
        python.chmod(0o755)
        for isa, cpu in (("neon", "cortex-a76"), ("neon_i8mm", "max,sve=off,pauth=off")):
            self.commands[isa] = ["env", f"CPU={cpu}", f"LOCALSPEC_KERNELS={isa}", python, "-m", "localspec"]

    def macos(self) -> None:
        zig = toolchain.zig_of(self.here.python)
        for name in ("macos-aarch64", "macos-x86_64"):
            say(f"Linking the kernels for {name}")
            compiler = toolchain.zig_compiler(zig, toolchain.TARGETS[name])
            toolchain.compile_kernels(ROOT, compiler, WORK / name / "liblocalspec.so")

    def gpu(self, *tests: str) -> None:
        apt("libvulkan-dev", "glslc", "spirv-headers")
        # Debian 12's headers are too old, and its driver crashes in stock llama.cpp's attention.
        vulkan = conda("vulkan", "linux-64", "libvulkan-headers", "mesa-lavapipe")
        unoptimised = "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG"  # builds sooner
        variables = {
            "CMAKE_ARGS": f"-DGGML_VULKAN=ON -DVulkan_INCLUDE_DIR={vulkan / 'include'} {unoptimised}",
            "GGML_VK_VISIBLE_DEVICES": "0",  # or a software device is passed over
            "LOCALSPEC_VENV": str(WORK / "gpu-venv"),
            "LOCALSPEC_TEST_GPU": "1",
            "MESA_SHADER_CACHE_DIR": str(WORK / "shaders"),
            "VK_ICD_FILENAMES": str(vulkan / "share/vulkan/icd.d/lvp_icd.x86_64.json"),
        }
        run(
            ROOT / "scripts" / "test",
            "-q",
            *("-k", "gpu", "tests/runner/test_runner_gpu.py", "tests/heads/test_nextn_runs.py"),
            *tests,
            env=variables,
            cwd=ROOT,
            **REPORT,
        )

    def exchange_receipts(self) -> None:
        """Equal digests show the same bits. Each system then replays the receipt of the one before."""
        folder, names = fresh(WORK / "receipts"), list(self.commands)
        asked = "run", "-m", self.model, QUESTION, "--raw", "--ignore-eos", "--max-tokens", 8
        for sampling, flags in SAMPLINGS.items():
            digests = {}
            for name, command in self.commands.items():
                receipt = folder / f"{name}-{sampling}.json"
                run(*command, *asked, "--receipt", receipt, *flags)
                digests[name] = json.loads(receipt.read_bytes())["logits_digest"]
            print(sampling, digests)
            require(len(set(digests.values())) == 1, "The digests differ.")
        for name, before in zip(names, [names[-1], *names], strict=False):
            receipt = folder / f"{before}-seeded.json"
            run(*self.commands[name], "verify", "--receipt", receipt, "-m", self.model, **REPORT)


def check(names: list[str], tests: list[str]) -> int:
    WORK.mkdir(parents=True, exist_ok=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling is slow under emulation
    systems = Systems()
    for name in names:
        getattr(systems, name)(*tests if name in ("windows", "gpu") else ())
    if len(systems.commands) > 1:
        systems.exchange_receipts()
    return 0


def main() -> int:
    known = ["python", "windows", "arm", "macos", "gpu"]
    parser = argparse.ArgumentParser(
        "scripts/platforms", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument(
        "--pytest", default="", metavar="ARGUMENTS", help="for the tests on Windows and the GPU"
    )
    given = parser.parse_args()
    if unknown := set(given.names) - set(known):
        parser.error(f"choose from {', '.join(known)}, not {unknown.pop()}")
    return status_of(lambda: check(given.names or known, shlex.split(given.pytest)))


if __name__ == "__main__":
    sys.exit(main())
