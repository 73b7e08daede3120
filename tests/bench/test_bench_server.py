import json
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from bench_support import SMALL, ascii_only, invoke, prompts_file, refusal_of, report_of
from systems import posix

pytestmark = [pytest.mark.slow, posix("a shell script as the stand-in")]


@pytest.fixture
def command(tiny, tmp_path):
    return "bench", "-m", tiny(), "-d", tiny(), *SMALL, "--prompts", prompts_file(tmp_path)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The flag that names a stand-in. None of its processes may outlive the test."""
    program = tmp_path / "stand in"
    script = Path(__file__).with_name("stand_in_server.py")
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "log"))
    yield "--llama-server", program
    assert not [entry for entry in logged(tmp_path) if psutil.pid_exists(entry["pid"])]


def logged(folder):
    return (
        list(map(json.loads, (folder / "log").read_text().splitlines())) if (folder / "log").exists() else []
    )


def test_the_default_modes_run_at_their_fastest_settings(command, server):
    report = report_of(*command, *server)
    overall = {row["mode"]: row for row in report["rows"] if row["workload"] == "overall"}
    assert " ".join(overall) == "stock stock-lookup server server-draft server-ngram plain auto"
    assert overall["server"]["tokens_per_second"] == pytest.approx(100)
    assert overall["server"]["first_token_seconds"] == 0.25
    for mode, chosen in (("server-draft", "n-max 7"), ("server-ngram", "ngram-mod")):
        assert chosen in report["server_settings"][mode]["chosen"]
        assert len(report["server_settings"][mode]["tried"]) == 4
        row = overall[mode]
        assert row["tokens_per_second"] == pytest.approx(200)
        assert (row["accept_rate"], row["tokens_per_pass"], row["identical"]) == (0.5, 7 / 4, 4)


def test_ik_llama_gets_its_own_flags_and_is_timed_by_its_own_count(command, server, monkeypatch):
    monkeypatch.setenv("STAND_IN_IK", "1")
    report = report_of(*command, *server, "--modes", "server,server-draft", "--repeats", 1)
    overall = [row for row in report["rows"] if row["workload"] == "overall"]
    assert report["server_engine"] == "ik_llama.cpp"
    assert [row["tokens_per_second"] for row in overall] == pytest.approx([100, 200])
    assert report["server_settings"]["server-draft"]["chosen"] == "--spec-type draft:n_max=7,p_min=0.5"


def test_ik_llamas_draft_gets_a_batch_that_holds_any_prompt(command, server, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_IK", "1")
    report_of(*command, *server, "--modes", "server-draft", "--repeats", 1, "--n-batch", 64)
    starts = [
        entry["arguments"] for entry in logged(tmp_path) if "--model-draft" in entry.get("arguments", "")
    ]
    assert {arguments.rpartition("--batch-size ")[2].split()[0] for arguments in starts} == {"512"}


def test_settings_are_searched_whatever_the_chat_template_is_told(command, server, tmp_path):
    flags = "--no-enable-thinking", "--system", "Be brief.", "--temperature", 0.5
    report = report_of(*command, *server, "--modes", "server-ngram", "--repeats", 1, *flags)
    assert len(report["server_settings"]["server-ngram"]["tried"]) == 4
    assert {entry["body"]["temperature"] for entry in logged(tmp_path) if "body" in entry} == {0.5}


def test_the_server_leaves_no_file_where_bench_runs(tiny, server, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_IK", "1")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    shutil.copy(tiny(), "mine.gguf")
    report_of(
        "bench", "-m", "mine.gguf", *SMALL, "--prompts", prompts_file(tmp_path), *server, "--modes", "server"
    )
    assert [path.name for path in Path.cwd().iterdir()] == ["mine.gguf"]
    assert f"--model {Path.cwd() / 'mine.gguf'} " in logged(tmp_path)[0]["arguments"]


def test_the_server_gets_our_settings_and_token_ids(command, server, tmp_path):
    report_of(*command, *server, "--modes", "server", "--cache-type-k", "q8_0")
    start, *requests = logged(tmp_path)
    for words in ("--threads 1", "--ctx-size 512", "--cache-type-k q8_0", "--parallel 1", "--host 127.0.0.1"):
        assert f"{words} " in start["arguments"]
    assert [request["body"]["cache_prompt"] for request in requests] == [False, True, False, True]
    assert {type(token) for request in requests for token in request["body"]["prompt"]} == {int}


def test_a_server_that_remembers_replies_never_sees_a_prompt_twice(command, server, tmp_path):
    done = invoke(*command, *server, "--modes", "server-ngram")
    assert "server-ngram, the fastest of 4: --spec-type ngram-mod" in done.stdout
    asked = [(entry["pid"], *entry["body"]["prompt"]) for entry in logged(tmp_path) if "body" in entry]
    assert len(set(asked)) == len(asked) == 4 * 2 + 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("start", "exited with status 1. Its last line: unknown model architecture"),
        ("crash", "exited with status 3. Its last line: out of cheese"),
        ("refuse", "(500): 'no such slot'"),
        ("empty", "without tokens or timings"),
    ],
)
def test_a_failing_server_is_one_line(command, server, monkeypatch, fault, message):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    assert message in refusal_of(*command, *server, "--modes", "server", status=1)


def test_ctrl_c_stops_the_server(command, server, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("localspec.bench.server.Server.run", interrupt)
    assert invoke(*command, *server, "--modes", "server").exit_code == 130
    [started] = logged(tmp_path)
    assert not psutil.pid_exists(started["pid"])


def test_refusals(command, server, tmp_path):
    assert "is not a program" in refusal_of(*command, "--llama-server", tmp_path / "absent")
    assert "needs --llama-server" in refusal_of(*command, "--modes", "server")
    assert "in --modes" in refusal_of(*command, *server, "--modes", "plain")


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
def test_the_real_server(tiny, tmp_path):
    model = ascii_only(tiny(), tmp_path / "letters.gguf")
    report = report_of(
        *("bench", "-m", model, "-d", model, *SMALL, "--prompts", prompts_file(tmp_path), "--repeats", 1),
        *("--llama-server", "llama-server", "--modes", "server,server-draft,server-ngram,plain"),
    )
    first = {record["mode"]: record["sample"] for record in report["records"] if record["prompt"] == 0}
    assert first["server"]["tokens"] == first["plain"]["tokens"]
    assert all(row["tokens_per_second"] > 0 for row in report["rows"])
