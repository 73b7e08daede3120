"""Damages small GGUF files in ways that mostly keep them well-formed, and runs what comes of it."""

import struct
from contextlib import closing
from functools import cache
from pathlib import Path
from random import Random

import gguf
from fuzzing import mutate_bytes
from tiny import write_model

from localspec import Runner
from localspec.engine.tokenizer.standalone import Tokenizer

SMALL = {"n_embd": 64, "n_ff": 64, "n_head": 2, "n_head_kv": 1, "context": 256}
ARCHITECTURES = ("llama", "qwen3moe", "gemma3", "phi3", "mamba", "lfm2")
RECORDED = Path(__file__).parent / "released" / "record"
_HEADS = ("eagle", "eagle3", "medusa", "mlp_speculator")
_NUMBERS = (0, 1, 2, 3, 5, 31, 33, 255, 513, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1)
_FLOATS = (0.0, -1.0, 1e-45, 3e38, float("inf"), float("nan"))
_WORDS = (b"llama", b"gpt2", b"bert", b"rwkv", b"none", b"qwen2", b"gemma", b"phi3", b"mamba", b"lfm2")


@cache
def _layout(path: Path) -> tuple[int, dict[str, list[tuple[int, int]]]]:
    """Where the weights start, and the offset and size of the header's fields, by kind."""
    reader, places = gguf.GGUFReader(path), {}

    def note(kind, field, index):
        offset = field.offset + sum(part.nbytes for part in field.parts[:index])
        places.setdefault(kind, []).append((offset, field.parts[index].nbytes))

    for field in (field for name, field in reader.fields.items() if not name.startswith("GGUF.")):
        note("text", field, 1)  # another name hides the key
        kind = {"STRING": "text", "FLOAT32": "float"}.get(field.types[-1].name, "number")
        for index in field.data[:: max(1, len(field.data) // 3)]:
            note(kind, field, index)
        if len(field.types) == 1 and kind != "text":
            note("value type", field, 2)
    for tensor in reader.tensors:
        for kind, index in (("text", 1), ("shape", 3), ("tensor type", 4)):
            note(kind, tensor.field, index)
    return reader.data_offset, places


def damaged(rng: Random, path: Path) -> bytes:
    """The file with one or two fields changed, or with random edits of its header or its weights."""
    (start, places), data = _layout(path), bytearray(path.read_bytes())
    if rng.random() < 0.15:
        return mutate_bytes(rng, bytes(data), within=rng.choice((start, None)))
    for _ in range(rng.choice((1, 1, 2))):
        kind = rng.choice([*places, "number", "number"])
        at, size = rng.choice(places[kind])
        old = bytes(data[at : at + size])
        number = int.from_bytes(old, "little")
        new = {
            "number": rng.choice([*_NUMBERS, number + 1, number * 2, number // 2]),
            "float": struct.pack("<f", rng.choice(_FLOATS)),
            "value type": rng.choice((4, 5, 6)),  # those of four bytes
            "tensor type": rng.choice((0, 26, 26, 1, 30, 20, rng.randrange(44))),
            "shape": old[8:] + old[:8],
            "text": rng.choice([word for word in _WORDS if len(word) == size] + [old[:-1] + b"9"]),
        }[kind]
        new = (new % 256**size).to_bytes(size, "little") if isinstance(new, int) else new
        data[at : at + size] = new[:size]
    return bytes(data)


def originals(folder: Path) -> list[Path]:
    quants = ("f32", "q8_0", "q4_0")
    return [
        write_model(folder / f"{arch}.gguf", arch, quant=quants[index % 3], **SMALL)
        for index, arch in enumerate(ARCHITECTURES)
    ]


def run_one(rng: Random, models: list[Path], folder: Path) -> None:
    """Use a damaged file as a target, a draft, a head or a tokenizer. It gives an answer or raises."""
    role = rng.choice(["target"] * 6 + ["draft", "head", "head", "tokenizer"])
    original = rng.choice(models[:4] if role == "draft" else models)
    target = original
    if role == "head":
        original = RECORDED / "stored" / f"{rng.choice(_HEADS)}.head.gguf"
        target = RECORDED / "inputs" / "target.gguf"
    path = folder / f"{rng.getrandbits(64):x}.gguf"
    path.write_bytes(damaged(rng, original))
    try:
        if role == "tokenizer":
            with closing(Tokenizer(path)) as tokenizer:
                tokenizer.split("Hello é 😀")
            return
        config = {"method": "auto"} if role == "target" else {"model": path, "adaptive": False}
        model = path if role == "target" else target
        with Runner(model, speculative_config=config, n_threads=1, n_parallel=rng.choice((1, 2))) as runner:
            runner.chat(
                [{"role": "user", "content": "Hello é 😀"}], max_tokens=4, temperature=rng.randrange(2)
            )
    finally:
        path.unlink()
