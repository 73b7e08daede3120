"""What PyInstaller cannot find by following localspec's imports."""

from pathlib import Path

from PyInstaller.utils.hooks import (
    collect_data_files,
    collect_dynamic_libs,
    collect_submodules,
    copy_metadata,
    get_package_paths,
)

# Drafters and heads are imported by their method's name, and the engine's parts by its facade.
hiddenimports = [
    name for part in ("drafters", "heads", "engine") for name in collect_submodules(f"localspec.{part}")
]
binaries = collect_dynamic_libs("localspec") + collect_dynamic_libs("llama_cpp")

datas = collect_data_files("localspec", includes=["**/*.json", "**/*.jsonl", "**/*.yaml"])
datas += collect_data_files("localspec", include_py_files=True, includes=["**/*.pyi"])
datas += collect_data_files("chardet")
datas += copy_metadata("localspec", recursive=True)  # which holds each package's licence

_registry = Path(get_package_paths("localspec")[1]).with_name("models.yaml")
if _registry.exists():  # in a checkout it is outside the package
    datas.append((str(_registry), "localspec/models"))
