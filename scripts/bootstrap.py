"""Sets up a virtual environment for this checkout when something has changed, then runs a command in it.

    python scripts/bootstrap.py localspec [ARGS...]    run the localspec command
    python scripts/bootstrap.py test [ARGS...]         run pytest

LOCALSPEC_VENV moves the environment. CMAKE_ARGS adds options to llama.cpp's build.
Wheels in the checkout's `wheels` folder, or in LOCALSPEC_WHEELS, are used instead of compiling.
"""

from __future__ import annotations

import argparse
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
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import toolchain
from toolchain import KERNELS, SetupError, Target, system_compiler

ROOT = Path(__file__).resolve().parent.parent
ENGINE = "llama-cpp-python"
WINDOWS = sys.platform == "win32"
REPORT_SECONDS = 15.0
QUIET_PIP = "--disable-pip-version-check", "--no-input"
# For the engine's build backend, which would repeat the libraries outside the package, and leave out
# llama.cpp's licence.
PACKAGING = {
    "SKBUILD_WHEEL_EXCLUDE": "/bin;/include;/lib;/lib64",
    "SKBUILD_WHEEL_LICENSE_FILES": "LICENSE.md;vendor/llama.cpp/LICENSE",
}


class Environment:
    """A checkout's virtual environment, and the stamp in it that says what was installed from what.

    Stamp fields: `engine` and `package` are hashes of their inputs; `dev` says that the test tools are in;
    `libraries` lists what the build left in the checkout; `wheels` lists the engine wheels that were at hand;
    `ours` says that this script made the folder, and so may empty it; `busy` is left behind if a change is
    interrupted.
    """

    def __init__(self, root: Path, folder: Path | None = None) -> None:
        self.root = root
        self.folder = folder or chosen_folder("LOCALSPEC_VENV", root / ".venv")
        self.wheels = chosen_folder("LOCALSPEC_WHEELS", root / "wheels")
        self.programs = self.folder / ("Scripts" if WINDOWS else "bin")
        self.python = self.programs / ("python.exe" if WINDOWS else "python")
        self.command = self.programs / ("localspec.exe" if WINDOWS else "localspec")
        self.stamp = self.folder / "localspec-setup.json"
        self.lock = self.folder / "localspec-setup.lock"
        self.log = self.folder / "localspec-setup.log"
        self.cmake_include = root / "scripts" / "library-only.cmake"

    def prepare(self, dev: bool, model: str | None = None) -> None:
        """Bring the environment up to date. With nothing to do, this only reads a few files.

        If the engine must be compiled, `model` is fetched meanwhile. "" is the default model.
        """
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
                self.install(engine, package, dev, model)

    def is_current(self, engine: str, package: str, dev: bool) -> bool:
        stamp = self.read_stamp()
        files = [self.python, self.command, *(self.root / name for name in stamp.get("libraries", []))]
        return (
            (stamp.get("engine"), stamp.get("package")) == (engine, package)
            and stamp.get("wheels", []) == self.engines_at_hand()
            and (stamp.get("dev") or not dev)
            and not stamp.get("busy")
            and all(path.exists() for path in files)
        )

    def install(self, engine: str, package: str, dev: bool, model: str | None = None) -> None:
        stamp = self.read_stamp()
        dev = dev or bool(stamp.get("dev"))
        if stamp.get("busy") or not self.python.exists():
            self.create(clear=bool(stamp.get("ours")))
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as meanwhile:
            kernels = self.built_kernels(Path(scratch))
            if not kernels:
                system_compiler("C")  # refuses a wrong CC before the long build
            stamp, at_hand = self.read_stamp(), self.engines_at_hand()
            if (stamp.get("engine"), stamp.get("wheels", [])) != (engine, at_hand):
                wheel, engine_ready = self.cached_engine(engine), None
                if not wheel and at_hand:
                    wheel = self.wheel_at_hand(self.engine_requirement(), Path(scratch, "engine"))
                if not wheel:
                    zig_for = None if has_own_compilers() else toolchain.host()
                    if model is not None:
                        engine_ready = meanwhile.enter_context(self.fetching(model))
                    wheel = self.compile_engine(engine, zig_for)
                with self.changing(engine=engine, wheels=at_hand):
                    arguments = "install", "--force-reinstall", "--no-deps", str(wheel)
                    self.pip(f"Installing {wheel.name}", *arguments)
                if engine_ready:
                    engine_ready()
            self.install_package(package, dev, kernels)

    def install_package(self, key: str, dev: bool, kernels: Path | None) -> None:
        with self.changing(package=key, dev=dev):
            what = "localspec and its test tools" if dev else "localspec"
            self.pip(
                f"Installing {what}, {'with kernels from its wheel' if kernels else 'compiling its kernels'}",
                *("install", "-e", ".[dev]" if dev else ".[serve]"),
                LOCALSPEC_BUILT_KERNELS=str(kernels or ""),
            )
            built = (p for p in (self.root / "localspec").rglob("*") if p.suffix in (".so", ".dylib", ".dll"))
            self.update_stamp(libraries=[str(path.relative_to(self.root)) for path in built])

    @contextmanager
    def fetching(self, model: str) -> Iterator[Callable[[], None]]:
        """Run prefetch.py beside the block, and wait for it. Call the result once the engine is installed."""
        others = [each for each in self.requirements() if not each.startswith(ENGINE)]
        with self.changing():
            self.pip("Installing what a download needs", "install", *others)
        process = subprocess.Popen(
            [str(self.python), str(self.root / "scripts" / "prefetch.py"), model],
            env=os.environ | {"PYTHONPATH": str(self.root)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        with process:
            assert process.stdin
            try:
                yield process.stdin.close
            except BaseException:
                process.terminate()  # a download resumes next time
                raise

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

    def engines_at_hand(self) -> list[str]:
        """None count when the user has options for the build, since a wheel would ignore them."""
        wheels = [] if os.environ.get("CMAKE_ARGS") else sorted(self.wheels.glob("llama_cpp_python-*.whl"))
        return [f"{wheel.name} {wheel.stat().st_size}" for wheel in wheels]

    def wheel_at_hand(self, requirement: str, scratch: Path) -> Path | None:
        """A copy of the wheel that pip finds right for this system, if there is one."""
        scratch.mkdir()
        options = "--isolated", "--no-index", "--no-deps", "--only-binary", ":all:", "--dest", str(scratch)
        command = [str(self.python), "-m", "pip", "download", *options]
        with self.log.open("wb") as log:
            self.call([*command, "--find-links", self.wheels.as_uri(), requirement], log)
        wheel = next(scratch.glob("*.whl"), None)
        if not wheel:
            say(f"No wheel of {requirement} in {self.wheels} is sound and suits this system")
        return wheel

    def built_kernels(self, scratch: Path) -> Path | None:
        """The library of a localspec wheel at hand, if that was built from the same C as is here."""
        if not any(self.wheels.glob("localspec-*.whl")):
            return None
        if not (wheel := self.wheel_at_hand("localspec", scratch / "kernels")):
            return None
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch, [name for name in archive.namelist() if name.startswith(KERNELS)])
        if kernel_sources(scratch) != kernel_sources(self.root):
            say(f"The kernels have changed since {wheel.name} was built")
            return None
        return next((scratch / KERNELS).glob("liblocalspec.*"), None)

    def shelves(self, key: str) -> list[Path]:
        return [user_cache() / "wheels" / key, self.folder / "wheels" / key]

    def cached_engine(self, key: str) -> Path | None:
        return next((wheel for shelf in self.shelves(key) for wheel in shelf.glob("*.whl")), None)

    def compile_engine(self, key: str, zig_for: Target | None, portable: bool = False) -> Path:
        """Build the engine and cache it. pip's own cache may hold one for another CPU, which could crash."""
        shared, own = self.shelves(key)
        shelf = shared if can_write(shared) else own
        shelf.mkdir(parents=True, exist_ok=True)
        recipe = self.cmake_include.with_name("portable.cmake") if portable or zig_for else self.cmake_include
        options = ["-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={recipe.as_posix()}"]
        variables = dict(PACKAGING)
        with tempfile.TemporaryDirectory(dir=shelf) as scratch:
            if zig_for:
                self.pip("Installing a compiler", "install", toolchain.ZIG)
                file, cpu = Path(scratch, "zig.cmake"), "baseline" if portable else "native"
                file.write_text(
                    toolchain.cmake_toolchain(toolchain.zig_of(self.python), zig_for, cpu), "utf-8"
                )
                options.append(f"-DCMAKE_TOOLCHAIN_FILE={file.as_posix()}")
                variables |= {"CMAKE_GENERATOR": "Ninja", "SKBUILD_INSTALL_STRIP": "false"}
            self.run(
                f"Compiling llama.cpp for {'any' if portable else 'this'} CPU, once. "
                f"It takes a few minutes; the log is {self.log}",
                [
                    *(str(self.python), str(self.root / "scripts" / "pip_for_engine.py"), *QUIET_PIP),
                    *("wheel", "--verbose", "--no-deps", "--no-cache-dir", "--no-binary", ENGINE),
                    *("--wheel-dir", scratch, self.engine_requirement()),
                ],
                CMAKE_ARGS=f"{shlex.join(options)} {os.environ.get('CMAKE_ARGS', '')}".strip(),
                **variables,
            )
            (wheel,) = Path(scratch).glob("*.whl")
            return wheel.replace(shelf / wheel.name)

    def requirements(self) -> list[str]:
        """pyproject.toml's `dependencies`. Python 3.10 has no TOML reader."""
        text = (self.root / "pyproject.toml").read_text(encoding="utf-8")
        listed = re.search(r"(?ms)^dependencies = \[(.*?)\]$", re.sub(r"(?m)^\s*#.*", "", text))
        return re.findall(r'"([^"]+)"', listed[1]) if listed else []

    def engine_requirement(self) -> str:
        for requirement in self.requirements():
            if requirement.startswith(f"{ENGINE}=="):
                return requirement
        raise SetupError(f"pyproject.toml must pin one version of {ENGINE}.")

    def engine_key(self) -> str:
        settings = [os.environ.get(name, "") for name in ("CMAKE_ARGS", "CC", "CXX", "CFLAGS", "CXXFLAGS")]
        machine = [sysconfig.get_platform(), platform.libc_ver(), cpu_features()]
        settings += [] if os.environ.get("CXX") or shutil.which("c++") else [toolchain.ZIG]
        return digest([self.engine_requirement(), machine, settings, self.cmake_include.read_bytes()])

    def package_key(self) -> str:
        kernels = sorted((self.root / KERNELS).rglob("*.[ch]"))
        sources = [
            self.root / "pyproject.toml",
            self.root / "setup.py",
            self.root / "scripts/toolchain.py",
            *kernels,
        ]
        return digest([str(self.folder), [(str(p), p.read_bytes()) for p in sources if p.exists()]])

    def pip(self, message: str, *arguments: str, **variables: str) -> None:
        self.run(message, [str(self.python), "-m", "pip", *QUIET_PIP, *arguments], **variables)

    def run(self, message: str, command: list[str], **variables: str) -> None:
        """Run one step that must succeed, and report its progress."""
        say(message)
        with self.log.open("wb") as log, reporting(message.partition(",")[0], self.log):
            status = self.call(command, log, **variables)
        if status:
            print(*self.log.read_text(errors="replace").splitlines()[-30:], sep="\n", file=sys.stderr)
            failure = SetupError if status > 0 else InterruptedError
            raise failure(f"That step failed with status {status}. Its whole output is in {self.log}")

    def call(self, command: list[str], log: IO[bytes], **variables: str) -> int:
        """Run a program away from stdin and stdout: they belong to the user's command."""
        env = os.environ | {"PYTHONUTF8": "1"} | variables
        return subprocess.call(
            command, cwd=self.root, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )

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


def chosen_folder(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def kernel_sources(root: Path) -> dict[str, list[bytes]]:
    return {path.name: path.read_bytes().splitlines() for path in (root / KERNELS).rglob("*.[ch]")}


def model_needed(arguments: list[str]) -> str | None:
    """The model that this localspec command is sure to load: "" for the default, None if in doubt."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-m", "--model")
    try:
        known, rest = parser.parse_known_args(arguments[1:])
    except argparse.ArgumentError:
        return None
    command = arguments[0] if arguments else None
    if command not in ("run", "serve", "verify", "bench") or {"-h", "--help"} & set(rest):
        return None
    # A flag may give a settings file that names a model, and the first of two words may be one.
    plain = len(rest) <= (command == "run") and not any(word.startswith("-") for word in rest)
    return known.model or ("" if plain else None)


@contextmanager
def reporting(what: str, log: Path) -> Iterator[None]:
    """Now and then say how long the block has run, and how far a build in `log` has got."""
    started, ended = time.monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(REPORT_SECONDS):
            counts = re.findall(rb"(?m)^ *\[ *(\d+)(?:/(\d+)|%)\]", log.read_bytes())  # Ninja's or Make's
            part = f"{int(counts[-1][0]) / int(counts[-1][1] or 100):.0%} after " if counts else ""
            say(f"{what}: {part}{time.monotonic() - started:.0f} s")

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def cpu_features() -> list[str]:
    if sys.platform == "darwin":
        lines = subprocess.getoutput("/usr/sbin/sysctl machdep.cpu hw.optional").splitlines()
        return sorted(line for line in lines if re.match(r"hw\.|[\w.]*(features|brand_string):", line))
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            name, _, value = line.partition(":")
            if name.strip().lower() in ("flags", "features", "isa"):
                return sorted(value.split())
    return [os.environ.get("PROCESSOR_IDENTIFIER", platform.machine())]


def has_own_compilers() -> bool:
    """For the engine. Visual Studio is used only with the user's own options, since CUDA needs it."""
    studio = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio")
    if WINDOWS and os.environ.get("CMAKE_ARGS") and studio.exists():
        return True
    return bool(system_compiler("C++") and system_compiler("C"))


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
    environment, testing = Environment(ROOT), arguments[0] == "test"

    def action() -> int:
        environment.prepare(dev=testing, model=None if testing else model_needed(arguments[1:]))
        return launch(environment, arguments[0], arguments[1:])

    return status_of(action)


def status_of(action: Callable[[], int]) -> int:
    """The exit status of `action`, with a short message in place of a traceback."""
    try:
        return action()
    except (SetupError, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to finish.")
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
