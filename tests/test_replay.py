"""The replay benchmark, from recording a tiny model to judging and fitting."""

import runpy
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks" / "replay"


def test_a_recording_is_judged_and_fitted(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    main = runpy.run_path(str(FOLDER / "__main__.py"))["main"]

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["replay", "--threads", "1", *map(str, arguments)])
        main()
        return capsys.readouterr().out.splitlines()

    file, prompts = tmp_path / "replies.gz", tmp_path / "prompts.txt"
    prompts.write_text("one two three\nfour five\n")
    run("record", tiny(), file, "--prompts", prompts, "--max-tokens", 24)
    run("guesses", file, "--draft", tiny(), "--windows", 1024)
    header, *rows = map(str.split, run("judge", file, "--cpus", "zen2", "--processes", "stored"))
    worst = {row[1]: float(row[2 + header.index("worst")]) for row in rows}
    assert worst["auto"] > 1 and min(worst["useless"], worst["costly"]) > 0.95
    assert "'last two': Weights(" in run("fit", "sources", file)[1]
    assert any("('draft_model', 'costly')" in line for line in run("fit", "priors", file))
