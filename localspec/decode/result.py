"""What a request gives back."""

from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass
class Stats:
    """Counts and times of one request. An end token counts as a completion token."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt: reused from an earlier request
    completion_tokens: int = 0
    spec_verify_ct: int = 0  # target passes after the first token; 0 when there is no drafter
    spec_draft_token_num: int = 0
    spec_accept_token_num: int = 0
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0  # up to the first token, a drafter's reading included
    decode_seconds: float = 0.0  # from the first token to the last, without time spent waiting for the reader
    e2e_latency: float = 0.0  # from the call to the last token, with any wait in the queue

    @property
    def spec_accept_rate(self) -> float:
        """The share of drafted tokens that were accepted."""
        return self.spec_accept_token_num / self.spec_draft_token_num if self.spec_draft_token_num else 0.0

    @property
    def spec_accept_length(self) -> float:
        """Tokens per target pass, the target's own token included. Plain decoding has 1."""
        return (self.completion_tokens - 1) / self.spec_verify_ct if self.spec_verify_ct else 1.0

    def to_dict(self) -> dict[str, Any]:
        rates = {"spec_accept_rate": self.spec_accept_rate, "spec_accept_length": self.spec_accept_length}
        return asdict(self) | rates


@dataclass(frozen=True)
class Logprob:
    """The target's log-probability of a token, before penalties, temperature and filters."""

    token_id: int
    text: str
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position
    piece: bytes = b""  # the token's bytes; `text` has U+FFFD for part of a character

    def to_dict(self) -> dict[str, Any]:
        entries = self, *self.top
        own, *top = ({"token_id": e.token_id, "text": e.text, "logprob": e.logprob} for e in entries)
        return {**own, "top": top}


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text; incomplete only in the last call of a reply that ends with "length"


@dataclass(frozen=True)
class ToolCallDelta:
    """More of the call at `index`. Its first delta has the id and the name."""

    index: int
    id: str | None
    name: str | None
    arguments: str


class Promise(NamedTuple):
    """What holds of a model's logits. `Result` has the same fields."""

    exact: bool
    numerics: int
    portable: bool


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    exact: bool  # whether the logits are promised to be the same with and without speculation
    logits_digest: str  # a hash of the target's logits at every emitted position
    stats: Stats
    logprobs: list[Logprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_text: str | None = None  # the entry of `stop` that ended the reply, if one did
    _: KW_ONLY
    numerics: int  # changes whenever a release changes the bits
    portable: bool  # whether the same file, settings and `numerics` give these bits on any CPU

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        names = ("text", "token_ids", "finish_reason", "exact", "numerics", "portable", "logits_digest")
        fields = {name: getattr(self, name) for name in names} | {"stats": self.stats.to_dict()}
        if self.logprobs is not None:
            fields["logprobs"] = [entry.to_dict() for entry in self.logprobs]
        if self.reasoning:
            fields["reasoning"] = self.reasoning
        if self.tool_calls:
            fields["tool_calls"] = [asdict(call) for call in self.tool_calls]
        return fields


@dataclass(frozen=True)
class Chunk:
    """One token of a stream, with the text that it completes. The last chunk carries the result."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    result: Result | None = None
    drafter: str | None = None  # the method that guessed the token, if one did
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The vectors of some texts, in their order."""

    vectors: "NDArray[np.float32]"  # (texts, dimensions); each row has length 1
    prompt_tokens: int  # of all the texts
