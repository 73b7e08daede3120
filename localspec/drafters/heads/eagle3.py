"""EAGLE-3: one decoder layer that reads the inputs of three of the target's layers."""

from pathlib import Path

import numpy as np

from localspec.drafters.heads.base import Head
from localspec.drafters.heads.nextn.head import NextnHead
from localspec.engine.header import read_header
from localspec.engine.heads.stored import stored_tensors
from localspec.engine.knobs import Knobs
from localspec.engine.model import LlamaModel
from localspec.engine.nextn import checks, eagle3_file
from localspec.engine.nextn.taps import LayerTap


def open_head(path: Path, target: LlamaModel, knobs: Knobs) -> Head:
    header = read_header(path)
    layers = eagle3_file.check(header, target.header)
    if d2t := stored_tensors(path).get("d2t"):  # llama.cpp writes logits to these places unchecked
        ids = d2t.data.view("<i8")
        if ids.min() < 0 or ids.max() >= target.n_vocab or len(np.unique(ids)) < len(ids):
            checks.damaged(header, "d2t does not hold distinct ids of the target's tokens")
    return NextnHead("eagle3", header, target, knobs, lambda: LayerTap(target, layers))
