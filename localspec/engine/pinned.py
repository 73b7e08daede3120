"""All that we assume of the pinned llama.cpp beyond its binding. Importing this module loads nothing native.

tests/engine/test_pinned.py checks each name against the library or its source, and so it does for the C side,
kernels/graph/ggml_abi.h. To move the pin, change it in pyproject.toml and correct what those tests report.
"""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

VERSION = "0.3.38"  # of llama-cpp-python

# Numbers, by their names in the source
GGML_TYPE_COUNT = 44
GGML_DEFAULT_GRAPH_SIZE = 2048
GGML_BACKEND_DEVICE_TYPE_ACCEL = 3
GGML_BACKEND_BUFFER_USAGE_WEIGHTS = 1
GGML_LOG_LEVEL_ERROR, GGML_LOG_LEVEL_CONT = 4, 5
LLAMA_LOAD_MODE_MMAP, LLAMA_LOAD_MODE_MMAP_MLOCK = 1, 3
LLAMA_POOLING_TYPE_MEAN, LLAMA_POOLING_TYPE_CLS, LLAMA_POOLING_TYPE_LAST = 1, 2, 3
LLAMA_POOLING_TYPE_RANK = 4
LLAMA_MAX_SEQ = 256
LLAMA_MAX_LAYERS = 512  # it aborts beyond this

OBJECT_BYTES = 32  # that ggml keeps before each tensor
CONTEXT_STEP = 256  # a cache's cells are rounded up to this
STATE_MAGIC = 0xAF143CD8  # starts a sequence's saved state
ABORTED = 2  # the status of a pass that its callback has ended
ALLOCATE_SLOT, CLEAR_SLOT = 1, 9  # in ggml_backend_buffer_type_i and ggml_backend_buffer_i, which are private

# Architectures. llama.cpp has no call that reports these, or only one that needs the weights.
WITHOUT_CACHE = frozenset({
    "bert", "modern-bert", "nomic-bert", "nomic-bert-moe", "neo-bert", "jina-bert-v2", "jina-bert-v3",
    "eurobert", "gemma-embedding", "gemma-embedding2", "llama-embed", "wavtokenizer-dec", "clef", "kokoro",
    "tiny-voca",
})  # fmt: skip
ROLL_BACK = frozenset({  # the hybrids for which it keeps snapshots of the state
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "glm5-next", "inkling2", "inkling2_loop",
    "kimi-k3", "kimi-k31", "lfm2", "lfm2moe", "lfm3", "nemotron_h", "nemotron_h_moe", "qwen35", "qwen35moe",
    "qwen4exp",
})  # fmt: skip
LAYER_INPUTS = frozenset({  # their graphs give the input of any layer
    "llama", "qwen3", "qwen3moe", "qwen3vl", "gemma4", "gpt-oss", "granite", "granitemoe", "granite_swa",
    "minicpm", "hunyuan-dense", "hunyuan_vl", "minimax-m2", "minimax-m3", "mimo2", "mistral-large4", "flint",
    "k2-horizon", "maion-coder", "muse-glimmer", "muse-spark", "sensenova_u1",
    "bailingmoe3", "clover_moe", "lfm2", "lfm2moe", "lfm3", "nemotron_h", "nemotron_h_moe", "qwen35",
    "qwen35moe",
})  # fmt: skip
LAST_OUTPUT = frozenset({"gpt-oss"})  # these also give the output of their last layer, before the final norm
ASSISTANT = "gemma4-assistant"  # a separate MTP head, which attends to the cache of a gemma4 target
MTP_LAYERS = frozenset({
    "cohere2moe", "deepseek2", "deepseek32", "glm-dsa", "glm4moe", "hy_v3", "mellum", "mimo2", "step35",
    "xing4_0", "qwen35", "qwen35moe",
})  # fmt: skip
MTP_SEVERAL = frozenset({"step35", "mimo2", "hy_v3"})  # the other graphs abort on a second MTP layer
MTP_LATENT = frozenset({"deepseek2", "deepseek32", "glm-dsa", "xing4_0"})  # they have only latent attention
MTP_OUTPUT_STATES = frozenset({ASSISTANT, "step35", "mimo2"})  # they give only the output rows' states
SCALE_BY_LOG = MTP_LATENT | {"deepseek2-ocr", "mistral4"}  # with YaRN, by the system's logf
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2}  # every nth layer has no window

# Pre-tokenizers. Most use `std::regex`, which takes stack for each character of a match, and a few backtrack.
# A rule is a name for some characters, their class, the longest run of them, and what must follow the run.
Run = tuple[str, str, int, str]
MAX_RUN = 500_000
STACK_PER_CHARACTER = 1536  # bytes, with room for other compilers
_BLANKS = r"\t\v\f \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_NUMERALS = r"[0-9\xb2-\xbe\u0660-\u32bf\ua620-\uabf9\uff10-\uff19\U00010000-\U0001ffff]"  # and neighbours
# No match of any pre-tokenizer is longer than the longest runs of these kinds put together.
DEEP_RUNS: list[Run] = [
    ("characters without white space", rf"[^{_BLANKS}\r\n]", MAX_RUN, ""),
    ("spaces and line breaks", rf"[{_BLANKS}\r\n]", MAX_RUN, ""),
    ("line breaks and slashes", r"[\r\n/]", MAX_RUN, ""),
]
ALSO_DEEP: dict[str, Run] = {"exaone-moe": ("letters and spaces", r"[^\0-\x1f!-@\[-`{-\x7f]", MAX_RUN, "")}
# Time grows with the square of these. The limit is on one run, or on the root of the sum of their squares.
SLOW_RUNS: dict[str, Run] = {
    "deepseek-llm": ("spaces", f"[{_BLANKS}]", 5_000, rf"(?=[^{_BLANKS}\r\n!-/:-~])"),
    "jais-2": ("spaces and line breaks", rf"[{_BLANKS}\r\n]", 100_000, ""),
    "superbpe": ("digits", "[0-9]", 5_000, ""),
    "tekken-num3": ("digits", _NUMERALS, 20_000, ""),
}


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", c_void_p),
    )


class CpuTraits(ctypes.Structure):
    _fields_ = (("from_float", c_void_p), ("dot", c_void_p), ("dot_type", c_int))


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Node(ctypes.Structure):
    """The start of ggml_tensor."""

    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int32),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    )


_UNARY = (c_void_p, c_void_p, c_void_p)  # the result, the context and a tensor
_BINARY = (*_UNARY, c_void_p)
_SHAPE = (c_int, c_int64, c_int64, c_int64, c_int64)
GGML_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (c_void_p, InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_1d": (c_void_p, c_void_p, c_int, c_int64),
    "ggml_custom_4d": (c_void_p, c_void_p, *_SHAPE, POINTER(c_void_p), c_int, c_void_p, c_int, c_void_p),
    "ggml_set_name": (c_void_p, c_void_p, c_char_p),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_get_type_traits": (POINTER(TypeTraits), c_int),
    "ggml_get_type_traits_cpu": (POINTER(CpuTraits), c_int),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_type": (c_int, c_void_p),
    "ggml_backend_dev_backend_reg": (c_void_p, c_void_p),
    **dict.fromkeys(("ggml_backend_unload", "ggml_backend_register"), (None, c_void_p)),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_buffer_get_base": (c_void_p, c_void_p),
    "ggml_backend_buffer_get_size": (c_size_t, c_void_p),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "ggml_backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_buffer_set_usage": (None, c_void_p, c_int),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_graph_overhead": (c_size_t,),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_set_output": (None, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_graph_nodes": (c_void_p, c_void_p),
    "ggml_graph_n_nodes": (c_int, c_void_p),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_view_2d": (*_UNARY, c_int64, c_int64, c_size_t, c_size_t),
    "ggml_reshape_2d": (*_UNARY, c_int64, c_int64),
    "ggml_reshape_3d": (*_UNARY, c_int64, c_int64, c_int64),
    "ggml_permute": (*_UNARY, c_int, c_int, c_int, c_int),
    **dict.fromkeys(("ggml_silu", "ggml_gelu_erf"), _UNARY),
    **dict.fromkeys(("ggml_scale", "ggml_rms_norm"), (*_UNARY, c_float)),
    **dict.fromkeys(("ggml_add", "ggml_mul", "ggml_mul_mat", "ggml_get_rows", "ggml_swiglu_split"), _BINARY),
    "ggml_concat": (*_BINARY, c_int),
    "ggml_set_rows": (*_BINARY, c_void_p),
    "ggml_rope_ext": (*_BINARY, c_void_p, c_int, c_int, c_int, *[c_float] * 6),
    "ggml_flash_attn_ext": (*_BINARY, c_void_p, c_void_p, c_float, c_float, c_float),
}
