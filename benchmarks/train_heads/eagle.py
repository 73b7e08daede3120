"""EAGLE and EAGLE-3: one Llama layer over pairs of a hidden state and the token after it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from head import Checkpoint, Head, Target, balanced, identity
from torch import Tensor, nn

FEED_FORWARD = 768


@dataclass
class Drafts:
    """Each row attends to the real pairs up to its own, and to the pairs that it has drafted itself."""

    hidden: Tensor
    rows: Tensor
    real: tuple[Tensor, Tensor]  # keys and values, as (head, row, column)
    drafted: list[tuple[Tensor, Tensor]]  # for each step after the first


class OneLayer(Head):
    trained_depth = 2
    LAYER: str  # the prefix of the layer's tensors

    def __init__(self, target: Target, attention_inputs: int) -> None:
        super().__init__(target)
        config, width = target.config, target.width
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.theta, self.epsilon = config["rope_parameters"]["rope_theta"], config["rms_norm_eps"]
        self.head_size = width // self.heads
        self.q_proj = nn.Linear(attention_inputs, width, bias=False)
        self.k_proj = nn.Linear(attention_inputs, self.kv_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(attention_inputs, self.kv_heads * self.head_size, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.post_attention_layernorm = nn.RMSNorm(width, self.epsilon)
        self.gate_proj = nn.Linear(width, FEED_FORWARD, bias=False)
        self.up_proj = nn.Linear(width, FEED_FORWARD, bias=False)
        self.down_proj = nn.Linear(FEED_FORWARD, width, bias=False)

    def read(self, states: Tensor) -> Tensor:
        """The hidden state that the target's states stand for."""
        raise NotImplementedError

    def pair(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and the input of attention."""
        raise NotImplementedError

    def finish(self, hidden: Tensor) -> Tensor:
        return hidden

    def begin(self, ids: Tensor, states: Tensor, first: int) -> Drafts:
        hidden, rows = self.read(states), torch.arange(len(states))
        _, prompt = self.pair(hidden[:first], ids[1 : first + 1])
        return Drafts(hidden[first:], rows[first:], self._keys_and_values(prompt, rows[:first]), [])

    def step(self, depth: int, carried: Drafts, tokens: Tensor) -> tuple[Drafts, Tensor]:
        rows, real, drafted = carried.rows, carried.real, carried.drafted
        hidden, inputs = self.pair(carried.hidden, tokens)
        new = self._keys_and_values(inputs, rows + depth)
        if depth:
            drafted = [*drafted, new]
        else:
            real = tuple(torch.cat(both, 1) for both in zip(real, new, strict=True))

        queries = self._rotate(self._split(self.q_proj(inputs)), rows + depth) / self.head_size**0.5
        count = real[0].shape[1]
        scores = (queries @ real[0].mT).masked_fill(torch.arange(count) > rows[:, None], -torch.inf)
        own_scores = [(queries * keys).sum(-1, keepdim=True) for keys, _ in drafted]
        weights = torch.cat([scores, *own_scores], -1).softmax(-1)
        attended = weights[..., :count] @ real[1]
        for at, (_, values) in enumerate(drafted, count):
            attended = attended + weights[..., at, None] * values

        hidden = hidden + self.o_proj(attended.transpose(0, 1).flatten(1))
        normed = self.post_attention_layernorm(hidden)
        hidden = hidden + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))
        return Drafts(hidden, rows, real, drafted), self.finish(hidden)

    def _split(self, projected: Tensor) -> Tensor:
        return projected.unflatten(1, (-1, self.head_size)).transpose(0, 1)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        half = self.head_size // 2
        angles = positions[:, None] * self.theta ** (-torch.arange(half) / half)
        low, high = heads.split(half, -1)
        return torch.cat(
            [low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1
        )

    def _keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys = self._rotate(self._split(self.k_proj(inputs)), positions)
        values, group = self._split(self.v_proj(inputs)), self.heads // self.kv_heads
        return keys.repeat_interleave(group, 0), values.repeat_interleave(group, 0)

    def _layer_tensors(self, *norms: str) -> dict[str, Tensor]:
        names = [f"self_attn.{part}_proj" for part in "qkvo"]
        names += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "post_attention_layernorm", *norms]
        return {f"{self.LAYER}.{name}.weight": getattr(self, name.split(".")[-1]).weight for name in names}

    def _config(self) -> dict:
        kept = (
            "architectures", "model_type", "vocab_size", "hidden_size", "hidden_act", "num_attention_heads",
            "num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "bos_token_id", "eos_token_id",
        )  # fmt: skip
        return {name: self.target.config[name] for name in kept} | {
            "num_hidden_layers": 1,
            "intermediate_size": FEED_FORWARD,
            "rope_theta": self.theta,
            "tie_word_embeddings": False,
            "torch_dtype": "float16",
        }


class Eagle(OneLayer):
    """Predicts the target's next final state. No norm comes before attention or after the layer."""

    LAYER = "layers.0"

    def __init__(self, target: Target) -> None:
        super().__init__(target, target.width)
        of_tokens = target.embeddings[target.seen].square().mean(0).sqrt()
        self.fc = balanced(
            torch.cat([of_tokens, target.magnitudes[-target.width :]]), target.width, bias=True
        )

    def read(self, states: Tensor) -> Tensor:
        return states[:, -self.target.width :]

    def pair(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        fused = self.fc(torch.cat([self.target.embeddings[tokens], hidden], -1))
        return fused, fused

    def checkpoints(self) -> list[Checkpoint]:
        tensors = self._layer_tensors() | {
            "embed_tokens.weight": self.target.embeddings,
            "fc.weight": self.fc.weight,
            "fc.bias": self.fc.bias,
        }
        return [Checkpoint("eagle", self._config(), tensors)]


class Eagle3(OneLayer):
    """Reads three of the target's layers, and has an output matrix of its own over a smaller vocabulary."""

    LAYER = "midlayer"

    def __init__(self, target: Target) -> None:
        super().__init__(target, 2 * target.width)
        self.fc = balanced(target.magnitudes[: -target.width], target.width)
        self.input_layernorm = nn.RMSNorm(target.width, self.epsilon)
        self.hidden_norm = nn.RMSNorm(target.width, self.epsilon)
        self.norm = nn.RMSNorm(target.width, self.epsilon)
        self.output = identity(target.width)

    def read(self, states: Tensor) -> Tensor:
        return self.fc(states[:, : -self.target.width])

    def pair(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.input_layernorm(self.target.embeddings[tokens])
        return hidden, torch.cat([embedded, self.hidden_norm(hidden)], -1)

    def finish(self, hidden: Tensor) -> Tensor:
        return self.output(self.norm(hidden))

    def checkpoints(self) -> list[Checkpoint]:
        seen, embeddings = self.target.seen, self.target.embeddings
        tensors = self._layer_tensors("input_layernorm", "hidden_norm") | {
            "fc.weight": self.fc.weight,
            "norm.weight": self.norm.weight,
            "lm_head.weight": embeddings[seen] @ self.output.weight,
            "d2t": seen - torch.arange(len(seen)),
            "t2d": torch.isin(torch.arange(len(embeddings)), seen),
        }
        return [Checkpoint("eagle3", self._config() | {"draft_vocab_size": len(seen)}, tensors, seen)]
