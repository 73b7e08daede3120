"""The package outside the checkout: as a wheel built from a git URL, before its engine, and in an app."""

import fnmatch
import json
import os
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from hf_checkpoints import write_checkpoint

from localspec.engine.llama import stock

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
HOOK = ROOT / "localspec" / "_pyinstaller" / "hook-localspec.py"


def run(*command, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the committed localspec in it. Its dependencies are this environment's."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folder, pip = tmp_path_factory.mktemp("installed"), (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, f"git+{ROOT.as_uri()}")
    (wheel,) = folder.glob("localspec-*-py3-none-*.whl")
    run(*pip, "install", "--no-deps", "--target", folder / "site", wheel)
    return folder / "site"


def test_an_installed_wheel_has_its_kernels_registry_and_prompts(installed, tiny, tmp_path):
    def python(*arguments):
        return run(sys.executable, *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(installed)})

    assert python("-c", "import localspec; print(localspec.__file__)").startswith(str(installed))
    assert "smollm2_1_7b" in python("-m", "localspec", "list")
    verdict = json.loads(
        python("-m", "localspec", "verify", "-m", tiny(quant="q4_0"), "--no-adaptive", "--json")
    )
    assert verdict["identical"] and verdict["exact"] and verdict["prompts"][0]["drafted"]


def test_a_wheel_carries_the_source_of_its_kernels_and_names_its_hook(installed):
    committed = run(
        "git", "ls-tree", "-r", "--name-only", "HEAD", "localspec/engine/kernels/", cwd=ROOT
    ).split()
    sources = [name for name in committed if name.endswith((".c", ".h"))]
    assert sources and [name for name in sources if not (installed / name).exists()] == []
    (package,) = metadata.distributions(name="localspec", path=[str(installed)])
    (entry,) = package.entry_points.select(group="pyinstaller40")
    assert [path.name for folder in entry.load()() for path in Path(folder).glob("hook-*")] == [HOOK.name]


def test_the_hook_gathers_libraries_data_late_imports_and_licences():
    hook = runpy.run_path(str(HOOK))
    files = {f"{Path(to).as_posix()}/{Path(file).name}" for file, to in hook["binaries"] + hook["datas"]}
    for wanted in (
        "localspec/engine/kernels/liblocalspec.*",
        "llama_cpp/lib/*ggml-cpu.*",
        "localspec/models/models.yaml",
        "localspec/drafters/phrases.json",
        "llama_cpp_python-*.dist-info/*",
    ):
        assert fnmatch.filter(files, wanted), wanted
    assert {"localspec.drafters.suffix", "localspec.heads.eagle3"} <= set(hook["hiddenimports"])


def test_a_model_is_converted_before_there_is_an_engine_and_quantised_after(tmp_path, localspec_home):
    write_checkpoint(tmp_path / "model")
    absent = tmp_path / "llama_cpp.py"
    absent.write_text("raise ImportError")
    with subprocess.Popen(
        [sys.executable, "-B", ROOT / "scripts" / "prefetch.py", tmp_path / "model"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert any("Waiting for the engine" in line for line in process.stderr)
        assert not list(localspec_home.rglob("*.gguf"))
        absent.unlink()
        process.communicate()
    assert len(list(localspec_home.rglob("*.gguf"))) == 1


@pytest.mark.parametrize(("built_with", "unused"), [(0, "AVX2"), (1, None)])
def test_bench_can_tell_an_engine_that_was_built_for_older_cpus(monkeypatch, built_with, unused):
    monkeypatch.setattr(stock.binding, "instruction_sets", lambda: ["avx2", "scalar"])
    monkeypatch.setattr(stock.ggml, "function", {"ggml_cpu_has_avx2": lambda: built_with}.get)
    assert stock.unused_instructions() == unused
