"""The set-up behind scripts/localspec and scripts/test, with a stand-in for pip so that nothing compiles."""

import os
import queue
import re
import shlex
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent.parent / "scripts"
EVERYTHING = ["venv", "compile", "engine", ".[serve]"]
needs_sh = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

sys.path.insert(0, str(SCRIPTS))
import bootstrap  # noqa: E402


class Checkout:
    """A small checkout. `prepare` returns the steps that ran; `faults` maps a step to how it ends."""

    def __init__(self, root):
        self.root, self.steps, self.calls, self.faults = root, [], {}, {}
        shutil.copytree(SCRIPTS, root / "scripts")
        self.kernels = root / "localspec" / "engine" / "kernels"
        self.kernels.mkdir(parents=True)
        (root / "pyproject.toml").write_text('dependencies = ["llama-cpp-python==1.2.3"]\n')

    @property
    def environment(self):
        return bootstrap.Environment(self.root)

    def prepare(self, dev=False, model=None):
        self.steps = []
        self.environment.prepare(dev, model)
        return self.steps

    def add_wheels(self, version="1.2.3", platform="here"):
        folder = self.environment.wheels
        folder.mkdir()
        (self.kernels / "pool.c").write_bytes(b"int a;\n")
        (folder / f"llama_cpp_python-{version}-py3-none-{platform}.whl").touch()
        with zipfile.ZipFile(folder / f"localspec-0.1.0-py3-none-{platform}.whl", "w") as wheel:
            wheel.writestr("localspec/engine/kernels/pool.c", "int a;\r\n")
            wheel.writestr("localspec/engine/kernels/liblocalspec.so", "built kernels")

    def call(self, command, *, env, stdout, **_):
        environment = self.environment
        if command[2] == "venv":
            step, files = "venv", [environment.python, environment.folder / "pyvenv.cfg"]
        elif "download" in command:  # pip takes a wheel of the right name, version and platform
            pattern = command[-1].replace("-", "_").replace("==", "-") + "-*here.whl"
            for wheel in environment.wheels.glob(pattern):
                shutil.copy(wheel, command[command.index("--dest") + 1])
            return 0
        elif "wheel" in command:
            step, files = "compile", [Path(command[command.index("--wheel-dir") + 1], "engine.whl")]
        elif "-e" in command:
            step, files = command[-1], [environment.command, self.kernels / "kernels.so"]
            if built := env["LOCALSPEC_BUILT_KERNELS"]:
                step += " with " + Path(built).read_text()
        else:
            step, files = "engine" if "--no-deps" in command else "dependencies", []
        self.steps.append(step)
        self.calls[step] = command, env
        for path in files:
            path.parent.mkdir(exist_ok=True)
            path.touch()
        stdout.write(f"output of {step}\n".encode())
        fault = self.faults.pop(step, 0)
        if fault is KeyboardInterrupt:
            raise fault
        return fault


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    checkout = Checkout(tmp_path.resolve() / "Zoë's projects" / "localspec")
    for name in ("LOCALSPEC_VENV", "LOCALSPEC_WHEELS", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    for name in ("CC", "CXX"):  # any program that answers --version
        monkeypatch.setenv(name, sys.executable)
    monkeypatch.setattr(bootstrap.subprocess, "call", checkout.call)
    return checkout


def test_set_up_happens_once_and_speaks_only_on_stderr(checkout, capsys):
    assert checkout.prepare() == EVERYTHING
    out, err = capsys.readouterr()
    assert (out, "Compiling llama.cpp" in err) == ("", True)
    assert checkout.prepare() == []
    assert capsys.readouterr() == ("", "")


def test_test_tools_are_added_when_first_needed_and_then_kept(checkout):
    checkout.prepare()
    assert checkout.prepare(dev=True) == [".[dev]"]
    assert checkout.prepare() == checkout.prepare(dev=True) == []


def test_the_engine_is_built_from_source_with_our_options_and_the_users(checkout, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=ON")
    checkout.prepare()
    command, variables = checkout.calls["compile"]
    assert {"--no-cache-dir", "--no-binary", "llama-cpp-python==1.2.3"} <= set(command)
    assert shlex.split(variables["CMAKE_ARGS"]) == [
        "-DLLAVA_BUILD=OFF",
        f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={checkout.root.as_posix()}/scripts/library-only.cmake",
        "-DGGML_CUDA=ON",
    ]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("pyproject.toml", [".[serve]"]),
        ("setup.py", [".[serve]"]),
        ("localspec/engine/kernels/new.c", [".[serve]"]),
        ("localspec/engine/kernels/new.h", [".[serve]"]),
        ("localspec/runner.py", []),
        ("scripts/library-only.cmake", ["compile", "engine", ".[serve]"]),
    ],
)
def test_a_changed_file_redoes_only_what_depends_on_it(checkout, name, steps):
    checkout.prepare()
    with (checkout.root / name).open("a") as file:
        file.write("\n")
    assert checkout.prepare() == steps


def test_deleted_kernels_are_built_again(checkout):
    checkout.prepare()
    (checkout.kernels / "kernels.so").unlink()
    assert checkout.prepare() == [".[serve]"]


@pytest.mark.parametrize("change", ["cpu", "options"])
def test_each_cpu_and_set_of_options_has_its_own_cached_build(checkout, monkeypatch, change):
    checkout.prepare()
    with monkeypatch.context() as patch:
        if change == "cpu":
            patch.setattr(bootstrap, "cpu_features", lambda: ["another"])
        else:
            patch.setenv("CMAKE_ARGS", "-DGGML_NATIVE=OFF")
        assert checkout.prepare() == ["compile", "engine", ".[serve]"]
    assert checkout.prepare() == ["engine", ".[serve]"]


def test_a_moved_checkout_does_not_compile_again(checkout):
    checkout.prepare()
    checkout.root = checkout.root.rename(checkout.root.with_name("moved"))
    checkout.kernels = checkout.root / "localspec" / "engine" / "kernels"
    assert checkout.prepare() == [".[serve]"]


def test_an_unusable_cache_folder_does_not_stop_the_set_up(checkout, monkeypatch):
    monkeypatch.setattr(bootstrap, "user_cache", lambda: checkout.root / "pyproject.toml" / "cache")
    assert checkout.prepare() == EVERYTHING


@pytest.mark.parametrize(
    ("step", "fault", "redone"),
    [
        ("venv", KeyboardInterrupt, EVERYTHING),
        ("venv", 1, EVERYTHING),
        ("compile", KeyboardInterrupt, ["compile", "engine", ".[serve]"]),
        ("engine", KeyboardInterrupt, ["venv", "engine", ".[serve]"]),
        (".[serve]", -9, ["venv", "engine", ".[serve]"]),
        (".[serve]", 1, [".[serve]"]),
    ],
)
def test_an_interrupted_or_failed_set_up_is_finished_next_time(checkout, capsys, step, fault, redone):
    checkout.faults[step] = fault
    with pytest.raises((KeyboardInterrupt, bootstrap.SetupError, InterruptedError)):
        checkout.prepare()
    assert (f"output of {step}" in capsys.readouterr().err) == (fault is not KeyboardInterrupt)
    assert checkout.prepare() == redone
    assert checkout.prepare() == []


def test_the_users_own_environment_is_used_and_never_emptied(checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_VENV", str(tmp_path / "mine"))
    tool = checkout.environment.programs / "tool"
    tool.parent.mkdir(parents=True)
    tool.touch()
    with pytest.raises(bootstrap.SetupError, match="not a virtual environment"):
        checkout.prepare()
    checkout.environment.python.touch()
    (tmp_path / "mine" / "pyvenv.cfg").touch()
    checkout.faults[".[serve]"] = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        checkout.prepare()
    assert checkout.prepare() == ["engine", ".[serve]"]
    assert tool.exists()
    assert not (checkout.root / ".venv").exists()


def test_a_second_set_up_waits_for_the_first(checkout, monkeypatch):
    environment, waiting = checkout.environment, threading.Event()
    monkeypatch.setattr(bootstrap, "say", lambda message: "Waiting" in message and waiting.set())
    environment.folder.mkdir()
    second = threading.Thread(target=environment.prepare, args=[False])
    with bootstrap.locked(environment.lock):
        second.start()
        assert waiting.wait(60)
        environment.install(environment.engine_key(), environment.package_key(), False)
    second.join()
    assert checkout.steps == EVERYTHING


@pytest.mark.parametrize(("variable", "language"), [("CC", "C"), ("CXX", r"C\+\+")])
def test_a_wrong_compiler_is_named(checkout, monkeypatch, variable, language):
    monkeypatch.setenv(variable, "no-such-compiler")
    with pytest.raises(bootstrap.SetupError, match=f"{variable} is set to .* not a working {language} comp"):
        checkout.prepare()


def test_without_a_compiler_the_engine_is_built_with_one_from_pip(checkout, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(bootstrap.toolchain, "zig_of", lambda _: tmp_path / "zig")
    assert checkout.prepare() == ["venv", "dependencies", *EVERYTHING[1:]]
    assert checkout.calls["dependencies"][0][-1] == bootstrap.toolchain.ZIG
    assert "-DCMAKE_TOOLCHAIN_FILE=" in checkout.calls["compile"][1]["CMAKE_ARGS"]


def test_wheels_at_hand_need_no_compiler(checkout, monkeypatch):
    checkout.add_wheels()
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, "no-such-compiler")
    assert checkout.prepare(model="") == ["venv", "engine", ".[serve] with built kernels"]
    assert checkout.calls["engine"][0][-1].endswith("llama_cpp_python-1.2.3-py3-none-here.whl")
    assert checkout.prepare() == []


def test_what_a_wheel_does_not_hold_is_compiled(checkout, monkeypatch):
    checkout.add_wheels()
    checkout.prepare()
    (checkout.kernels / "pool.c").write_text("int b;\n")
    assert checkout.prepare() == [".[serve]"]
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=ON")
    assert checkout.prepare() == ["compile", "engine", ".[serve]"]


@pytest.mark.parametrize(
    ("wheels", "last"),
    [({"platform": "other"}, ".[serve]"), ({"version": "1"}, ".[serve] with built kernels")],
)
def test_a_wheel_for_another_system_or_pin_is_passed_over(checkout, capsys, wheels, last):
    checkout.add_wheels(**wheels)
    assert checkout.prepare() == ["venv", "compile", "engine", last]
    assert "No wheel of llama-cpp-python==1.2.3" in capsys.readouterr().err
    assert checkout.prepare() == []


def test_without_its_wheels_a_checkout_gets_a_native_engine_and_then_keeps_it(checkout):
    checkout.add_wheels()
    checkout.prepare()
    shutil.rmtree(checkout.environment.wheels)
    assert checkout.prepare() == ["compile", "engine", ".[serve]"]
    checkout.add_wheels()
    checkout.prepare()
    assert checkout.calls["engine"][0][-1].endswith("engine.whl")


@pytest.mark.parametrize(
    ("command", "model"),
    [
        ("run Hello", ""),
        ("serve", ""),
        ("run Hello there --model=qwen3_8b --json", "qwen3_8b"),
        ("verify -m a/b:q4_0", "a/b:q4_0"),
        *((each, None) for each in ("", "list", "run -m", "run -m a --help", "run -c a.yaml", "run a Hi")),
    ],
)
def test_only_a_model_that_the_command_is_sure_to_need_is_fetched_early(command, model):
    assert bootstrap.model_needed(command.split()) == model


@pytest.mark.parametrize("fails", [False, True])
def test_the_fetch_starts_before_the_compiler_and_never_outlives_the_set_up(checkout, monkeypatch, fails):
    started, popen = [], subprocess.Popen
    done = checkout.root / "done"
    (checkout.root / "scripts" / "prefetch.py").write_text(
        f"import pathlib, sys; sys.stdin.read(); pathlib.Path({str(done)!a}).write_text(sys.argv[1])"
    )

    def start(command, **options):
        if command[1].endswith("prefetch.py"):
            started.append(list(checkout.steps))
        return popen([sys.executable, *command[1:]], **options)

    monkeypatch.setattr(bootstrap.subprocess, "Popen", start)
    if fails:
        checkout.faults["compile"] = 1
        with pytest.raises(bootstrap.SetupError):
            checkout.prepare(model="mine")
        assert not done.exists()
    else:
        assert checkout.prepare(model="mine") == ["venv", "dependencies", *EVERYTHING[1:]]
        assert done.read_text() == "mine"
    assert started == [["venv", "dependencies"]]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs tomllib")
def test_the_dependencies_are_read_as_toml_has_them():
    import tomllib

    project = tomllib.loads((SCRIPTS.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert bootstrap.Environment(SCRIPTS.parent).requirements() == project["dependencies"]


@pytest.mark.parametrize(
    ("output", "shown"),
    [("  [1/8] cc\n  [2/8] cc [9/9]\n", "25% after "), ("[ 40%] Building\n", "40% after "), ("text\n", "")],
)
def test_a_long_step_reports_its_progress(tmp_path, monkeypatch, output, shown):
    said = queue.SimpleQueue()
    monkeypatch.setattr(bootstrap, "REPORT_SECONDS", 0.01)
    monkeypatch.setattr(bootstrap, "say", said.put)
    (tmp_path / "log").write_text(output)
    with bootstrap.reporting("Compiling", tmp_path / "log"):
        assert re.fullmatch(rf"Compiling: {shown}\d+ s", said.get(timeout=60))


def test_missing_ensurepip_is_named(checkout, monkeypatch):
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    with pytest.raises(bootstrap.SetupError, match=r"ensurepip module is missing.*-venv"):
        checkout.prepare()


def path_with(folder, **programs):
    folder.mkdir()
    (folder / "dirname").symlink_to(shutil.which("dirname"))
    (folder / "readlink").symlink_to(shutil.which("readlink"))
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": str(folder)}


@needs_sh
def test_the_scripts_say_when_python_is_missing_or_old(checkout, tmp_path):
    variables = path_with(tmp_path / "bin", python3="exit 1")
    result = subprocess.run(
        [checkout.root / "scripts" / "test"], env=variables, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "Python 3.10 or newer" in result.stderr


@needs_sh
@pytest.mark.parametrize("script", ["localspec", "test"])
def test_the_scripts_pass_on_arguments_stdin_and_exit_status(checkout, tmp_path, script):
    checkout.prepare(dev=True)
    for program in (checkout.environment.command, checkout.environment.python):
        program.write_text('#!/bin/sh\nread -r line\nprintf "%s|" "$@" "$line" "$(pwd -P)"\nexit 7\n')
        program.chmod(0o755)
    (tmp_path / "link").symlink_to(checkout.root / "scripts" / script)
    variables = path_with(
        tmp_path / "bin", python3="exit 1", python=f'exec {shlex.quote(sys.executable)} "$@"'
    )
    result = subprocess.run(
        ["./link", "two words", ""], cwd=tmp_path, env=variables, input="in\n", capture_output=True, text=True
    )
    start, folder = ("-m|pytest|", checkout.root) if script == "test" else ("", tmp_path.resolve())
    assert (result.returncode, result.stdout, result.stderr) == (7, f"{start}two words||in|{folder}|", "")
