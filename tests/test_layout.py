"""What import-linter and the formatters cannot see."""

from collections import Counter
from pathlib import Path

import localspec
from localspec import engine


def test_no_two_modules_share_a_name():
    names = Counter(path.name for path in Path(localspec.__file__).parent.rglob("*.py"))
    assert {name for name, count in names.items() if count > 1} == {"__init__.py"}


def test_the_engines_facade_has_only_names_that_the_layers_above_use():
    package = Path(localspec.__file__).parent
    above = "".join(
        path.read_text("utf-8") for path in package.rglob("*.py") if "engine" not in path.parts[-3:]
    )
    assert [name for name in engine.__all__ if name not in above or getattr(engine, name) is None] == []
