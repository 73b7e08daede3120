"""Every instruction set, compiler and CPU family gives the bits of the scalar definition."""

import os
import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from localspec.engine.kernels import binding

KERNELS = Path(binding.__file__).parent
NATIVE = Path(__file__).parent / "native"
FLAGS = ["-std=c11", "-ffp-contract=off", "-pthread", "-Wall", "-Wextra", "-Werror", f"-I{KERNELS}"]
ON_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the driver uses POSIX threads")


def need(found, what):
    if not found and os.environ.get("CI") and ON_X86_LINUX:
        pytest.fail(f"CI must install {what}")
    if not found:
        pytest.skip(f"needs {what}")


def build(folder, compiler, *flags, cpu=KERNELS / "cpu.c"):
    need(shutil.which(compiler), compiler)
    sources = [NATIVE / "driver.c", cpu, *(path for path in KERNELS.glob("*.c") if path.name != "cpu.c")]

    def call(*arguments):
        done = subprocess.run([compiler, *FLAGS, *flags, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: call("-c", source, "-o", folder / f"{source.stem}.o"), sources))
    call(*folder.glob("*.o"), "-lm", "-o", folder / "driver")
    return folder / "driver"


def digests(*command):
    """{instruction set: {case: digest}}"""
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr[-3000:]
    found = defaultdict(dict)
    for isa, case, digest in map(str.split, done.stdout.splitlines()):
        found[isa][case] = digest
    return dict(found)


@pytest.fixture(scope="module")
def native_driver(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native"), "cc", "-O3")


@pytest.fixture(scope="module")
def definition(native_driver):
    cases = digests(native_driver)["scalar"]
    assert len(cases) > 300 and len(set(cases.values())) > 250
    return cases


def test_this_cpu(native_driver, definition):
    assert digests(native_driver) == dict.fromkeys(binding.instruction_sets(), definition)


def test_fusing_steps_changes_no_bit(definition):
    fused = {case: digest for case, digest in definition.items() if case.startswith("fused")}
    assert len(fused) == 4
    assert fused == {case: definition[case.replace("fused", "apart")] for case in fused}


def test_clang_with_address_and_undefined_behaviour_sanitizers(tmp_path, definition):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DLS_COMPACT"]
    driver = build(tmp_path, "clang", *flags)
    assert digests(driver) == dict.fromkeys(binding.instruction_sets(), definition)


def test_every_x86_instruction_set_under_emulation(tmp_path, definition):
    need(ON_X86_LINUX and Path("/usr/include/simde").is_dir(), "SIMDe")
    emulated = NATIVE / "emulated"
    driver = build(
        tmp_path, "cc", "-O1", "-DLS_COMPACT", "-Wno-psabi", f"-I{emulated}", cpu=emulated / "cpu.c"
    )
    names = ["avx512_vnni", "avx512", "avx_vnni", "avx2", "scalar"]
    assert digests(driver) == dict.fromkeys(names, definition)


@pytest.mark.parametrize("compiler", [["aarch64-linux-gnu-gcc"], ["clang", "--target=aarch64-linux-gnu"]])
def test_arm_with_and_without_its_extensions(tmp_path, definition, compiler):
    need(shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc"), "qemu and a cross compiler")
    driver = build(tmp_path, *compiler, "-O3", "-static", "-Wno-unused-command-line-argument")
    for cpu, names in {"max": ["neon_i8mm", "neon", "scalar"], "cortex-a53": ["scalar"]}.items():
        assert digests("qemu-aarch64", "-cpu", cpu, driver) == dict.fromkeys(names, definition)


def test_an_x86_cpu_without_avx2_runs_no_newer_instruction(native_driver, definition):
    need(ON_X86_LINUX and shutil.which("qemu-x86_64"), "qemu")
    assert digests("qemu-x86_64", "-cpu", "Nehalem", native_driver) == {"scalar": definition}
