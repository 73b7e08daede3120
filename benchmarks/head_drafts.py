"""Compares a head's drafts, token by token, with those of implementations that are not ours.

Small Qwen3.5 models with random weights, and one from train_heads/qwen35.py, run beside llama-server.
A small Gemma 4 and its assistant run beside transformers.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

from localspec import Runner
from localspec.engine import Tokenizer
from localspec.heads.on_llama import FeedbackDrafter

HERE, DEPTH, TOKENS = Path(__file__).parent, 3, 24
_GUESS = re.compile(r"draft candidate +0, pos +\d+: +(\d+) ")


def phrases(count, length):
    rng = random.Random(0)
    return [
        ("".join(rng.sample("bcdfgjklmpqvxyz", rng.randint(4, 10))) * length)[:length] for _ in range(count)
    ]


def of_llama_server(program, target, prompts):
    """For each prompt: the reply's tokens, and every drafted token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} -v -np 1 -c 2048 -t 1 --spec-type draft-mtp --spec-draft-n-max {DEPTH}"
    command = [program, "-m", target, *flags.split(), "--spec-draft-p-min", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.1)
            for prompt in prompts:
                start = Path(log.name).stat().st_size
                body = {"prompt": prompt, "n_predict": TOKENS, "temperature": 0, "cache_prompt": False}
                body |= {"return_tokens": True}
                with urllib.request.urlopen(
                    f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()
                ) as reply:
                    tokens = json.load(reply)["tokens"]
                time.sleep(0.1)  # its log has a thread of its own
                text = Path(log.name).read_bytes()[start:].decode(errors="replace")
                yield tokens, [int(token) for token in _GUESS.findall(text)]
        finally:
            server.kill()


def of_transformers(python, target, head, prompts):
    """Only the first round: in later ones its assistant also attends to a rejected token."""
    with closing(Tokenizer(target)) as tokenizer:
        given = json.dumps([tokenizer.split(prompt).tolist() for prompt in prompts]).encode()
    command = [python, HERE / "train_heads" / "gemma4.py", target, head, str(DEPTH), str(DEPTH + 2)]
    for line in subprocess.check_output(command, input=given).splitlines():
        tokens, drafted = json.loads(line)
        yield tokens[:1], drafted[:DEPTH]


def ours(target, head, prompts):
    config = {"method": "mtp", "hybrid": "rollback", "adaptive": False, "num_speculative_tokens": DEPTH}
    config |= {"model": str(head)} if head else {}
    step, drafted = FeedbackDrafter.guess, []

    def recorded(*arguments):
        guess = step(*arguments)
        drafted.append(guess and guess.token)
        return guess

    with (
        Runner(target, speculative_config=config) as runner,
        patch.object(FeedbackDrafter, "guess", recorded),
    ):
        for prompt in prompts:
            drafted.clear()
            yield (
                runner.generate(prompt, max_tokens=TOKENS, temperature=0),
                list(drafted),
            )


def compare(target, head, prompts, theirs):
    same = total = accepted = drafted = 0
    for (tokens, wanted), (result, found) in zip(
        list(theirs), list(ours(target, head, prompts)), strict=True
    ):
        accepted += result.stats.spec_accept_token_num
        drafted += result.stats.spec_draft_token_num
        if tokens == result.token_ids[: len(tokens)]:  # otherwise a near tie has parted the replies
            agree = [a == b for a, b in zip(wanted if head else wanted[:-DEPTH], found, strict=False)]
            same, total = same + sum(agree), total + len(agree)
    print(f"{target.name}: {same} of {total} drafted tokens are equal; {accepted} of {drafted} were accepted")
    return same > 0.9 * total


def comparisons(given, folder):
    sys.path[:0] = [str(HERE.parent / name) for name in ("tests", "tests/heads")]
    import nextn_models as models
    from tiny import FIRST_BYTE, write_model

    files = []
    for kind in ("qwen35", "qwen35moe"):
        keys, tensors = models.qwen35_with_mtp(kind)
        for name in ("output_norm", "blk.2.nextn.shared_head_norm"):
            tensors[f"{name}.weight"][:] = (
                4  # then it is the same whether states are taken before or after it
            )
        tensors["output.weight"][FIRST_BYTE + 128 : FIRST_BYTE + 256] = 0  # so that replies are text
        files.append(models.write_gguf(folder / f"{kind}.gguf", kind, keys, tensors))
    # llama-server gives its head one more row, at the start, so random weights need a long prompt to agree.
    for path, prompts in (*((file, phrases(8, 1500)) for file in files), (given.trained, phrases(12, 14))):
        yield compare(path, None, prompts, of_llama_server(given.llama_server, path, prompts))
    gemma = write_model(folder / "gemma4.gguf", "gemma4", window=models.WINDOW, **models.SMALL)
    head = models.write_gguf(folder / "head.gguf", "gemma4-assistant", *models.assistant())
    prompts = phrases(100, models.WINDOW - 1)  # transformers lets the assistant see a little past the window
    yield compare(gemma, head, prompts, of_transformers(given.torch, gemma, head, prompts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trained", type=Path)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--torch", required=True, help="a Python with torch, transformers and gguf")
    with tempfile.TemporaryDirectory() as folder:
        agreed = list(comparisons(parser.parse_args(), Path(folder)))
    sys.exit(not all(agreed))
