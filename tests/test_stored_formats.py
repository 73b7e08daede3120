"""Fuzzers for the files that localspec stores. Each is used, or ignored with a notice, or refused."""

import json
import zlib
from pathlib import Path

import pytest
from fuzzing import fuzz, mutate_bytes, mutate_json

from localspec import ConfigError, Runner
from localspec.bench import sweeper
from localspec.bench.workloads import Prompt
from localspec.config.build import from_keywords
from localspec.drafters.reply_cache import ReplyCache
from localspec.drafters.vocabulary_file import TokenTable
from localspec.engine.knobs import Knobs
from localspec.gguf_header import read_header
from localspec.planner.tuning import tuned_file

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "released" / "record" / "stored"
TARGET, DRAFT = (STORED.parent / "inputs" / name for name in ("target.gguf", "draft.gguf"))


def mutated(rng, data: bytes) -> bytes:
    if rng.random() < 0.2:
        return mutate_bytes(rng, data)
    return json.dumps(mutate_json(rng, json.loads(data), ["version", "draft", "tokens", "plain"])).encode()


def test_fuzz_tuning():
    def digest():
        with Runner(TARGET, speculative_config={"method": "auto"}, n_threads=1) as runner:
            return runner.generate("the the the", max_tokens=6, temperature=0).logits_digest

    expected, file = digest(), tuned_file(TARGET, Knobs())
    file.parent.mkdir(parents=True)
    stored = json.loads((STORED / "tuning.json").read_bytes())
    stored["knobs"]["n_threads"] = 1  # so that its timings are used

    def case(rng):
        file.write_bytes(mutated(rng, json.dumps(stored).encode()))
        assert digest() == expected

    fuzz(case, 30)


def test_fuzz_sweeps():
    settings = from_keywords(TARGET, {"model": DRAFT}, {"n_threads": 1})
    options = settings.request.merged(max_tokens=4, temperature=0)
    grid = sweeper.Grid(
        settings, [settings.speculative.draft.ref], [1], [1], [Prompt("chat", ("Hello",))], options, 1
    )
    plans = grid.fetch(None)
    count = len(sweeper.sweep(grid, plans, lambda *_: None))
    data = grid.file().read_bytes()

    def case(rng):
        grid.file().write_bytes(mutated(rng, data))
        assert len(sweeper.sweep(grid, plans, lambda *_: None)) == count

    fuzz(case, 30)


def test_fuzz_suffix_cache(tmp_path):
    path = tmp_path / "cache"
    ReplyCache(path, b"tokens", 300).write([[1, 2, 3], [299], [7] * 9])
    data = path.read_bytes()

    def case(rng):
        changed = mutate_bytes(rng, data)
        if rng.randrange(2):  # with the right checksum, to reach what lies behind it
            changed = changed[:48] + zlib.crc32(changed[52:]).to_bytes(4, "little") + changed[52:]
        path.write_bytes(changed)
        assert all(0 <= token < 300 for reply in ReplyCache(path, b"tokens", 300).read() for token in reply)

    fuzz(case, 300)


def test_fuzz_draft_vocabulary(tmp_path):
    table, data = TokenTable(read_header(DRAFT)), (STORED / "draft.vocab").read_bytes()

    def case(rng):
        (tmp_path / "vocab").write_bytes(mutated(rng, data))
        tokens = table.read(tmp_path / "vocab")
        assert tokens == sorted(set(tokens)) and 0 <= tokens[0] <= tokens[-1] < table.size

    fuzz(case, 100, allowed=(ConfigError,))
