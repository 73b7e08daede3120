"""Converts an MLP speculator, in the layout that IBM publishes and vLLM reads."""

from pathlib import Path

from localspec.engine.heads.weights import FORMAT, MOST_LAYERS
from localspec.models.heads.checkpoint import HeadCheckpoint
from localspec.models.heads.conversion import Conversion

__all__ = ["FORMAT", "convert"]


def convert(checkpoint: HeadCheckpoint, target: Path, out: Path) -> None:
    config = checkpoint.config
    keys = {key.removeprefix("speculator."): key for key in checkpoint.shapes}
    work = Conversion(checkpoint, target, keys, coarse_outputs=True)
    inner, width = work.matrix_shape("proj.0.weight")
    work.require_width(width)
    tied = bool(config.get("tie_weights"))
    # The number of stages sets the mixing weights, and a tied checkpoint's tensors do not show it.
    counted = None if tied else work.numbered(r"proj\.#\.weight", "stages")
    stages = work.setting(config, "n_predict", counted, most=MOST_LAYERS)

    def source(part: str, stage: int) -> str:
        """Of tied tensors, a checkpoint may hold all the copies or any one."""
        copies = range(stage, stages if tied and (stage or part != "proj") else stage)
        return next((f"{part}.{n}" for n in copies if f"{part}.{n}.weight" in work.shapes), f"{part}.{stage}")

    for stage in range(min(stages, 2) if tied else stages):
        work.layer(source("proj", stage), f"blk.{stage}.proj", inner, inner if stage else width)
        if not (tied and stage):
            work.embeddings(f"{source('emb', stage)}.weight", f"blk.{stage}.token_embd", inner)
            work.layer(source("ln", stage), f"blk.{stage}.norm", inner)
            work.output(f"{source('head', stage)}.weight", f"blk.{stage}.output", inner)
    if tied:
        work.ignore(r"(proj|emb|ln|head)\.\d+\.(weight|bias)")
    metadata = {
        "block_count": stages,
        "inner_length": inner,
        "tie_weights": tied,
        "scale_input": bool(config.get("scale_input")),
    }
    work.write(out, "mlp_speculator", metadata)
