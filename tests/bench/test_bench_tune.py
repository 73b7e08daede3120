import json
import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from bench_support import invoke, refusal_of, report_of

from localspec.bench import tuner
from localspec.bench.drafts import candidate_drafts
from localspec.config.build import from_keywords
from localspec.engine.knobs import Knobs
from localspec.planner.tuning import Tuned, in_force, tuned_file, write_stored
from localspec.session.loading import load
from localspec.session.plan import Plan


def store(model, **fields):
    found = {"knobs": Knobs(n_threads=3), "timings": ((1, 0, 0.5),), "drafts_compared": True, **fields}
    write_stored(file := tuned_file(model, Knobs()), Tuned(**found))
    return file


def chosen(model, speculative=None, **knobs):
    return in_force(from_keywords(model, {"method": "auto", **(speculative or {})}, knobs))


@pytest.mark.parametrize("helps", [True, False])
def test_tuning_is_stored_and_its_yaml_loads(tiny, tmp_path, monkeypatch, helps):
    compare, seconds = tuner.compare, {"with": 1 if helps else 3, "without": 2}

    def scripted(*arguments):
        records = compare(*arguments)
        return [replace(r, sample=replace(r.sample, decode_seconds=seconds[r.mode])) for r in records]

    monkeypatch.setattr(tuner, "compare", scripted)
    monkeypatch.setattr(tuner, "thread_counts", lambda: [1])
    monkeypatch.setattr(tuner, "_REPLY_TOKENS", 4)
    draft = tiny(quant="q8_0")
    monkeypatch.chdir(draft.parent)
    done = invoke("tune", "-m", tiny(), "-d", draft.name, "--budget", 3600)
    assert done.exit_code == 0, done.stderr
    monkeypatch.chdir(tmp_path)
    Path("tuned.yaml").write_text(done.stdout)
    stored = report_of("show", tiny())
    tuned = json.loads(Path(stored["tuned"]).read_text())
    assert {(1, 0), (16, 512)} <= {(rows, cached) for rows, cached, _ in tuned["timings"]}
    Path(stored["tuned"]).unlink()
    for shown in (stored, report_of("show", "-c", "tuned.yaml")):
        assert (shown["method"], shown["target"]["settings"]["n_threads"]) == ("auto", 1)
        assert (shown["draft"] and shown["draft"]["path"]) == (str(draft) if helps else None)


@pytest.mark.parametrize(("gain", "threads"), [(1.01, 1), (1.5, 2)])
def test_other_threads_must_win_by_more_than_noise(tiny, monkeypatch, gain, threads):
    monkeypatch.setattr(tuner, "thread_counts", lambda: [1, 2])
    monkeypatch.setattr(tuner, "_time_threads", lambda *_: {1: gain, 2: 1.0})
    assert report_of("tune", "-m", tiny(), "--budget", 1e-6)["tuned"]["knobs"]["n_threads"] == threads


def test_a_spent_budget_judges_no_draft(tiny):
    done = invoke("tune", "-m", tiny(), "-d", tiny(), "--threads", 1, "--budget", 1e-6, "--json")
    assert "no time to try the draft" in done.stderr
    tuned = json.loads(done.stdout)["tuned"]
    assert (tuned["drafts_compared"], len(tuned["timings"])) == (False, 5)


def test_candidates_are_the_quantisations_present_or_cheap(monkeypatch):
    monkeypatch.setattr("localspec.bench.drafts.fetch_pair", lambda *_: None)
    monkeypatch.setattr("localspec.bench.drafts.local_path", lambda ref: ref.quant == "f16")
    refs = candidate_drafts(from_keywords("smollm2_1_7b", {"method": "auto"}), None)
    assert [ref.name for ref in refs] == ["smollm2_135m:q4_0", "smollm2_135m:f16"]


def test_the_users_choices_beat_the_stored_ones(tiny):
    model, stored, given = tiny(), tiny(seed=1), tiny(quant="q8_0")
    store(model, draft=str(stored))
    unset = chosen(model)
    assert (unset.settings.target.knobs.n_threads, unset.draft.ref.path) == (3, stored)
    own = chosen(model, {"model": given}, n_threads=1)
    assert (own.settings.target.knobs.n_threads, own.draft.ref.path, own.timings) == (1, given, ())
    for speculative in ({"model": "none"}, {"method": "ngram"}, {"method": "none"}):
        assert chosen(model, speculative).draft is None


def test_stored_costs_seed_the_planner(tiny):
    def row_share():
        with closing(load(Plan.of(from_keywords(tiny(), {"method": "auto"}, {"n_threads": 1})))) as loaded:
            costs = loaded.decoder().planner.costs
            return costs.seconds(16, 0) / costs.seconds(1, 0)

    usual = row_share()
    store(tiny(), knobs=Knobs(n_threads=1), timings=((16, 0, 100.0),))
    assert row_share() > 1.5 * usual


@pytest.mark.parametrize(
    ("text", "notice"),
    [("{", "damaged"), ("[]", "damaged"), ('{"version": 1}', "damaged"), ('{"version": 2}', "newer")],
)
def test_an_unusable_file_is_ignored_with_a_notice(tiny, caplog, text, notice):
    store(tiny()).write_text(text)
    assert chosen(tiny()).settings.target.knobs.n_threads == 0
    assert notice in caplog.text


def test_a_draft_that_is_gone_gets_a_notice(tiny, tmp_path, caplog):
    store(tiny(), draft=str(tmp_path / "gone.gguf"))
    assert chosen(tiny()).draft is None
    assert "is gone" in caplog.text


def test_tuning_holds_for_one_file_on_one_cpu(tiny, tmp_path, monkeypatch):
    model = Path(shutil.copy(tiny(), tmp_path))
    store(model)
    os.utime(model, (1, 1))
    assert chosen(model).file is None
    assert store(model) == chosen(model).file
    monkeypatch.setattr("localspec.planner.tuning.cpu_name", lambda: "another")
    assert chosen(model).file is None


@pytest.mark.parametrize("budget", ["0", "nan", "inf"])
def test_a_bad_budget(tiny, budget):
    assert "--budget takes seconds" in refusal_of("tune", "-m", tiny(), "--budget", budget)
