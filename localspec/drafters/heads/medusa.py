"""Drafts with Medusa heads. Each reads only the last verified state, so one serves a whole depth."""

from pathlib import Path

from localspec.drafters.heads.base import Head
from localspec.drafters.heads.on_ggml import GgmlHead, HeadDrafter
from localspec.engine.heads.medusa import Medusa
from localspec.engine.heads.network import Network
from localspec.engine.heads.stored import Floats
from localspec.engine.knobs import Knobs
from localspec.engine.model import LlamaModel


class MedusaDrafter(HeadDrafter):
    def __init__(self, network: Network, medusa: Medusa) -> None:
        super().__init__(network)
        self._medusa, self.depth = medusa, medusa.depth
        self._by_depth: dict[int, Floats] = {}

    def logits(self, tokens: list[int], pending: list[int]) -> Floats:
        depth = len(pending)
        if depth not in self._by_depth:
            self._by_depth[depth] = self._medusa.logits(depth, self._state)
        return self._by_depth[depth]

    def _missing(self, pending: list[int]) -> int:
        return 1

    def _forget_round(self) -> None:
        self._by_depth.clear()


def open_head(path: Path, target: LlamaModel, knobs: Knobs) -> Head:
    return GgmlHead(path, "medusa", target, knobs, _drafters)


def _drafters(network: Network, slots: int) -> list[MedusaDrafter]:
    medusa = Medusa(network)
    return [MedusaDrafter(network, medusa) for _ in range(slots)]
