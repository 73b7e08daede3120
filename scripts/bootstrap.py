"""Sets up a virtual environment for this checkout when something has changed, then runs a command in it.

    python scripts/bootstrap.py localspec [ARGS...]    run the localspec command
    python scripts/bootstrap.py test [ARGS...]         run pytest

LOCALSPEC_VENV moves the environment. CMAKE_ARGS adds options to llama.cpp's build.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

ENGINE = "llama-cpp-python"
WINDOWS = sys.platform == "win32"


class SetupError(Exception):
    """Set-up cannot go on. The message says why."""


class Environment:
    """A checkout's virtual environment, and the stamp in it that says what was installed from what.

    Stamp fields: `engine` and `package` are hashes of their inputs; `dev` says that the test tools are in;
    `libraries` lists what the build left in the checkout; `ours` says that this script made the folder,
    and so may empty it; `busy` is left behind if a change is interrupted.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = Path(os.environ.get("LOCALSPEC_VENV") or root / ".venv").expanduser().absolute()
        self.programs = self.folder / ("Scripts" if WINDOWS else "bin")
        self.python = self.programs / ("python.exe" if WINDOWS else "python")
        self.command = self.programs / ("localspec.exe" if WINDOWS else "localspec")
        self.stamp = self.folder / "localspec-setup.json"
        self.lock = self.folder / "localspec-setup.lock"
        self.log = self.folder / "localspec-setup.log"
        self.cmake_include = root / "scripts" / "library-only.cmake"

    def prepare(self, dev: bool) -> None:
        """Bring the environment up to date. With nothing to do, this only reads a few files."""
        engine, package = self.engine_key(), self.package_key()
        if self.is_current(engine, package, dev):
            return
        contents = {path.name for path in self.folder.glob("*")}
        if contents and not contents & {"pyvenv.cfg", self.lock.name}:
            raise SetupError(
                f"{self.folder} is not a virtual environment. Set LOCALSPEC_VENV to a new folder."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.lock):
            if not self.is_current(engine, package, dev):
                self.install(engine, package, dev)

    def is_current(self, engine: str, package: str, dev: bool) -> bool:
        stamp = self.read_stamp()
        files = [self.python, self.command, *(self.root / name for name in stamp.get("libraries", []))]
        return (
            (stamp.get("engine"), stamp.get("package")) == (engine, package)
            and (stamp.get("dev") or not dev)
            and not stamp.get("busy")
            and all(path.exists() for path in files)
        )

    def install(self, engine: str, package: str, dev: bool) -> None:
        stamp = self.read_stamp()
        require_compiler("C", "CC", ["cc", "gcc", "clang"])
        if stamp.get("busy") or not self.python.exists():
            self.create(clear=bool(stamp.get("ours")))
        if self.read_stamp().get("engine") != engine:
            wheel = self.engine_wheel(engine)
            with self.changing(engine=engine):
                self.pip(f"Installing {wheel}", "install", "--force-reinstall", "--no-deps", str(wheel))
        dev = dev or bool(stamp.get("dev"))
        with self.changing(package=package, dev=dev):
            what = "localspec and its test tools" if dev else "localspec"
            self.pip(f"Installing {what}", "install", "-e", ".[dev]" if dev else ".[serve]")
            built = (p for p in (self.root / "localspec").rglob("*") if p.suffix in (".so", ".dylib", ".dll"))
            self.update_stamp(libraries=[str(path.relative_to(self.root)) for path in built])

    def create(self, clear: bool) -> None:
        for module in ("venv", "ensurepip"):
            if importlib.util.find_spec(module) is None:
                package = f"python{sys.version_info[0]}.{sys.version_info[1]}-venv"
                raise SetupError(
                    f"Python's {module} module is missing. On Debian or Ubuntu: apt install {package}"
                )
        ours = clear or not (self.folder / "pyvenv.cfg").exists()
        self.update_stamp(ours=ours, busy=True, engine=None, package=None)
        if clear:
            for name in ("bin", "lib", "Scripts", "Lib"):
                shutil.rmtree(self.folder / name, ignore_errors=True)
        if not self.python.exists():
            python = getattr(sys, "_base_executable", sys.executable)  # not one that was just deleted
            self.run(f"Creating {self.folder}", [python, "-m", "venv", str(self.folder)])
        self.update_stamp(busy=False)

    def engine_wheel(self, key: str) -> Path:
        """The engine built for this CPU. pip's cache may hold a build for another, which could crash."""
        shelves = [user_cache() / "wheels" / key, self.folder / "wheels" / key]
        for shelf in shelves:
            for wheel in shelf.glob("*.whl"):
                return wheel
        require_compiler("C++", "CXX", ["c++", "g++", "clang++"])
        shelf = shelves[0] if can_write(shelves[0]) else shelves[1]
        shelf.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=shelf) as scratch:
            self.pip(
                f"Compiling llama.cpp for this CPU, once. It takes a few minutes; the log is {self.log}",
                *("wheel", "--verbose", "--no-deps", "--no-cache-dir", "--no-binary", ENGINE),
                *("--wheel-dir", scratch, self.engine_requirement()),
            )
            (wheel,) = Path(scratch).glob("*.whl")
            return wheel.replace(shelf / wheel.name)

    def engine_requirement(self) -> str:
        pin = re.search(f'"({ENGINE}==[^"]+)"', (self.root / "pyproject.toml").read_text(encoding="utf-8"))
        if not pin:
            raise SetupError(f"pyproject.toml must pin one version of {ENGINE}.")
        return pin[1]

    def engine_key(self) -> str:
        settings = [os.environ.get(name, "") for name in ("CMAKE_ARGS", "CC", "CXX", "CFLAGS", "CXXFLAGS")]
        machine = [sysconfig.get_platform(), platform.libc_ver(), cpu_features()]
        return digest([self.engine_requirement(), machine, settings, self.cmake_include.read_bytes()])

    def package_key(self) -> str:
        kernels = sorted((self.root / "localspec" / "engine" / "kernels").rglob("*.[ch]"))
        sources = [self.root / "pyproject.toml", self.root / "setup.py", *kernels]
        return digest([str(self.folder), [(str(p), p.read_bytes()) for p in sources if p.exists()]])

    def pip(self, message: str, *arguments: str) -> None:
        include = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={self.cmake_include.as_posix()}"
        cmake = f"-DLLAVA_BUILD=OFF {shlex.quote(include)} {os.environ.get('CMAKE_ARGS', '')}".strip()
        pip = [str(self.python), "-m", "pip", "--disable-pip-version-check", "--no-input"]
        self.run(message, [*pip, *arguments], CMAKE_ARGS=cmake)

    def run(self, message: str, command: list[str], **variables: str) -> None:
        """Run one step, away from stdin and stdout: they belong to the user's command."""
        say(message)
        with self.log.open("wb") as log:
            status = subprocess.call(
                command,
                cwd=self.root,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if status:
            print(*self.log.read_text(errors="replace").splitlines()[-30:], sep="\n", file=sys.stderr)
            failure = SetupError if status > 0 else InterruptedError
            raise failure(f"That step failed with status {status}. Its whole output is in {self.log}")

    @contextmanager
    def changing(self, **result: object) -> Iterator[None]:
        """Stamp `result` if the block succeeds. pip undoes a failed install, but not one that was killed."""
        self.update_stamp(busy=True, **dict.fromkeys(result))
        try:
            yield
        except SetupError:
            self.update_stamp(busy=False)
            raise
        self.update_stamp(busy=False, **result)

    def read_stamp(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.stamp.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def update_stamp(self, **fields: object) -> None:
        partial = self.stamp.with_suffix(".partial")
        partial.write_text(json.dumps(self.read_stamp() | fields))
        partial.replace(self.stamp)


def cpu_features() -> list[str]:
    if sys.platform == "darwin":
        lines = subprocess.getoutput("/usr/sbin/sysctl machdep.cpu hw.optional").splitlines()
        return sorted(line for line in lines if re.match(r"hw\.|[\w.]*(features|brand_string):", line))
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            name, _, value = line.partition(":")
            if name.strip().lower() in ("flags", "features", "isa"):
                return sorted(value.split())
    return [platform.processor()]


def require_compiler(language: str, variable: str, names: list[str]) -> None:
    chosen = os.environ.get(variable)
    for command in [[chosen], chosen.split()] if chosen else [[name] for name in names]:
        # Run it: macOS has programs with these names even when no compiler is installed.
        with suppress(OSError):
            probe = subprocess.run([*command, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
            if probe.returncode == 0 or WINDOWS:
                return
    if WINDOWS and Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio").exists():
        return
    if chosen:
        raise SetupError(f"{variable} is set to {chosen!r}, which is not a working {language} compiler.")
    fix = {
        "darwin": "Run: xcode-select --install",
        "win32": "Install the Visual Studio Build Tools with 'Desktop development with C++'.",
    }.get(sys.platform, "On Debian or Ubuntu: apt install build-essential. On Fedora: dnf install gcc-c++")
    raise SetupError(f"No {language} compiler was found. {fix}")


def user_cache() -> Path:
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    chosen = os.environ.get("LOCALAPPDATA" if WINDOWS else "XDG_CACHE_HOME")
    return Path(chosen or default).expanduser().absolute() / "localspec"


def can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Let one set-up run at a time. The system releases the lock when its holder dies."""
    with path.open("a") as file:
        waiting = False
        while not try_lock(file.fileno()):
            if not waiting:
                say("Waiting for another set-up of this environment")
            waiting = True
            time.sleep(0.2)
        yield


def try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def say(message: str) -> None:
    print(f"localspec set-up: {message}", file=sys.stderr, flush=True)


def launch(environment: Environment, action: str, arguments: list[str]) -> int:
    command = [str(environment.command), *arguments]
    if action == "test":
        command = [str(environment.python), "-m", "pytest", *arguments]
        os.environ["PATH"] = os.pathsep.join([str(environment.programs), os.environ.get("PATH", os.defpath)])
        if not arguments or environment.root not in Path.cwd().parents:
            os.chdir(environment.root)
    if WINDOWS:  # it has no exec: wait for the command, and leave Ctrl-C to it
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command)
    os.execv(command[0], command)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        say(f"Python 3.10 or newer is needed; this is {platform.python_version()}.")
        return 1
    if not arguments or arguments[0] not in ("localspec", "test"):
        print(__doc__, file=sys.stderr)
        return 2
    environment = Environment(Path(__file__).resolve().parent.parent)
    try:
        environment.prepare(dev=arguments[0] == "test")
        return launch(environment, arguments[0], arguments[1:])
    except (SetupError, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to finish.")
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
