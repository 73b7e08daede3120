"""The trainer's figure: the rounds of speculative decoding, played along the held-out replies."""

import prompts
import torch
from head import DEPTH, Head
from torch import Tensor


def guesses(head: Head, sample: dict, vocabulary: Tensor, matrix: Tensor) -> list[list[int]]:
    """The draft that follows each token of the reply. Later steps are fed the head's own guesses."""
    ids, prompt = sample["ids"], sample["prompt"]
    carried, tokens, steps = head.begin(ids, sample["states"], prompt - 1), ids[prompt:], []
    for depth in range(DEPTH):
        carried, output = head.step(depth, carried, tokens)
        tokens = vocabulary[(output @ matrix.T).argmax(-1)]
        steps.append(tokens)
    return torch.stack(steps, 1).tolist()


def play(reply: list[int], drafts: list[list[int]], length: int, end: int) -> tuple[int, int]:
    """Tokens accepted and drafted. A pass yields the token after its draft, so neither an end token nor
    the last token that the limit allows is drafted."""
    accepted = drafted = 0
    done = 1
    while done < len(reply):
        draft = drafts[done - 1][: min(length, prompts.HELD_OUT_TOKENS - done - 1)]
        draft = draft[: draft.index(end)] if end in draft else draft
        right = 0
        while right < len(draft) and draft[right] == reply[done + right]:
            right += 1
        accepted, drafted, done = accepted + right, drafted + len(draft), done + right + 1
    return accepted, drafted


@torch.no_grad()
def acceptance(head: Head, samples: list[dict], vocabulary: Tensor | None) -> dict[int, dict[str, int]]:
    """The counts for each draft length."""
    embeddings, end = head.target.embeddings, head.target.config["eos_token_id"]
    vocabulary = torch.arange(len(embeddings)) if vocabulary is None else vocabulary
    matrix = embeddings[vocabulary]
    counts = {length: {"accepted": 0, "drafted": 0} for length in range(1, DEPTH + 1)}
    for sample in samples:
        reply, drafts = sample["ids"][sample["prompt"] :].tolist(), guesses(head, sample, vocabulary, matrix)
        for length, total in counts.items():
            accepted, drafted = play(reply, drafts, length, end)
            total["accepted"] += accepted
            total["drafted"] += drafted
    return counts
