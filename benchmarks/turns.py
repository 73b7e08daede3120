"""Has runners answer in turns, token by token: a machine's speed drifts by more than a small effect."""

import random
import sys

from localspec import Result, Runner


def in_turns(runners: dict[str, Runner], prompt: str, max_tokens: int) -> dict[str, Result]:
    """Each runner's greedy reply. Exits if they differ."""
    chat, order, results = [{"role": "user", "content": prompt}], random.Random(prompt), {}
    streams = {
        name: each.stream(chat, temperature=0, max_tokens=max_tokens) for name, each in runners.items()
    }
    while len(results) < len(streams):
        for name in order.sample(list(streams), len(streams)):
            if result := next(streams[name]).result:
                results[name] = result
    if len({(tuple(result.token_ids), result.logits_digest) for result in results.values()}) != 1:
        sys.exit(f"The modes differ on: {prompt}")
    return results
