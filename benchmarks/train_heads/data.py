"""Writes the target's greedy replies and hidden states to FOLDER/data. Finished files are kept."""

import argparse
import json
from itertools import takewhile
from pathlib import Path

import prompts
import torch
from store import save
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 48
SEQUENCE = 132  # tokens, of which the chat template and the prompt take about 40


def states(output) -> torch.Tensor:
    """What heads read, side by side: the inputs of EAGLE-3's three layers, then the final normed state."""
    layers = len(output.hidden_states) - 1
    return torch.cat([output.hidden_states[at] for at in (2, layers // 2, layers - 3, layers)], -1)


def encode(tokenizer, prompt: str) -> list[int]:
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def generate(model, encoded: list[list[int]]) -> list[dict]:
    """All rows step together from their common prefix, so nothing is padded or masked."""
    end = model.config.eos_token_id
    columns = zip(*(row[:-1] for row in encoded), strict=False)
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    cache = DynamicCache(config=model.config)
    output = model.model(torch.tensor([shared]), cache=cache, output_hidden_states=True)
    cache.batch_repeat_interleave(len(encoded))
    ids, kept = [list(row) for row in encoded], [[states(output)[0]] for _ in encoded]
    active = list(range(len(encoded)))
    for at in range(len(shared), SEQUENCE):
        fed = torch.tensor([[ids[row][at]] for row in active])
        output = model(fed, cache=cache, output_hidden_states=True)
        going = []
        for place, (state, token) in enumerate(zip(states(output), output.logits.argmax(-1), strict=True)):
            row = active[place]
            kept[row].append(state)
            if at + 1 == len(ids[row]):
                ids[row].append(int(token))
                if token == end:
                    continue
            going.append(place)
        if not going:
            break
        if len(going) < len(active):
            cache.batch_select_indices(torch.tensor(going))
            active = [active[place] for place in going]
    return [
        {"ids": torch.tensor(tokens), "states": torch.cat(rows), "prompt": len(prompt)}
        for tokens, rows, prompt in zip(ids, kept, encoded, strict=True)
    ]


def replay(model, tokenizer, reply: dict) -> dict:
    """The states along a reply that localspec gave."""
    prompt = encode(tokenizer, reply["prompt"])
    if len(prompt) != reply["prompt_tokens"]:
        raise SystemExit(f"localspec and transformers tokenize {reply['prompt']!r} differently.")
    ids = torch.tensor(prompt + reply["token_ids"])
    output = model.model(ids[None, :-1], output_hidden_states=True)
    return {"ids": ids, "states": states(output)[0], "prompt": len(prompt)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--once", action="store_true", help="stop after one batch of training replies")
    arguments = parser.parse_args()
    data, replies = arguments.folder / "data", arguments.folder / "replies.json"

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if not (data / "target.pt").exists():
        save({"config": model.config.to_dict(), "embeddings": model.lm_head.weight.data}, data / "target.pt")
    if replies.exists() and not (data / "held_out.pt").exists():
        held_out = [replay(model, tokenizer, reply) for reply in json.loads(replies.read_text())]
        save(held_out, data / "held_out.pt")

    encoded = [encode(tokenizer, prompt) for prompt in prompts.training()]
    for first in range(0, len(encoded), BATCH):
        path = data / f"training-{first:04}.pt"
        if not path.exists():
            samples = generate(model, encoded[first : first + BATCH])
            save(samples, path)
            print(path.name, sum(len(sample["ids"]) - sample["prompt"] for sample in samples), "reply tokens")
            if arguments.once:
                break


if __name__ == "__main__":
    main()
