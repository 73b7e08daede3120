"""Turns knobs into llama.cpp's parameters, after replacing every "choose for me" with a value."""

import ctypes
import logging
import sys
from pathlib import Path
from typing import Any

from localspec.engine import ggml, pinned
from localspec.engine.knobs import FirstCount, Knobs
from localspec.engine.llama.windows import most_cells
from localspec.engine.native import METAL_VARIABLE, lib, start
from localspec.errors import ConfigError
from localspec.gguf_header import Array, Header
from localspec.machine import physical_cores

log = logging.getLogger("localspec")

_SHORT_CONTEXT = 4096
EMBEDDING_CONTEXT = 8192  # a pass may hold a whole text, so its memory grows with the square of this
_FLOAT_CACHES = ("f32", "f16", "bf16")
_CACHE_BLOCK = 32  # values in a block of every quantised cache type
_NO_DEVICES = (ctypes.c_void_p * 1)()


def settle(knobs: Knobs, header: Header, name: str) -> Knobs:
    """The knobs that will be in force. Refuses those that this model or this build cannot take."""
    context = settled_context(knobs, header)
    if context > (longest := longest_context(header)):
        raise ConfigError(f"context_length must be at most {longest} for {name}, not {context}.")
    if knobs.cache_type_v not in _FLOAT_CACHES and not knobs.flash_attn:
        raise ConfigError(f"cache_type_v {knobs.cache_type_v} needs flash_attn. Turn that on, or use f16.")
    if knobs.cache_type_k not in _FLOAT_CACHES and any(size % _CACHE_BLOCK for size in _key_sizes(header)):
        raise ConfigError(  # without flash_attn, llama.cpp would abort
            f"cache_type_k {knobs.cache_type_k} needs a head size that is a multiple of {_CACHE_BLOCK}, "
            f"which {name} does not have. Use f16."
        )
    if len(knobs.tensor_split) > lib.llama_max_devices():
        raise ConfigError(f"tensor_split takes at most {lib.llama_max_devices()} numbers.")

    gpu_layers = knobs.gpu_layers
    if gpu_layers and not has_gpu():
        log.warning(
            "gpu_layers is %d, but llama.cpp has no GPU here, so %s runs on the CPU. %s",
            gpu_layers,
            name,
            _how_to_get_one(),
        )
        gpu_layers = 0
    chosen = {
        "gpu_layers": gpu_layers,
        "n_threads": knobs.n_threads or FirstCount(physical_cores()),
        "context_length": context,
        "n_ubatch": min(knobs.n_ubatch or 512, knobs.n_batch),
    }
    return knobs.model_copy(update=chosen)


def has_gpu() -> bool:
    """Ask before any model is loaded, or Metal stays hidden."""
    start(gpu=True)
    return bool(lib.llama_supports_gpu_offload())


def _how_to_get_one() -> str:
    if sys.platform == "darwin" and any(Path(lib._lib._name).parent.glob("*ggml-metal*")):
        return f"To use Metal after a model that did not, start with {METAL_VARIABLE}=1."
    options = "-DGGML_METAL=ON" if sys.platform == "darwin" else "-DGGML_VULKAN=ON or -DGGML_CUDA=ON"
    return (
        f"To build it for one, set CMAKE_ARGS to {options}, and run scripts/localspec or "
        f"`pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python=={pinned.VERSION}`."
    )


def _key_sizes(header: Header) -> list[int]:
    usual = header.count("embedding_length") // (header.count("attention.head_count") or sys.maxsize)
    return [header.count("attention.key_length") or usual, header.count("attention.key_length_swa")]


def frees_cells(knobs: Knobs) -> bool:
    """Whether cells behind a window are freed. llama.cpp's own attention sums them in the cache's order."""
    return knobs.flash_attn and not knobs.gpu_layers


def cache_bytes(knobs: Knobs, header: Header, context: int) -> int:
    """Of a full slot, from the widths of the key and value projections. Other layers count as nothing."""
    shapes = {tensor.name: tensor.shape for tensor in header.tensors if len(tensor.shape) == 2}
    blocks = [name.removesuffix("output.weight") for name in shapes if name.endswith(".attn_output.weight")]
    blocks.sort(key=lambda block: (len(block), block))
    window, values = header.count("attention.sliding_window"), 0.0
    short = min(context, most_cells(window, knobs.n_batch)) if window and frees_cells(knobs) else context
    cached = blocks[: len(blocks) - header.count("attention.shared_kv_layers")]
    for block, windowed in zip(cached, _windowed(header, len(blocks)), strict=False):
        cells = short if windowed else context
        if keys := shapes.get(f"{block}k.weight"):
            values += cells * (keys[1] + shapes.get(f"{block}v.weight", keys)[1]) / 2
        elif latent := shapes.get(f"{block}kv_a_mqa.weight"):  # keys and values in one
            values += cells * latent[1] / 2
        elif fused := shapes.get(f"{block}qkv.weight"):
            values += cells * (fused[1] - shapes[f"{block}output.weight"][0]) / 2
    sizes = (ggml.row_bytes(kind, _CACHE_BLOCK) or 0 for kind in (knobs.cache_type_k, knobs.cache_type_v))
    return int(values * sum(sizes) / _CACHE_BLOCK)


def _windowed(header: Header, layers: int) -> list[bool]:
    """Which layers have a window, if all layers attend and the file or its architecture says so."""
    pattern = header.setting(
        "attention.sliding_window_pattern", pinned.WINDOW_PERIODS.get(header.architecture)
    )
    if isinstance(pattern, Array) and len(pattern) == layers:
        return list(map(bool, pattern.read()))
    period = pattern if type(pattern) is int and pattern > 0 and header.count("block_count") == layers else 1
    return [layer % period < period - 1 for layer in range(layers)]


def trained_context(header: Header) -> int:
    return header.count("context_length") or _SHORT_CONTEXT


def settled_context(knobs: Knobs, header: Header) -> int:
    return knobs.context_length or min(trained_context(header), least_context(header))


def least_context(header: Header) -> int:
    """The least that we choose. Its cache takes the long rope factors, as that of any longer one does."""
    return max(_SHORT_CONTEXT, (_rope_switch(header) or 0) + pinned.CONTEXT_STEP)


def takes_long_rope(header: Header, cells: int) -> bool:
    """llama.cpp picks between two sets of rope factors by the size of the whole cache."""
    return cells + -cells % pinned.CONTEXT_STEP > (_rope_switch(header) or sys.maxsize)


def _rope_switch(header: Header) -> int | None:
    if not any(tensor.name.endswith("rope_factors_long.weight") for tensor in header.tensors):
        return None
    return header.count("rope.scaling.original_context_length") or trained_context(header)


def longest_context(header: Header) -> int:
    """A model with a table of positions, like GPT-2, has none past its training length."""
    has_table = any(tensor.name == "position_embd.weight" for tensor in header.tensors)
    return trained_context(header) if has_table else sys.maxsize


def why_rows_cannot_mix(knobs: Knobs, header: Header, slots: int) -> str | None:
    """None if a pass can hold several sequences, of requests or of a tree, without changing their bits."""
    if not knobs.flash_attn:
        return "flash_attn is off"
    context = settled_context(knobs, header)
    if takes_long_rope(header, context) != takes_long_rope(header, context * slots):
        return "a larger cache would switch its rope factors"
    return None


def model_params(knobs: Knobs, stock_kernels: bool, load_mtp: bool) -> Any:
    params = lib.llama_model_default_params()
    params.n_gpu_layers, params.load_mtp = knobs.gpu_layers, load_mtp
    params.load_mode = pinned.LLAMA_LOAD_MODE_MMAP_MLOCK if knobs.use_mlock else pinned.LLAMA_LOAD_MODE_MMAP
    params.lazy_mode = lib.LLAMA_LAZY_MODE_ON  # or a table of which each token needs one row is read whole
    params.split_mode = getattr(lib, f"LLAMA_SPLIT_MODE_{knobs.split_mode.upper()}")
    params.main_gpu = knobs.main_gpu
    params.use_extra_bufts = stock_kernels  # llama.cpp's own repacking, which our kernels cannot read
    if knobs.tensor_split:  # llama.cpp always reads one number for every possible device
        params.tensor_split = (ctypes.c_float * lib.llama_max_devices())(*knobs.tensor_split)
    if not knobs.gpu_layers:
        params.devices = ctypes.addressof(_NO_DEVICES)
    return params


def context_params(knobs: Knobs, max_rows: int, slots: int, branches: int) -> Any:
    params = lib.llama_context_default_params()
    params.n_ctx = knobs.context_length * slots
    params.n_batch, params.n_ubatch = knobs.n_batch, knobs.n_ubatch
    params.n_seq_max = slots + branches
    params.n_outputs_max = max(max_rows, slots + branches)
    params.n_threads = params.n_threads_batch = knobs.n_threads
    params.flash_attn_type = int(knobs.flash_attn)
    params.type_k, params.type_v = map(ggml.type_number, (knobs.cache_type_k, knobs.cache_type_v))
    params.rope_freq_base, params.rope_freq_scale = knobs.rope_freq_base, knobs.rope_freq_scale
    params.offload_kqv = knobs.offload_kqv
    params.op_offload = bool(knobs.gpu_layers)
    params.swa_full = True  # windows.py frees cells itself, and those that are never used take no memory
    params.kv_unified = True
    params.no_perf = True
    return params
