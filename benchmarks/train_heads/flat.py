"""The heads without attention: Medusa and the MLP speculator."""

import math

import torch.nn.functional as F
from head import DEPTH, Checkpoint, Head, Target, balanced, identity
from torch import Tensor, nn


class Medusa(Head):
    """One residual block and one output matrix for each depth. None of them sees a token."""

    epochs = 2

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        magnitudes = target.magnitudes[-target.width :]
        self.blocks = nn.ModuleList(balanced(magnitudes, target.width, bias=True) for _ in range(DEPTH))
        self.outputs = nn.ModuleList(identity(target.width) for _ in range(DEPTH))

    def step(self, depth: int, carried: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return carried, self.outputs[depth](carried + F.silu(self.blocks[depth](carried)))

    def checkpoints(self) -> list[Checkpoint]:
        target = self.target
        original, vllm = {}, {"token_map": target.seen}
        for depth, (block, output) in enumerate(zip(self.blocks, self.outputs, strict=True)):
            for part in ("weight", "bias"):
                original[f"{depth}.0.linear.{part}"] = getattr(block, part)
                vllm[f"blocks.{depth}.layers.0.{part}"] = getattr(block, part)
            original[f"{depth}.1.weight"] = target.embeddings @ output.weight
            vllm[f"lm_heads.{depth}.weight"] = target.embeddings[target.seen] @ output.weight
        original_config = {
            "base_model_name_or_path": target.config["_name_or_path"],
            "medusa_num_heads": DEPTH,
            "medusa_num_layers": 1,
        }
        vllm_config = {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "hidden_size": target.width,
            "vocab_size": len(target.embeddings),
            "truncated_vocab_size": len(target.seen),
            "num_heads": DEPTH,
            "num_hidden_layers": 1,
            "medusa_fc_bias": True,
        }
        return [
            Checkpoint("medusa", original_config, original, file="medusa_lm_head.safetensors"),
            Checkpoint("medusa_vllm", vllm_config, vllm, target.seen),
        ]


class MlpSpeculator(Head):
    """The variant with tied weights and a scaled input. Only the first step has a projection of its own."""

    INNER = 768
    EPSILON = 1e-6

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.state_weight = 0.5 ** (0.5 / DEPTH)
        self.token_weight = math.sqrt((1 - self.state_weight**2) * self.INNER / 2)
        self.first = nn.Linear(target.width, self.INNER, bias=False)
        self.later = nn.Linear(self.INNER, self.INNER, bias=False)
        self.embed = nn.Linear(target.width, self.INNER, bias=False)
        self.norm = nn.LayerNorm(self.INNER)  # for its weight and bias: this architecture subtracts no mean
        self.output = nn.Linear(self.INNER, target.width, bias=False)

    def step(self, depth: int, carried: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        if depth:
            state = self.later(carried)
        else:
            state = self.first(F.rms_norm(carried, [self.target.width], eps=self.EPSILON) / math.sqrt(2))
        mixed = self.state_weight * state + self.token_weight * self.embed(self.target.embeddings[tokens])
        carried = F.gelu(F.rms_norm(mixed, [self.INNER], self.norm.weight, self.EPSILON) + self.norm.bias)
        return carried, self.output(carried)

    def checkpoints(self) -> list[Checkpoint]:
        embeddings = self.target.embeddings
        tensors = {
            "speculator.emb.0.weight": self.embed(embeddings),
            "speculator.proj.0.weight": self.first.weight,
            "speculator.proj.1.weight": self.later.weight,
            "speculator.ln.0.weight": self.norm.weight,
            "speculator.ln.0.bias": self.norm.bias,
            "speculator.head.0.weight": embeddings @ self.output.weight,
        }
        config = {
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "model_type": "mlp_speculator",
            "vocab_size": len(embeddings),
            "emb_dim": self.target.width,
            "inner_dim": self.INNER,
            "n_predict": DEPTH,
            "top_k_tokens_per_head": [1] * DEPTH,
            "n_candidates": 1,
            "tie_weights": True,
            "scale_input": True,
        }
        return [Checkpoint("mlp_speculator", config, tensors)]
