import pytest
from bench_support import SMALL, invoke, prompts_file, refusal_of, report_of

from localspec.bench import sweeper
from localspec.bench.sweeper import SweepRow, best


@pytest.fixture
def command(tiny, tmp_path):
    drafts = f"{tiny()},{tiny(seed=1)}"
    grid = "--drafts", drafts, "--lengths", "6,1", "--repeats", 1
    return "sweep", "-m", tiny(), *SMALL, *grid, "--prompts", prompts_file(tmp_path)


@pytest.fixture
def measured(monkeypatch):
    """The prompts that have been measured. Put None in it to press Ctrl-C once there are three."""
    seen, compare = [], sweeper.compare

    def watched(loaded, modes, prompts, *rest):
        if seen.count(None) and len(seen) == 4:
            raise KeyboardInterrupt
        seen.extend(prompts)
        return compare(loaded, modes, prompts, *rest)

    monkeypatch.setattr(sweeper, "compare", watched)
    return seen


def test_lengths_are_fixed_and_output_is_identical(command, tmp_path):
    report = report_of(*command, "--csv", tmp_path / "s.csv", "--plot", tmp_path / "s.svg")
    plain, short, long, _, useless = report["rows"]
    assert (plain["draft"], short["n_draft"], long["n_draft"]) == (None, 1, 6)
    assert (short["tokens_per_pass"], long["tokens_per_pass"]) == (7 / 4, 7)
    assert useless["accept_rate"] < long["accept_rate"] == 1
    assert [row["identical"] for row in report["rows"][1:]] == [2] * 4
    assert len((tmp_path / "s.csv").read_text().splitlines()) == 6
    assert "plain, 1 thread<" in (tmp_path / "s.svg").read_text("utf-8")


def test_each_thread_count_is_set_and_has_a_baseline(tiny, tmp_path, monkeypatch):
    threads, compare = [], sweeper.compare

    def watched(loaded, *rest):
        threads.append([model.knobs.n_threads for model in loaded.models()])
        return compare(loaded, *rest)

    monkeypatch.setattr(sweeper, "compare", watched)
    report = report_of(
        *("sweep", "-m", tiny(), "-d", tiny(), "--thread-counts", "1,2", "--lengths", 1, "--max-tokens", 3),
        *("--repeats", 1, "--prompts", prompts_file(tmp_path, {"prompt": "Hi"})),
    )
    assert threads == [[1, 1], [2, 2]]
    assert [(row["threads"], row["n_draft"]) for row in report["rows"]] == [(1, 0), (1, 1), (2, 0), (2, 1)]


def test_an_interrupted_sweep_resumes(command, measured):
    measured.append(None)
    assert invoke(*command).exit_code == 130
    measured.clear()
    resumed = invoke(*command)
    assert "3 of 4 steps done" in resumed.stderr
    assert invoke(*command).stdout == resumed.stdout
    assert len(measured) == 1


@pytest.mark.slow
def test_what_starts_a_sweep_again(command, measured, localspec_home, tmp_path):
    invoke(*command)
    [file] = (localspec_home / "sweeps").iterdir()
    file.write_text(file.read_text()[:-9])
    assert "is damaged" in invoke(*command).stderr
    invoke(*command, "--fresh")
    invoke(*command, "--max-tokens", 4)
    prompts_file(tmp_path, {"prompt": "One"}, {"prompt": "Two"})
    invoke(*command)
    assert len(measured) == 5 * 4


def test_the_best_beats_every_repeat_and_every_baseline():
    plain = [SweepRow(None, 0, 1, 5), SweepRow(None, 0, 2, 10)]
    losers = [SweepRow("d", 2, 1, 9, 1.8, 1.7), SweepRow("d", 2, 2, 13, 1.3, 0.9)]
    winners = [SweepRow("d", 4, 2, 11, 1.1, 1.05), SweepRow("d", 6, 2, 12, 1.2, 1.1)]
    assert best(plain + losers) is None
    assert best(plain + losers + winners) == winners[1]


@pytest.mark.parametrize(
    ("winner", "verdict"),
    [(None, "No setting beat the plain baseline."), (SweepRow("d", 6, 2, 12, 1.2), "--draft d --n-draft 6")],
)
def test_the_verdict(command, monkeypatch, winner, verdict):
    monkeypatch.setattr(sweeper, "sweep", lambda *_: [])
    monkeypatch.setattr(sweeper, "best", lambda _: winner)
    assert verdict in invoke(*command).stdout


def test_refusals(command, tiny):
    assert "needs a draft" in refusal_of("sweep", "-m", tiny())
    assert "1 to 256" in refusal_of(*command, "--lengths", 300)
    assert "not both" in refusal_of(*command, "--thread-counts", 2)
    assert "not both" in refusal_of(*command, "-d", tiny())
    assert "differ" in refusal_of(*command, "--drafts", tiny(tokenizer_variant="tokens"))
