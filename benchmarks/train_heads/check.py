"""Measures each head's acceptance in localspec and compares it with the trainer's figure. Needs no torch.

`replies` writes the plain replies to the held-out prompts. `compare` exits with 1 unless every head passes.
"""

import argparse
import json
from pathlib import Path

import prompts

from localspec import Result, Runner

TARGET = "smollm2_135m:q8_0"
HEADS = ("medusa", "medusa_vllm", "mlp_speculator", "eagle", "eagle3")
TOLERANCE = 3.0  # points
FAR_ABOVE = 3.0  # times the untrained head's acceptance, which counts as 1% at least


def run(texts: list[str], speculative_config: dict, threads: int | None) -> list[Result]:
    with Runner(TARGET, speculative_config=speculative_config, n_threads=threads) as runner:
        return [
            runner.chat(
                [{"role": "user", "content": text}], temperature=0, max_tokens=prompts.HELD_OUT_TOKENS
            )
            for text in texts
        ]


def write_replies(path: Path, threads: int | None) -> None:
    texts = prompts.held_out()
    replies = [
        {
            "prompt": prompt,
            "prompt_tokens": result.stats.prompt_tokens,
            "token_ids": result.token_ids,
            "logits_digest": result.logits_digest,
        }
        for prompt, result in zip(texts, run(texts, {"method": "none"}, threads), strict=True)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(replies))


def measure(head: Path, length: int, plain: list[dict], threads: int | None) -> dict[str, int]:
    speculative_config = {"model": str(head), "adaptive": False, "num_speculative_tokens": length}
    results = run([reply["prompt"] for reply in plain], speculative_config, threads)
    for result, reply in zip(results, plain, strict=True):
        if (result.token_ids, result.logits_digest) != (reply["token_ids"], reply["logits_digest"]):
            raise SystemExit(f"With {head}, the reply to {reply['prompt']!r} differs from the plain one.")
    return {
        "accepted": sum(result.stats.spec_accept_token_num for result in results),
        "drafted": sum(result.stats.spec_draft_token_num for result in results),
    }


def percent(counts: dict[str, int]) -> float:
    return 100 * counts["accepted"] / counts["drafted"] if counts["drafted"] else 0.0


def compare(folder: Path, arguments: argparse.Namespace) -> bool:
    plain = json.loads((folder / "replies.json").read_text())
    for_untrained, threads = plain[: arguments.untrained_prompts], arguments.threads
    tokens = sum(len(reply["token_ids"]) for reply in plain)
    print(
        "| Head | Length | Trainer, % | localspec, % | Untrained, % | Accepted / drafted | Tokens | Passes |"
    )
    print("|---" * 8 + "|")
    passed = True
    for name in arguments.heads:
        figures = json.loads((folder / f"{name}.json").read_text())
        for length in arguments.lengths:
            expected = percent(figures[str(length)])
            counts = measure(folder / name, length, plain, threads)
            untrained = percent(measure(folder / "untrained" / name, length, for_untrained, threads))
            found = percent(counts)
            passes = abs(found - expected) <= TOLERANCE and found >= FAR_ABOVE * max(untrained, 1.0)
            passed &= passes
            print(
                f"| {name} | {length} | {expected:.1f} | {found:.1f} | {untrained:.1f} "
                f"| {counts['accepted']} / {counts['drafted']} | {tokens} | {'yes' if passes else 'NO'} |",
                flush=True,
            )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("replies", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=HEADS)
    parser.add_argument("--lengths", nargs="+", type=int, choices=(1, 2, 3), default=(1, 3))
    parser.add_argument("--untrained-prompts", type=int, help="give untrained heads only this many prompts")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if arguments.step == "replies":
        write_replies(folder / "replies.json", arguments.threads)
    elif not compare(folder, arguments):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
