"""What we assume of llama.cpp, beside its pinned source and library. Failures list what a new pin changed."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import engine_source
import pytest

from localspec import gguf_header
from localspec.engine import FILE_TYPES, file_type, ggml, native, pinned, traits

KERNELS = Path(pinned.__file__).with_name("kernels")
pytestmark = pytest.mark.slow


def text(name):
    return (engine_source.source() / name).read_text("utf-8")


def between(name, start, end):
    whole = text(name)
    return whole[(at := whole.index(start)) : whole.index(end, at)]


def architectures(code):
    names = dict(re.findall(r'\{ (LLM_ARCH_\w+), +"([^"]+)"', text("src/llama-arch.cpp")))
    return {names[each] for each in re.findall(r"LLM_ARCH_\w+", code)}


@pytest.fixture(scope="module")
def graphs():
    """Each architecture's source, with that of any graph that it borrows."""
    files = [path.read_text("utf-8") for path in engine_source.source().glob("src/models/*.cpp")]
    own = {name: code for code in files for name in re.findall(r" (llama_model_\w+)::build_arch_graph", code)}
    classes = dict(re.findall(r"struct (llama_model_\w+) :(.*?)\n\};", text("src/models/models.h"), re.S))
    found = {}
    for cases, name in re.findall(r"((?:case \w+:\s+)+)return new (\w+)\(", text("src/llama-model.cpp")):
        borrowed = re.findall(r"using graph\w* += (llama_model_\w+)::", classes.get(name, ""))
        found |= dict.fromkeys(architectures(cases), "".join(own.get(each, "") for each in (name, *borrowed)))
    return found


def holds(claims, *headers):
    """Has a C compiler check these constant expressions."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    lines = [f'#include "{each}"' for each in headers] + [f'_Static_assert({c}, "");' for c in claims]
    folders = [KERNELS, *(engine_source.source() / each for each in ("include", "ggml/include", "ggml/src"))]
    command = ["cc", "-std=c11", "-fsyntax-only", *(f"-I{each}" for each in folders), "-xc", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    failed = [lines[int(number) - 1] for number in re.findall(r"<stdin>:(\d+):\d+: error", done.stderr)]
    assert not done.returncode, failed or done.stderr


def test_the_version_is_that_of_the_pin():
    assert pinned.VERSION == native.VERSION


def test_numbers():
    numbers = {
        name: n for name, n in vars(pinned).items() if re.match("GGML_|LLAMA_", name) and type(n) is int
    }
    for name, file in (("LLAMA_MAX_SEQ", "cparams"), ("LLAMA_MAX_LAYERS", "hparams")):
        assert re.search(rf"#define {name} +{numbers.pop(name)}\b", text(f"src/llama-{file}.h"))
    for quant in FILE_TYPES:
        numbers[f"LLAMA_FTYPE_{'ALL' if quant == 'f32' else 'MOSTLY'}_{quant.upper()}"] = file_type(quant)
    holds([f"{name} == {number}" for name, number in numbers.items()], "llama.h")
    context = text("src/llama-context.cpp")
    assert f"io_magic = {pinned.STATE_MAGIC:#x};" in context
    assert f"GGML_PAD(cparams.n_ctx, {pinned.CONTEXT_STEP})" in context
    assert set(re.findall(r"case GGML_STATUS_ABORTED: +return +(\d+)", context)) == {str(pinned.ABORTED)}


def test_layouts():
    structs = {
        pinned.TypeTraits: "ggml_type_traits type_name blck_size blck_size_interleave type_size "
        "is_quantized to_float",
        pinned.CpuTraits: "ggml_type_traits_cpu from_float vec_dot vec_dot_type",
        pinned.InitParams: "ggml_init_params mem_size mem_buffer no_alloc",
        pinned.Node: " ".join(["ggml_tensor", *(name for name, _ in pinned.Node._fields_)]),
    }
    claims = [
        f"offsetof(struct {theirs.split()[0]}, {field}) == {getattr(ours, name).offset}"
        for ours, theirs in structs.items()
        for (name, _), field in zip(ours._fields_, theirs.split()[1:], strict=True)
    ]
    slot = ctypes.sizeof(ctypes.c_void_p)
    claims += [
        "offsetof(struct ggml_backend_buffer_type, iface) + offsetof(struct ggml_backend_buffer, iface) == 0",
        f"offsetof(struct ggml_backend_buffer_type_i, alloc_buffer) == {pinned.ALLOCATE_SLOT * slot}",
        f"offsetof(struct ggml_backend_buffer_i, clear) == {pinned.CLEAR_SLOT * slot}",
        f"sizeof(struct ggml_tensor) == {ggml.function('ggml_tensor_overhead')() - pinned.OBJECT_BYTES}",
    ]
    holds(claims, "ggml-cpu.h", "ggml-backend-impl.h")


def test_the_kernels_side():
    abi = (KERNELS / "graph" / "ggml_abi.h").read_text()
    claims = [f"(int)T_{name} == GGML_TYPE_{name}" for name in re.findall(r"\bT_(\w+) = \d", abi)]
    for field in [*(name for name, _ in pinned.Node._fields_), "name", "extra"]:
        claims.append(f"offsetof(ls_tensor, {field}) == offsetof(struct ggml_tensor, {field})")
    claims += [
        "sizeof(ls_tensor) == sizeof(struct ggml_tensor) && sizeof(ls_plan) == sizeof(struct ggml_cplan)",
        "offsetof(ls_plan, work) == offsetof(struct ggml_cplan, work_data)",
        "sizeof(ls_context_params) == sizeof(struct ggml_init_params)",
        "LS_CUSTOM_BYTES == sizeof(struct ggml_custom_op_params) && (int)T_EXPANDED >= GGML_TYPE_COUNT",
        "(int)LS_USAGE_WEIGHTS == GGML_BACKEND_BUFFER_USAGE_WEIGHTS",
        "(int)LS_HINT_HADAMARD == GGML_HINT_SRC0_IS_HADAMARD",
        "(int)LS_FLAG_OUTPUT == GGML_TENSOR_FLAG_OUTPUT && (int)LS_FLAG_COMPUTE == GGML_TENSOR_FLAG_COMPUTE",
    ]
    holds(claims, "ggml-cpu.h", "ggml-impl.h", "graph/ggml_abi.h")
    ours = set(re.findall(r"X\(([A-Z]\w+)\)", abi.partition("#define LS_OPS(X)")[2]))
    assert len(ours) > 40 and ours <= set(re.findall(r'^    "(\w+)",$', text("ggml/src/ggml.c"), re.M))


def test_signatures():
    declared = "".join(text(f"ggml/include/{name}.h") for name in ("ggml", "ggml-backend", "ggml-cpu"))
    declared = re.sub(r"//.*", "", declared + text("ggml/src/ggml-backend-impl.h"))
    for name, (_, *ours) in pinned.GGML_SIGNATURES.items():
        theirs = re.search(rf"\b{name} *\(([^)]*)\)", declared)[1].strip().removesuffix("void")
        floats = [bool(re.match(r"\s*float +\w", each)) for each in theirs.split(",") if theirs]
        assert ggml.function(name) and floats == [kind is ctypes.c_float for kind in ours], name


def test_the_header_reader_knows_every_tensor_type():
    found = {n: ggml.function("ggml_get_type_traits")(n).contents for n in range(pinned.GGML_TYPE_COUNT)}
    theirs = {n: (t.name.decode().upper(), t.block, t.block_bytes) for n, t in found.items() if t.block}
    assert theirs == gguf_header._TYPES


def test_architectures(graphs):
    def having(sign):
        return {name for name, code in graphs.items() if re.search(sign, code)}

    rolling = between("src/llama-arch.cpp", "bool llm_arch_supports_rs_rollback", "return true")
    assert architectures(rolling) == pinned.ROLL_BACK
    memory = between("src/llama-model.cpp", "llama_model::create_memory", "res = nullptr").partition(
        "switch"
    )[2]
    without = {name for name in architectures(memory) if not traits(name).diffusion}
    assert without | {"llama-embed"} == pinned.WITHOUT_CACHE  # that one gets a cache, and attends without it
    assert having("t_layer_inp") >= pinned.LAYER_INPUTS
    assert having("t_h_nextn") - having("graph_mtp") >= pinned.LAST_OUTPUT | {pinned.ASSISTANT}
    assert having("graph_mtp") >= pinned.MTP_LAYERS >= pinned.MTP_OUTPUT_STATES - {pinned.ASSISTANT}
    assert pinned.MTP_LAYERS - having("n_layer_nextn == 1") == pinned.MTP_SEVERAL
    assert having(r"logf\(") == pinned.SCALE_BY_LOG
    for name, period in pinned.WINDOW_PERIODS.items():
        assert re.search(rf"swa_\w+( = |\(\w+, ){period}\b", graphs[name]), name
    assert pinned.MTP_LAYERS & having("MTP requires MLA") == pinned.MTP_LATENT


def test_the_rules_name_pre_tokenizers_that_exist():
    """test_splitter.py runs the rules on each."""
    known = set(re.findall(r'tokenizer_pre == "([^"]+)"', text("src/llama-vocab.cpp")))
    assert known >= {*pinned.SLOW_RUNS, *pinned.ALSO_DEEP}
