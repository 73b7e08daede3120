"""Builds wheels of localspec and its engine that run on any CPU of one architecture."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import toolchain
from bootstrap import PACKAGING, ROOT, Environment, digest, has_own_compilers, say, status_of
from toolchain import TARGETS, Target

CROSS = [name for name in TARGETS if not name.startswith("macos")]  # Metal needs Apple's own tools


def build(destination: Path, name: str | None) -> int:
    for variable in ("CMAKE_ARGS", "CFLAGS", "CXXFLAGS"):  # such as -march=native
        if os.environ.pop(variable, None):
            say(f"{variable} is left out, since it could tie the wheels to this machine")
    target = TARGETS[name] if name else None if has_own_compilers() else toolchain.host()
    destination.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="localspec-wheels-"))  # kept after a failure, for its log
    tools, audit = Environment(ROOT, scratch), sys.platform == "linux" and not target
    python, built = str(tools.python), scratch / "built"
    tools.create(clear=False)
    tools.pip("Installing the build tools", "install", "build", "wheel", *["auditwheel", "patchelf"] * audit)
    built.mkdir()
    engine = str(shutil.copy(portable_engine(tools, target), built))
    if target:
        tools.run(
            "Tagging the engine",
            [python, "-m", "wheel", "tags", "--remove", f"--platform-tag={target.tag}", engine],
        )
    # By way of the source archive, so that nothing stale in the checkout gets in.
    command = [python, "-m", "build", "--outdir", str(built)]
    tools.run("Building localspec, with its kernels", command, **{toolchain.TARGET_VARIABLE: name or ""})
    wheels = sorted(built.glob("*.whl"))
    if audit:
        command = [python, "-m", "auditwheel", "repair", "--wheel-dir", str(scratch / "audited")]
        path = os.pathsep.join([str(tools.programs), os.environ.get("PATH", os.defpath)])
        tools.run("Auditing the wheels", [*command, *map(str, wheels)], PATH=path)
        wheels = sorted((scratch / "audited").glob("*.whl"))
    for wheel in wheels:
        partial = Path(shutil.copyfile(wheel, destination / f"{wheel.name}.partial"))
        print(partial.replace(destination / wheel.name))
    shutil.rmtree(scratch)
    return 0


def portable_engine(tools: Environment, target: Target | None) -> Path:
    system = [target, toolchain.ZIG] if target else [sysconfig.get_platform(), platform.libc_ver()]
    recipes = [path.read_bytes() for path in sorted((ROOT / "scripts").glob("*.cmake"))]
    key = f"portable-{digest([tools.engine_requirement(), system, PACKAGING, recipes])}"
    return tools.cached_engine(key) or tools.compile_engine(key, target, portable=True)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/wheels", description=__doc__)
    parser.add_argument(
        "folder",
        metavar="DIR",
        nargs="?",
        type=Path,
        default=ROOT / "wheels",
        help="default: wheels, in the checkout",
    )
    parser.add_argument("--target", choices=CROSS, help="default: this system")
    given = parser.parse_args()
    return status_of(lambda: build(given.folder.absolute(), given.target))


if __name__ == "__main__":
    sys.exit(main())
