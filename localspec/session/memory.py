"""The one estimate of what loading adds to the process, once every cache is full."""

from typing import NamedTuple

from localspec.cache.checkpoints import room_for
from localspec.engine import Knobs, cache_bytes
from localspec.gguf_header import Array, Header

AGENT_CONTEXT, LONG_CONTEXT = 32768, 65536  # an agent's first prompt fits the one, and a long task the other
_CONTEXT_STEP = 4096

_TOKENIZER_ENTRY = 200  # bytes for each token and each merge, in llama.cpp's tables and ours
_CELL = 64  # bytes of llama.cpp's record of a cached token
_LOGIT_ROWS = 32  # those of a pass with drafts, and their copies
_PROMPT_ROWS = 128  # in a pass of a dense model
_FIXED = 12 << 20  # graphs, and code that is first used


class Memory(NamedTuple):
    """In bytes. The system can page the weights if they are left mapped, but never the rest."""

    weights: int = 0
    caches: int = 0
    working: int = 0

    @property
    def total(self) -> int:
        return sum(self)

    def plus(self, other: "Memory") -> "Memory":
        return Memory(*map(sum, zip(self, other, strict=True)))

    def describe(self) -> dict[str, int]:
        return {f"{name}_bytes": size for name, size in {**self._asdict(), "total": self.total}.items()}

    def __str__(self) -> str:
        return f"{gigabytes(self.total)}, of which {gigabytes(self.caches)} only as the context fills"


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"


def of_model(
    header: Header, knobs: Knobs, context: int, slots: int, rows: int = 0, snapshots: int = 0
) -> Memory:
    """A target, a draft model or a head, with `slots` contexts. `rows`: of a pass, if not the usual."""
    metadata, cells = header.metadata, context * slots

    def length(key: str) -> int:
        value = metadata.get(f"tokenizer.ggml.{key}")
        return len(value) if isinstance(value, Array) else 0

    shapes = [(tensor.name, tensor.shape) for tensor in header.tensors if len(tensor.shape) > 1]
    inner = max((shape[0] for name, shape in shapes if ".ffn_down" in name), default=0)
    experts = min(header.count("expert_used_count"), header.count("expert_count"))
    rows = rows or min(knobs.n_ubatch or 512, knobs.n_batch, 512 if experts else _PROMPT_ROWS)
    # Floats that a row holds at once, and its row of the attention mask.
    row = 4 * max(experts, 1) * (3 * inner + 4 * header.count("embedding_length")) + 4 * cells
    tokenizer = _TOKENIZER_ENTRY * (length("tokens") + length("merges"))
    recurrent_layers = sum(name.endswith(".ssm_conv1d.weight") for name, _ in shapes)
    state = (
        4
        * header.count("ssm.inner_size")
        * (header.count("ssm.state_size") + header.count("ssm.conv_kernel"))
    )
    state *= recurrent_layers
    states = 1 + snapshots + room_for(state)
    return Memory(
        weights=header.weight_bytes - header.table_bytes,  # those stay in their file
        caches=slots * cache_bytes(knobs, header, context) + states * state,
        working=_FIXED + tokenizer + cells * _CELL + rows * row + 4 * _LOGIT_ROWS * length("tokens"),
    )


def contexts(most: int, least: int) -> list[int]:
    """Those to try, the longest first."""
    found = [most]
    while found[-1] > least:
        found.append(max(found[-1] * 7 // 8 // _CONTEXT_STEP * _CONTEXT_STEP, least))
    return found


def shapes_for_agents(own: int, least: int, slots: int, fewest_slots: int) -> list[tuple[int, int, float]]:
    """Contexts and slots to try, the best first, each with the share of the room that it may take.

    A prompt that does not fit fails, while a request without a slot only waits. So slots go first.
    """
    long, wanted = (max(min(own, context), least) for context in (LONG_CONTEXT, AGENT_CONTEXT))
    shapes = [(long, slots, 0.5), *((wanted, count, 1.0) for count in range(slots, fewest_slots, -1))]
    return shapes + [(context, fewest_slots, 1.0) for context in contexts(wanted, least)]
