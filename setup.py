"""Builds the kernels as a plain C library inside the package, and puts the registry beside its reader."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

KERNELS = Path("localspec/engine/kernels")

# Contraction would fuse multiplies and adds differently for each instruction set, and change the bits.
GNU_FLAGS = [
    "-std=c11",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-fast-math",
    "-fno-math-errno",
    "-fno-wrapv",
    "-fvisibility=hidden",
]
MSVC_FLAGS = ["/std:c11", "/O2", "/fp:precise", "/Zc:preprocessor"]


def compile_side_by_side(compile_files, sources, **options):
    """setuptools would compile one file at a time, and each instruction set's takes up to a minute."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [made for (made,) in pool.map(lambda source: compile_files([source], **options), sources)]


class BuildKernels(build_ext):
    """The library is loaded with ctypes: it has no module entry point and suits every Python version."""

    def build_extension(self, ext):
        if built := os.environ.get("LOCALSPEC_BUILT_KERNELS"):  # scripts/bootstrap.py took it from a wheel
            target = Path(self.get_ext_fullpath(ext.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(Path(built).read_bytes())
            return
        msvc = self.compiler.compiler_type == "msvc"
        ext.extra_compile_args = MSVC_FLAGS if msvc else GNU_FLAGS
        ext.libraries = [] if msvc or sys.platform == "win32" else ["m", "pthread"]
        if not msvc:
            self.compiler.compile = partial(compile_side_by_side, self.compiler.compile)
        super().build_extension(ext)

    def get_export_symbols(self, ext):
        return []

    def get_ext_filename(self, fullname):
        return str(Path(*fullname.split("."))) + (".dll" if sys.platform == "win32" else ".so")


class BuildWithRegistry(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            self.copy_file("models.yaml", str(Path(self.build_lib, "localspec", "models", "models.yaml")))


class AnyPythonWheel(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "localspec.engine.kernels.liblocalspec",
            sources=sorted(path.as_posix() for path in KERNELS.rglob("*.c")),
            include_dirs=[KERNELS.as_posix()],
            depends=sorted(path.as_posix() for path in KERNELS.rglob("*.h")),
        )
    ],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildWithRegistry, "bdist_wheel": AnyPythonWheel},
)
