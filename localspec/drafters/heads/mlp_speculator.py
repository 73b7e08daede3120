"""Drafts with an MLP speculator, whose stage n reads the last verified state and n + 1 tokens after it."""

from pathlib import Path

from localspec.drafters.heads.base import Head
from localspec.drafters.heads.on_ggml import GgmlHead, HeadDrafter
from localspec.engine.heads.mlp_speculator import MlpSpeculator
from localspec.engine.heads.network import Network
from localspec.engine.heads.stored import Floats
from localspec.engine.knobs import Knobs
from localspec.engine.model import LlamaModel


class MlpDrafter(HeadDrafter):
    def __init__(self, network: Network, speculator: MlpSpeculator) -> None:
        super().__init__(network)
        self._speculator, self.depth = speculator, speculator.depth
        self._nodes: dict[tuple[int, ...], Floats] = {}  # the state after each branch of this round

    def logits(self, tokens: list[int], pending: list[int]) -> Floats:
        state = self._state
        for stage, token in enumerate((tokens[-1], *pending)):
            branch = tuple(pending[:stage])
            if branch not in self._nodes:
                self._nodes[branch] = self._speculator.advance(stage, state, token)
            state = self._nodes[branch]
        return self._speculator.logits(len(pending), state)

    def _missing(self, pending: list[int]) -> int:
        return sum(tuple(pending[:stage]) not in self._nodes for stage in range(len(pending) + 1))

    def _forget_round(self) -> None:
        self._nodes.clear()


def open_head(path: Path, target: LlamaModel, knobs: Knobs) -> Head:
    return GgmlHead(path, "mlp_speculator", target, knobs, _drafters)


def _drafters(network: Network, slots: int) -> list[MlpDrafter]:
    speculator = MlpSpeculator(network)
    return [MlpDrafter(network, speculator) for _ in range(slots)]
