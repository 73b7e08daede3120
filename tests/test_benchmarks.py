"""The measuring scripts use modules that are not public, so a move could break them unnoticed."""

import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("script", sorted(path.name for path in FOLDER.glob("*.py")))
def test_a_script_imports_and_is_listed(script, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    if "import resource" in (FOLDER / script).read_text("utf-8"):
        pytest.importorskip("resource")
    assert runpy.run_path(str(FOLDER / script))["__doc__"]
    assert f"`{script}" in (FOLDER / "README.md").read_text()
