import pkgutil
from importlib import import_module

from localspec import heads
from localspec.config.head_methods import HEAD_METHODS


def test_the_table_names_exactly_the_modules_that_have_a_method():
    names = [module.name for module in pkgutil.iter_modules(heads.__path__)]
    methods = {name for name in names if hasattr(import_module(f"localspec.heads.{name}"), "METHOD")}
    assert methods == set(HEAD_METHODS)
