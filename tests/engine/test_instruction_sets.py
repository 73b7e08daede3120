"""Every instruction set, compiler and CPU family gives the bits of the scalar definition.

Each build runs the operations of native/driver.c, and whole models, whose logits are committed.
"""

import os
import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import xxhash
from graph_recorder import recording
from portable_cases import CASES, TOKENS, expected, reply, write_case

from localspec.engine.kernels import binding

KERNELS = Path(binding.__file__).parent
NATIVE = Path(__file__).parent / "native"
FLAGS = [
    "-std=c11",
    "-ffp-contract=off",
    "-pthread",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-Wno-unused-parameter",
    f"-I{KERNELS}",
]
PROGRAMS = ("driver", "replay")
ON_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="the driver uses POSIX threads"),
]


def need(found, what):
    if not found and os.environ.get("CI") and ON_X86_LINUX:
        pytest.fail(f"CI must install {what}")
    if not found:
        pytest.skip(f"needs {what}")


def in_parallel(work, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(work, items))


def output_of(*command, given=b""):
    done = subprocess.run(command, input=given, capture_output=True)
    assert done.returncode == 0 and not done.stderr, done.stderr.decode()[-3000:]
    return [line.split() for line in done.stdout.decode().splitlines()]


def build(folder, compiler, *flags, cpu=KERNELS / "isa" / "cpu.c"):
    need(shutil.which(compiler), compiler)
    kernels = [cpu, *(path for path in KERNELS.rglob("*.c") if path.name != "cpu.c")]
    command = compiler, *FLAGS, *flags
    in_parallel(lambda source: output_of(*command, "-c", source, "-o", folder / f"{source.stem}.o"), kernels)
    for name in PROGRAMS:
        output_of(*command, NATIVE / f"{name}.c", *folder.glob("*.o"), "-lm", "-o", folder / name)
    return folder


def digests(*command):
    """{instruction set: {case: digest}}"""
    found = defaultdict(dict)
    for isa, case, digest in output_of(*command):
        found[isa][case] = digest
    return dict(found)


def logits_digests(command, graphs):
    """{instruction set: what a reply's `logits_digest` would be}"""
    rows = defaultdict(list)
    for isa, logits in output_of(*command, given=graphs):
        rows[isa].append(xxhash.xxh3_128_digest(bytes.fromhex(logits)))
    return {isa: xxhash.xxh3_128_hexdigest(b"".join(each[-TOKENS:])) for isa, each in rows.items()}


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """Specialised like the shipped library, which test_portable_digests.py runs at -O3."""
    return build(tmp_path_factory.mktemp("native"), "cc", "-O1")


@pytest.fixture(scope="module")
def definition(native):
    cases = digests(native / "driver", "scalar")["scalar"]
    assert len(cases) > 300 and len(set(cases.values())) > 250
    return cases


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """{case: its recording}"""
    folder, recorded = tmp_path_factory.mktemp("portable"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(binding.CHOICE_VARIABLE, binding.instruction_sets()[0])
        for case in CASES:
            with recording() as recorder:
                reply(case, write_case(case, folder))
            recorded[case] = bytes(recorder.data)
    return recorded


@pytest.fixture
def check(definition, models):
    """`check(folder, names)` runs a build, which must have just these instruction sets, or `only` some."""

    def run(folder, names, emulator=(), only=()):
        driver, replay = ((*emulator, folder / name, *only) for name in PROGRAMS)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            operations = pool.submit(digests, *driver)
            logits = dict(
                zip(models, pool.map(partial(logits_digests, replay), models.values()), strict=True)
            )
        assert operations.result() == dict.fromkeys(names, definition)
        assert logits == {case: dict.fromkeys(names, each["logits"]) for case, each in expected().items()}

    return run


def test_this_cpu(native, check):
    check(native, binding.instruction_sets())


def test_fusing_steps_changes_no_bit(definition):
    fused = {case: digest for case, digest in definition.items() if case.startswith("fused")}
    assert len(fused) == 4
    assert fused == {case: definition[case.replace("fused", "apart")] for case in fused}


def test_weights_that_stay_in_their_file_give_the_bits_of_repacked_ones(definition):
    mapped = {case: digest for case, digest in definition.items() if case.startswith("mapped")}
    assert len(mapped) > 48
    assert mapped == {case: definition[case.replace("mapped", "product")] for case in mapped}


def test_clang_with_address_and_undefined_behaviour_sanitizers(tmp_path, check):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DLS_COMPACT"]
    check(build(tmp_path, "clang", *flags), binding.instruction_sets())


def test_the_thread_sanitizer(tmp_path, check):
    """The instruction sets share all the code that divides work between threads, so one will do."""
    fastest = binding.instruction_sets()[:1]
    check(build(tmp_path, "clang", "-O1", "-g", "-fsanitize=thread", "-DLS_COMPACT"), fastest, only=fastest)


def test_every_x86_instruction_set_under_emulation(tmp_path, check):
    need(ON_X86_LINUX and Path("/usr/include/simde").is_dir(), "SIMDe")
    emulated = NATIVE / "emulated"
    build(tmp_path, "cc", "-O1", "-DLS_COMPACT", "-Wno-psabi", f"-I{emulated}", cpu=emulated / "cpu.c")
    check(tmp_path, ["avx512_vnni", "avx512", "avx_vnni", "avx2", "scalar"])


@pytest.mark.parametrize("compiler", [["aarch64-linux-gnu-gcc"], ["clang", "--target=aarch64-linux-gnu"]])
def test_arm_with_and_without_its_extensions(tmp_path, check, compiler):
    need(shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc"), "qemu and a cross compiler")
    build(tmp_path, *compiler, "-O2", "-static", "-Wno-unused-command-line-argument")
    check(tmp_path, ["neon_i8mm", "neon"], ["qemu-aarch64", "-cpu", "max"], only=["neon_i8mm", "neon"])
    check(tmp_path, ["scalar"], ["qemu-aarch64", "-cpu", "cortex-a53"])


def test_an_x86_cpu_without_avx2_runs_no_newer_instruction(native, check):
    need(ON_X86_LINUX and shutil.which("qemu-x86_64"), "qemu")
    check(native, ["scalar"], ["qemu-x86_64", "-cpu", "Nehalem"])
