"""What a planner keeps for the next process."""

import json
import re
from contextlib import closing

import pytest
from fuzzing import fuzz, mutate_bytes
from scripted import Lookup, Rig

from localspec import Runner
from localspec.config.build import from_keywords
from localspec.planner.learned import recall, remember
from localspec.session.loading import load
from localspec.session.plan import Plan


def taught(file, **options):
    rig = Rig(**options)
    rig.speed(requests=2)
    remember(rig.planner, file)
    return file


def test_a_good_draft_pays_sooner_in_the_next_process(tmp_path):
    options = {"draft": (0.1, 0.02, 0.9), "extra_row": 0.05}
    rig = Rig(**options)
    recall(rig.planner, taught(tmp_path / "memory.json", **options))
    assert rig.planner.costs.extra_row(4, 50) == pytest.approx(0.05, abs=0.02)
    short = {"max_tokens": 60, "prompt_length": 80}
    assert rig.speed(**short) > 1.2 * Rig(**options).speed(**short)


def test_a_useless_draft_is_not_tried_in_every_process(tmp_path):
    rig = Rig(draft=(0.1, 0.02, 0.0))
    recall(rig.planner, taught(tmp_path / "memory.json", draft=(0.1, 0.02, 0.0)))
    rig.planner.budget.idle_seconds = 0.0
    rig.run(60)
    assert not rig.draft.passes


def test_runners_share_a_file_without_text_and_benchmarks_ignore_it(tiny, localspec_home, caplog):
    config = {"method": "auto"}
    with Runner(tiny(), n_threads=1, speculative_config=config) as runner:
        first = runner.generate("one two three one two", max_tokens=20, temperature=0)
    (file,) = (localspec_home / "planner" / "v1").iterdir()
    words = set(re.findall(r"[a-z_]{2,}", file.read_text()))
    keys = {"version", "costs", "edge", "calibration", "budget", "null"}
    assert keys <= words <= keys | {"ngram", "suffix", "recycle", "free", "runner", "up"}

    file.write_text(json.dumps(json.loads(file.read_text()) | {"edge": 0.625}))
    with closing(load(Plan.of(from_keywords(tiny(), config, {"n_threads": 1})))) as session:
        assert (session.lasting_decoder().planner.ledger.saving, session.decoder().planner.ledger.saving) == (
            0.625,
            0,
        )

    file.write_text("{")
    with Runner(tiny(), n_threads=1, speculative_config=config) as runner:
        assert (
            runner.generate("one two three one two", max_tokens=20, temperature=0).token_ids
            == first.token_ids
        )
    assert "is damaged" in caplog.text and json.loads(file.read_text())["version"] == 1


def test_a_folder_that_cannot_be_written_costs_only_speed(tmp_path):
    (tmp_path / "file").touch()
    assert not taught(tmp_path / "file" / "memory.json", draft=(0.1, 0.02, 0.9)).exists()


def test_fuzz_planner_memory(tmp_path):
    file = taught(tmp_path / "memory.json", draft=(0.1, 0.02, 0.8))
    whole = file.read_bytes()
    odd = (b"0", b"-1", b"1", b"8", b"-8", b"100", b"1e-300", b"1e300", b"NaN", b"null")

    def case(rng):
        def number(match):
            return rng.choice(odd) if rng.random() < 0.01 else match[0]

        numbers = rng.random() < 0.8
        file.write_bytes(re.sub(rb"-?\d+\.[\de-]+", number, whole) if numbers else mutate_bytes(rng, whole))
        rig = Rig(Lookup(accuracy=0.5), draft=(0.1, 0.02, 0.8))
        recall(rig.planner, file)
        assert rig.run(12).finish_reason == "length"  # `run` checks the tokens

    fuzz(case, 40, allowed=())
