"""Seeded fuzzing: mutators, and the loop that tests named `test_fuzz_*` run briefly.

`benchmarks/fuzz.py` runs the same tests for longer, through the three variables that `fuzz` reads.
"""

import copy
import faulthandler
import itertools
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

HANG_SECONDS = 120
EDGES = [0, 1, -1, *(2**bits + step for bits in (7, 8, 15, 16, 31, 32, 53, 63, 64) for step in (-1, 0))]
ODD_TEXTS = ["", " ", "\0", "\r\n", "\\", '"', "é", "\ufeff", "\u2028", "\ud800", "😀", "\x1b[2J", "a" * 300]
ODD_VALUES = [None, True, False, 0.5, -0.0, 1e308, 1e-308, [], {}, [[]], [None], {"": {}}, *EDGES, *ODD_TEXTS]


def fuzz(case: Callable[[Random], object], rounds: int, *, allowed: tuple[type[Exception], ...] = ()) -> None:
    """Call `case` with one seeded generator per round. Any exception but the `allowed` fails the test.

    So do refusals in every round: such a case never reaches the code behind its first check.
    """
    seconds = float(os.environ.get("LOCALSPEC_FUZZ_SECONDS", 0))
    first = int(os.environ.get("LOCALSPEC_FUZZ_SEED", 0))
    progress = os.environ.get("LOCALSPEC_FUZZ_PROGRESS")
    end, accepted = time.monotonic() + seconds, 0
    for seed in itertools.count(first) if seconds else range(first, first + rounds):
        if progress:  # A crash or a hang leaves no exception to carry the seed.
            Path(progress).write_text(str(seed))
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            case(Random(seed))
            accepted += 1
        except allowed:
            pass
        except Exception as error:
            raise AssertionError(f"Fuzzing failed at seed {seed}: {error!r:.300}") from error
        finally:
            if progress:
                faulthandler.cancel_dump_traceback_later()
        if seconds and time.monotonic() > end:
            print(f"{seed - first + 1} rounds", end=" ")
            break
    assert accepted, "Every input was refused."


def mutate_bytes(rng: Random, data: bytes, *, within: int | None = None) -> bytes:
    """`data` after one to three edits, which start in its first `within` bytes."""
    out = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(out), within or len(out)) or 1)
        size = rng.choice((1, 2, 4, 8))
        edge = (rng.choice(EDGES) % 256**size).to_bytes(size, "little")
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in out[at : at + 1])
        # Most edits keep the length, so that the fields behind them are still reached.
        kept = [(size, edge), (size, rng.randbytes(size)), (1, flipped)]
        removed, added = rng.choice([*kept * 3, (size, b""), (0, edge), (len(out), b"")])
        out[at : at + removed] = added
    return bytes(out)


def mutate_text(rng: Random, text: str, words: Sequence[str] = ()) -> str:
    """`text` after one to three edits, which favour `words`: the marks of the syntax under test."""
    for _ in range(rng.randint(1, 3)):
        at, source = rng.randint(0, len(text)), rng.randint(0, len(text))
        odd = rng.choice([*ODD_TEXTS, str(rng.choice(EDGES))])
        word = rng.choice(words) if words else odd
        piece = text[source : source + rng.randint(1, 20)]
        added = rng.choice(["", odd, word, word, word, piece, word * rng.choice((2, 30, 1000))])
        text = text[:at] + added + text[at + rng.choice((0, 0, 0, 1, 1, 2, 8, len(text))) :]
    return text


def mutate_json(rng: Random, value: object, words: Sequence[str] = ()) -> object:
    """A copy of `value` after one to three edits. `words` are tried as keys and as strings."""
    top = [copy.deepcopy(value)]
    for _ in range(rng.randint(1, 3)):
        places = list(_places(top))
        parent, key = rng.choice(places)
        old, word = parent[key], rng.choice(words or ODD_TEXTS)
        donor, index = rng.choice(places)
        new = copy.deepcopy(rng.choice([rng.choice(ODD_VALUES), donor[index], word]))
        edit = rng.randrange(6)
        if edit == 0 and parent is not top:
            del parent[key]
        elif edit == 1:
            parent[key] = rng.choice([[old], {word: old}])
        elif edit in (2, 3) and isinstance(old, dict):
            old[word] = new
        elif edit in (2, 3) and isinstance(old, list):
            old.insert(rng.randint(0, len(old)), new)
        elif edit in (2, 3) and isinstance(old, str):
            parent[key] = mutate_text(rng, old, words)
        else:
            parent[key] = new
    return top[0]


def _places(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key])
