"""The package works outside the checkout, installed as a wheel that is built from a git URL."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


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
