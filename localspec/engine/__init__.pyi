from .ggml import row_bytes
from .heads.context import GraphKind, HeadContext
from .heads.graph import Graph, Tensor, aligned
from .heads.network import HEAD_FORMAT, MOST_LAYERS, Network, require_size
from .heads.stored import Floats, encode_rows, stored_tensors
from .heads.taps import FinalTap, LayerTap, NextnTap
from .isolation.engine_thread import (
    WAKE_SECONDS,
    begin_exit,
    end_if_exiting,
    is_engine_thread,
    later,
    meanwhile,
    on_engine_thread,
)
from .isolation.packed import watching
from .isolation.selftest import (
    DECLINED,
    GPU_DIFFERS,
    SELFTEST_ROWS,
    can_mix_rows,
    can_move_cache,
    can_roll_back,
    decoded_bits,
    why_not_exact,
)
from .isolation.stack import on_stack_of
from .isolation.trial import libraries, require_trial
from .isolation.watch import Watch
from .kernels.binding import NUMERICS, chosen_instruction_set, read_memory
from .kernels.logits import Ranked, exponentials, likeliest, logarithms, sums, total
from .kernels.overlap import Alongside
from .kernels.step_times import StepTimes
from .knobs import FirstCount, Knobs
from .llama.embedding_model import EmbeddingModel
from .llama.model import LlamaModel, require_model_trial
from .llama.model_file import ModelFile, graph_facts
from .llama.one_shape import SHAPE_ROWS
from .llama.params import (
    EMBEDDING_CONTEXT,
    cache_bytes,
    has_gpu,
    least_context,
    longest_context,
    settled_context,
    takes_long_rope,
    trained_context,
    why_rows_cannot_mix,
)
from .llama.probe import added_tokens, traits
from .llama.quantize import FILE_TYPES, file_type, quantize
from .llama.stock import StockLlama, unused_instructions
from .pinned import (
    ASSISTANT,
    LAST_OUTPUT,
    LAYER_INPUTS,
    LLAMA_MAX_LAYERS,
    LLAMA_MAX_SEQ,
    LLAMA_POOLING_TYPE_CLS,
    LLAMA_POOLING_TYPE_LAST,
    LLAMA_POOLING_TYPE_MEAN,
    LLAMA_POOLING_TYPE_RANK,
    MTP_LATENT,
    MTP_LAYERS,
    MTP_OUTPUT_STATES,
    MTP_SEVERAL,
    ROLL_BACK,
    WITHOUT_CACHE,
)
from .tokenizer.grammar_tokens import GrammarTokens, Spelling
from .tokenizer.standalone import Tokenizer
from .tokenizer.vocabulary import Vocabulary

__all__ = [
    "ASSISTANT", "DECLINED", "EMBEDDING_CONTEXT", "FILE_TYPES", "GPU_DIFFERS", "HEAD_FORMAT", "LAST_OUTPUT",
    "LAYER_INPUTS", "LLAMA_MAX_LAYERS", "LLAMA_MAX_SEQ", "LLAMA_POOLING_TYPE_CLS", "LLAMA_POOLING_TYPE_LAST",
    "LLAMA_POOLING_TYPE_MEAN", "LLAMA_POOLING_TYPE_RANK", "MOST_LAYERS", "MTP_LATENT", "MTP_LAYERS",
    "MTP_OUTPUT_STATES", "MTP_SEVERAL", "NUMERICS", "ROLL_BACK", "SELFTEST_ROWS", "SHAPE_ROWS",
    "WAKE_SECONDS", "WITHOUT_CACHE", "Alongside", "EmbeddingModel", "FinalTap", "FirstCount", "Floats",
    "GrammarTokens", "Graph", "GraphKind", "HeadContext", "Knobs", "LayerTap", "LlamaModel", "ModelFile",
    "Network", "NextnTap", "Ranked", "Spelling", "StepTimes", "StockLlama", "Tensor", "Tokenizer",
    "Vocabulary", "Watch", "added_tokens", "aligned", "begin_exit", "cache_bytes", "can_mix_rows",
    "can_move_cache", "can_roll_back", "chosen_instruction_set", "decoded_bits", "encode_rows",
    "end_if_exiting", "exponentials", "file_type", "graph_facts", "has_gpu", "is_engine_thread", "later",
    "least_context", "libraries", "likeliest", "logarithms", "longest_context", "meanwhile",
    "on_engine_thread", "on_stack_of", "quantize", "read_memory", "require_model_trial", "require_size",
    "require_trial", "row_bytes", "settled_context", "stored_tensors", "sums", "takes_long_rope", "total",
    "trained_context", "traits", "unused_instructions", "watching", "why_not_exact", "why_rows_cannot_mix",
]  # fmt: skip
