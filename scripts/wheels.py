"""Builds wheels of localspec and its engine that run on any CPU of this architecture.

scripts/wheels [DIR]    DIR is `wheels` in the checkout unless given
"""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from bootstrap import ROOT, Environment, digest, require_compiler, say, status_of

RECIPE = ROOT / "scripts" / "portable.cmake"

# For the engine's build backend, which would repeat the libraries outside the package, and leave out
# llama.cpp's licence. .github/workflows/release.yml sets the same.
PACKAGING = {
    "SKBUILD_WHEEL_EXCLUDE": "/bin;/include;/lib;/lib64",
    "SKBUILD_WHEEL_LICENSE_FILES": "LICENSE.md;vendor/llama.cpp/LICENSE",
}


def build(destination: Path) -> int:
    require_compiler("C", "CC", ["cc", "gcc", "clang"])
    for name in ("CMAKE_ARGS", "CFLAGS", "CXXFLAGS"):  # such as -march=native
        if os.environ.pop(name, None):
            say(f"{name} is left out, since it could tie the wheels to this machine")
    destination.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="localspec-wheels-"))  # kept after a failure, for its log
    tools, linux = Environment(ROOT, scratch), sys.platform == "linux"
    python = str(tools.python)
    tools.create(clear=False)
    tools.pip("Installing the build tools", "install", "build", *["auditwheel", "patchelf"] * linux)
    wheels = [portable_engine(tools)]
    # By way of the source archive, so that nothing stale in the checkout gets in.
    command = [python, "-m", "build", "--outdir", str(scratch / "built")]
    tools.run("Building localspec, with its kernels", command)
    wheels += (scratch / "built").glob("*.whl")
    if linux:
        command = [python, "-m", "auditwheel", "repair", "--wheel-dir", str(scratch / "audited")]
        path = os.pathsep.join([str(tools.programs), os.environ.get("PATH", os.defpath)])
        tools.run("Auditing the wheels", [*command, *map(str, wheels)], PATH=path)
        wheels = sorted((scratch / "audited").glob("*.whl"))
    for wheel in wheels:
        partial = Path(shutil.copyfile(wheel, destination / f"{wheel.name}.partial"))
        print(partial.replace(destination / wheel.name))
    shutil.rmtree(scratch)
    return 0


def portable_engine(tools: Environment) -> Path:
    inputs = [tools.engine_requirement(), sysconfig.get_platform(), platform.libc_ver(), PACKAGING]
    key = f"portable-{digest([inputs, RECIPE.read_bytes(), tools.cmake_include.read_bytes()])}"
    if wheel := tools.cached_engine(key):
        return wheel
    require_compiler("C++", "CXX", ["c++", "g++", "clang++"])
    options = shlex.quote(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={RECIPE.as_posix()}")
    return tools.compile_engine(key, "any CPU", CMAKE_ARGS=options, **PACKAGING)


def main(arguments: list[str]) -> int:
    if len(arguments) > 1 or any(argument.startswith("-") for argument in arguments):
        print(__doc__, file=sys.stderr)
        return 2
    return status_of(lambda: build(Path(*arguments or [ROOT / "wheels"]).absolute()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
