"""Builds the kernels as a plain C library inside the package, and puts the registry beside its reader."""

import os
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).parent / "scripts"))
import toolchain

BUILT = os.environ.get("LOCALSPEC_BUILT_KERNELS")  # scripts/bootstrap.py took it from a wheel
TARGET = toolchain.TARGETS.get(os.environ.get(toolchain.TARGET_VARIABLE, ""))
COMPILER = None if BUILT or TARGET else toolchain.system_compiler("C")
WINDOWS = TARGET.system == "Windows" if TARGET else sys.platform == "win32"


class BuildKernels(build_ext):
    """The library is loaded with ctypes: it has no module entry point and suits every Python version."""

    def build_extension(self, ext):
        library = Path(self.get_ext_fullpath(ext.name))
        if BUILT:
            library.parent.mkdir(parents=True, exist_ok=True)
            library.write_bytes(Path(BUILT).read_bytes())
            return
        compiler = COMPILER or toolchain.zig_compiler(
            toolchain.zig_of(sys.executable), TARGET or toolchain.host()
        )
        toolchain.compile_kernels(Path(), compiler, library)

    def get_ext_filename(self, fullname):
        return str(Path(*fullname.split("."))) + (".dll" if WINDOWS else ".so")


class BuildWithRegistry(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:
            self.copy_file("models.yaml", str(Path(self.build_lib, "localspec", "models", "models.yaml")))


class AnyPythonWheel(bdist_wheel):
    def get_tag(self):
        own = super().get_tag()[2].replace("universal2", platform.machine())
        return "py3", "none", TARGET.tag if TARGET else own


setup(
    ext_modules=[Extension("localspec.engine.kernels.liblocalspec", sources=[])],
    setup_requires=[] if BUILT or COMPILER else [toolchain.ZIG],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildWithRegistry, "bdist_wheel": AnyPythonWheel},
)
