"""What the heads share.

Row t of a sample has the target's states at token t. Step d of that row is fed token t + 1 + d and predicts
token t + 2 + d. A head steps all rows of a reply at once.

A few thousand tokens cannot train a matrix with a row for each token. So every such matrix is the target's
embeddings times a small learned map, multiplied out when saved, and a step's logits are its output times
the embeddings.
"""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.utils import parametrize

DEPTH = 3


@dataclass
class Target:
    config: dict
    embeddings: Tensor  # SmolLM2's output matrix too
    seen: Tensor  # the ids of the tokens in the training replies, ascending
    magnitudes: Tensor  # the root mean square of each column of the states

    @property
    def width(self) -> int:
        return self.embeddings.shape[1]


@dataclass
class Checkpoint:
    name: str
    config: dict
    tensors: dict[str, Tensor]
    vocabulary: Tensor | None = None  # the tokens it can guess, if not all
    file: str = "model.safetensors"


class Head(nn.Module):
    trained_depth = DEPTH
    epochs = 1

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def begin(self, ids: Tensor, states: Tensor, first: int) -> Tensor:
        """What the first step carries in, for the rows from `first` on."""
        return states[first:, -self.target.width :]

    def step(self, depth: int, carried, tokens: Tensor) -> tuple[object, Tensor]:
        """What the next step carries in, and this step's output."""
        raise NotImplementedError

    def checkpoints(self) -> list[Checkpoint]:
        raise NotImplementedError


class _Divide(nn.Module):
    def __init__(self, magnitudes: Tensor) -> None:
        super().__init__()
        self.magnitudes = magnitudes

    def forward(self, weight: Tensor) -> Tensor:
        return weight / self.magnitudes


def balanced(magnitudes: Tensor, outputs: int, bias: bool = False) -> nn.Linear:
    """A linear layer that learns as if its inputs were of size one. The target's differ widely."""
    layer = nn.Linear(len(magnitudes), outputs, bias=bias)
    return parametrize.register_parametrization(layer, "weight", _Divide(magnitudes))


def identity(width: int) -> nn.Linear:
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer
