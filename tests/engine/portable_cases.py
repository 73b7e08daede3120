"""Generated models whose replies are committed, in portable_digests.json, and must be the same on every CPU.

Running this file writes them anew. Changing a case or its weights calls for that; if the bits of an unchanged
case change, raise `binding.NUMERICS` first.
"""

import hashlib
import json
import struct
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))  # for running it as a script

import gguf
from tiny import write_model

from localspec import Runner
from localspec.engine.kernels.binding import NUMERICS

FILE = Path(__file__).with_name("portable_digests.json")
TOKENS = 6
OPTIONS = {"max_tokens": TOKENS, "temperature": 1.5, "top_p": 0.9, "seed": 7, "top_logprobs": 3}

# Emulators run these too, so only the types with blocks of 256 get a wide model, and it gets a short prompt.
NARROW = {"n_embd": 64, "n_ff": 64, "n_head": 2, "n_head_kv": 1}, 134  # past attention's first span of 128
WIDE = {"n_embd": 256, "n_ff": 256, "n_head": 4, "n_head_kv": 1, "n_layer": 1}, 11
CASES = {  # architecture, weights, key cache, value cache
    "llama q4_0 f16 f16": NARROW,
    "llama f32 f32 f32": NARROW,
    "qwen2 q8_0 q8_0 q8_0": NARROW,
    "qwen3 q5_0 q4_0 q4_0": NARROW,
    "qwen3moe q4_1 f16 f16": NARROW,
    "gemma2 f16 bf16 bf16": NARROW,
    "gemma3 iq4_nl q8_0 f16": NARROW,
    "gemma4 bf16 f16 f16": NARROW,
    "phi3 q5_1 f16 f16": NARROW,
    "gpt-oss mxfp4 f16 f16": NARROW,
    "lfm2 q8_0 f16 f16": NARROW,
    "mamba f16 f16 f16": NARROW,
    "qwen35 q4_0 f16 f16": NARROW,
    "qwen35moe q8_0 f16 f16": NARROW,
    "granitemoe q4_0 f16 f16": NARROW,
    "nemotron_h q5_0 f16 f16": NARROW,
    "llama q4_k_m q8_0 q8_0": WIDE,
    "llama q3_k_m f16 f16": WIDE,
    "llama q2_k f16 f16": WIDE,
    "llama iq4_xs f16 f16": WIDE,
    "llama iq3_s f16 f16": WIDE,
    "llama iq2_xs f16 f16": WIDE,
}


def expected():
    return json.loads(FILE.read_bytes())


def write_case(case, folder):
    arch, quant, *_ = case.split()
    return write_model(folder / f"{case}.gguf", arch, quant=quant, portable=True, **CASES[case][0])


def weights_digest(path):
    tensors = gguf.GGUFReader(path).tensors
    return hashlib.sha256(b"".join(tensor.data.tobytes() for tensor in tensors)).hexdigest()[:32]


def reply(case, path, **knobs):
    """What is committed of the case's reply."""
    *_, keys, values = case.split()
    knobs = {"cache_type_k": keys, "cache_type_v": values, "context_length": 256, "n_threads": 1, **knobs}
    prompt = "".join(str(n * n) for n in range(99))[: CASES[case][1]]  # digits never merge
    with Runner(path, speculative_config={"method": "none"}, **knobs) as runner:
        result = runner.generate(prompt, **OPTIONS)
    assert result.exact and result.portable and len(result.token_ids) == TOKENS
    entries = [entry for own in result.logprobs for entry in (own, *own.top)]
    logprobs = b"".join(struct.pack("<id", entry.token_id, entry.logprob) for entry in entries)
    return {
        "numerics": result.numerics,
        "token_ids": result.token_ids,
        "logits": result.logits_digest,
        "logprobs": hashlib.sha256(logprobs).hexdigest()[:32],
    }


def _write_digests():
    old, lines = expected() if FILE.exists() else {}, []
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            path = write_case(case, Path(folder))
            new, was = {"weights": weights_digest(path), **reply(case, path)}, old.get(case, {})
            if was != new and (was.get("weights"), was.get("numerics")) == (new["weights"], NUMERICS):
                sys.exit(f"The bits of {case} have changed, so NUMERICS must.")
            lines.append(f'  "{case}": {json.dumps(new)}')
    FILE.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())


if __name__ == "__main__":
    _write_digests()
