"""Trains heads on FOLDER/data, resuming after the last finished epoch.

Writes each head to FOLDER/NAME, its initial weights to FOLDER/untrained/NAME and its acceptance on the
held-out replies to FOLDER/NAME.json.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from eagle import Eagle, Eagle3
from flat import Medusa, MlpSpeculator
from head import Checkpoint, Head, Target
from safetensors.torch import save_file
from simulate import acceptance
from store import save
from torch import Tensor

METHODS = {"medusa": Medusa, "mlp_speculator": MlpSpeculator, "eagle": Eagle, "eagle3": Eagle3}
LEARNING_RATE, WARM_UP_STEPS = 1.2e-3, 20
TEMPERATURE = 0.6  # of the target's distribution: only the likeliest token is ever accepted
DECAY_WITH_DEPTH = 0.6


def read_target(data: Path, samples: list[dict]) -> Target:
    seen = torch.cat([sample["ids"][sample["prompt"] :] for sample in samples]).unique()
    squares = [sample["states"][sample["prompt"] :].square().mean(0) for sample in samples]
    return Target(**torch.load(data / "target.pt"), seen=seen, magnitudes=torch.stack(squares).mean(0).sqrt())


def loss(head: Head, sample: dict, matrix: Tensor) -> Tensor:
    """Cross-entropy with the target over the seen tokens, plus the distance from the target's state.

    The distance keeps the logits of all other tokens in their place.
    """
    ids, prompt = sample["ids"], sample["prompt"]
    wanted = sample["states"][prompt:, -head.target.width :]
    chances = (wanted @ matrix.T / TEMPERATURE).softmax(-1)
    carried, total = head.begin(ids, sample["states"], prompt - 1), 0.0
    for depth in range(min(head.trained_depth, len(wanted))):
        carried, output = head.step(depth, carried, ids[prompt:].roll(-depth))
        output = output[: len(wanted) - depth]  # the last rows have run past the reply
        error = F.cross_entropy(output @ matrix.T, chances[depth:]) + F.smooth_l1_loss(output, wanted[depth:])
        total = total + DECAY_WITH_DEPTH**depth * error
    return total


def run_epoch(head: Head, optimizer, samples: list[dict], epoch: int, epochs: int) -> float:
    matrix, total = head.target.embeddings[head.target.seen], 0.0
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(epoch))
    for step, index in enumerate(order, epoch * len(samples)):
        share = min((step + 1) / WARM_UP_STEPS, 1 - step / (epochs * len(samples)))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * share
        optimizer.zero_grad()
        error = loss(head, samples[index], matrix)
        error.backward()
        optimizer.step()
        total += error.item()
    return total / len(samples)


def write(checkpoint: Checkpoint, folder: Path) -> None:
    folder = folder / checkpoint.name
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        name: tensor.half() if tensor.is_floating_point() else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    save_file(tensors, folder / checkpoint.file, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(checkpoint.config, indent=2))


def train(method: str, target: Target, samples: list[dict], arguments: argparse.Namespace) -> None:
    folder, epochs = arguments.folder, arguments.epochs or METHODS[method].epochs
    torch.manual_seed(0)
    head = METHODS[method](target)
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    progress, done = folder / "data" / f"{method}.pt", 0
    if progress.exists():
        weights, moments, done = torch.load(progress)
        head.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    else:
        for checkpoint in torch.no_grad()(head.checkpoints)():
            write(checkpoint, folder / "untrained")

    for epoch in range(done, epochs):
        error = run_epoch(head, optimizer, samples, epoch, epochs)
        save((head.state_dict(), optimizer.state_dict(), epoch + 1), progress)
        print(f"{method}: epoch {epoch + 1} of {epochs}, loss {error:.2f}", flush=True)
        if arguments.once and epoch + 1 < epochs:
            return

    held_out = torch.load(folder / "data" / "held_out.pt")
    for checkpoint in torch.no_grad()(head.checkpoints)():
        write(checkpoint, folder)
        counts = acceptance(head, held_out, checkpoint.vocabulary)
        (folder / f"{checkpoint.name}.json").write_text(json.dumps(counts))
        print(f"{checkpoint.name}: by draft length, {counts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--epochs", type=int, help="default: 2 for Medusa, otherwise 1")
    parser.add_argument("--once", action="store_true", help="stop after one epoch of each method")
    arguments = parser.parse_args()
    data = arguments.folder / "data"
    if not (data / "held_out.pt").exists():
        parser.error(f"{data} has no held-out states. Run `check.py replies`, then data.py.")
    torch.set_flush_denormal(True)
    samples = [sample for path in sorted(data.glob("training-*.pt")) for sample in torch.load(path)]
    target = read_target(data, samples)
    for method in arguments.methods:
        train(method, target, samples, arguments)


if __name__ == "__main__":
    main()
