"""Compares a head's drafts, token by token, with those of llama.cpp's own speculative code.

Without a model, it writes a small Gemma 4 and its assistant, and a Qwen3.5 of each kind, with random weights.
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
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from localspec import Runner
from localspec.heads.on_llama import FeedbackDrafter

DEPTH, TOKENS, PROMPTS = 3, 24, 12
_GUESS = re.compile(r"draft candidate +0, pos +\d+: +(\d+) ")


def prompts():
    rng = random.Random(0)
    return [("".join(rng.sample("bcdfgjklmpqvxyz", rng.randint(4, 10))) * 4)[:14] for _ in range(PROMPTS)]


def theirs(program, target, head):
    """For each prompt: the reply's tokens, and every drafted token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} -v -np 1 -c 256 -t 1 --spec-type draft-mtp --spec-draft-n-max {DEPTH}"
    command = [program, "-m", target, *flags.split(), "--spec-draft-p-min", "0", *["-md", head] * bool(head)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.1)
            for prompt in prompts():
                start = Path(log.name).stat().st_size
                body = {"prompt": prompt, "n_predict": TOKENS, "temperature": 0, "cache_prompt": False}
                body |= {"return_tokens": True, "grammar": "root ::= [ -~]*"}
                with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
                    tokens = json.load(reply)["tokens"]
                time.sleep(0.1)  # its log has a thread of its own
                text = Path(log.name).read_bytes()[start:].decode(errors="replace")
                yield tokens, [int(token) for token in _GUESS.findall(text)]
        finally:
            server.kill()


def ours(target, head):
    config = {"method": "mtp", "hybrid": "rollback", "adaptive": False, "num_speculative_tokens": DEPTH}
    config |= {"model": str(head)} if head else {}
    step, drafted = FeedbackDrafter.guess, []

    def recorded(*arguments):
        guess = step(*arguments)
        drafted.append(guess and guess.token)
        return guess

    with Runner(target, speculative_config=config) as runner, patch.object(FeedbackDrafter, "guess", recorded):
        for prompt in prompts():
            drafted.clear()
            yield runner.generate(prompt, max_tokens=TOKENS, temperature=0, regex="[ -~]*"), list(drafted)


def compare(program, target, head=None):
    same = total = accepted = drafted = 0
    pairs = zip(list(theirs(program, target, head)), list(ours(target, head)), strict=True)
    for (tokens, wanted), (result, found) in pairs:
        accepted += result.stats.spec_accept_token_num
        drafted += result.stats.spec_draft_token_num
        if tokens == result.token_ids:  # otherwise a near tie in the target has parted the replies
            agree = [a == b for a, b in zip(wanted, found, strict=False)][:-DEPTH]
            same, total = same + sum(agree), total + len(agree)
    print(f"{target.name}: {same} of {total} drafted tokens are equal; {accepted} of {drafted} were accepted")
    return total and same > 0.9 * total


def generated(folder):
    sys.path[:0] = [str(Path(__file__).parents[1] / name) for name in ("tests", "tests/heads")]
    import nextn_models as models
    from tiny import write_model

    for name in ("qwen35", "qwen35moe"):
        yield [models.write_gguf(folder / f"{name}.gguf", name, *models.qwen35_with_mtp(name))]
    gemma = write_model(folder / "gemma4.gguf", "gemma4", window=models.WINDOW, **models.SMALL)
    yield [gemma, models.write_gguf(folder / "head.gguf", "gemma4-assistant", *models.assistant())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="a model, and its head if that is apart")
    parser.add_argument("--llama-server", required=True)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = [given.files] if given.files else generated(Path(folder))
        agreed = [compare(given.llama_server, *files) for files in cases]
    sys.exit(not all(agreed))
