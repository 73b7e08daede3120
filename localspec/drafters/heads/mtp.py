"""Multi-token prediction: layers inside the target's file, the same split off, or Gemma 4's assistant."""

from pathlib import Path

from localspec.drafters.heads.base import Head
from localspec.drafters.heads.nextn.head import NextnHead
from localspec.engine.header import read_header
from localspec.engine.knobs import Knobs
from localspec.engine.model import LlamaModel
from localspec.engine.nextn import mtp_file
from localspec.engine.nextn.support import ASSISTANT
from localspec.engine.nextn.taps import NextnTap
from localspec.errors import EngineError


def open_head(path: Path, target: LlamaModel, knobs: Knobs) -> Head:
    header = read_header(path)
    if header.shards[0].samefile(target.path):
        header = target.header
    heads = mtp_file.check(header, target.header)
    if header is target.header and not target.load_mtp:
        raise EngineError(f"{target.path.name} was loaded without its MTP layers.")
    every_row = header.architecture != ASSISTANT
    return NextnHead("mtp", header, target, knobs, lambda: NextnTap(target, every_row=every_row), heads)
