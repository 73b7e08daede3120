"""The commands run in this process here, which spares starting Python for each."""

import json
import logging
import os
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny import CHATML, FIRST_BYTE, N_VOCAB
from typer.testing import CliRunner

from localspec.cli.answer import print_answer
from localspec.cli.app import build_app
from localspec.cli.progress import Progress
from localspec.decode.result import Chunk, Result, Stats
from localspec.engine.knobs import Knobs
from localspec.planner.tuning import Tuned, tuned_file, write_stored


@pytest.fixture
def command(monkeypatch, tmp_path):
    monkeypatch.setattr(logging.getLogger("localspec"), "handlers", [])
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        done = CliRunner().invoke(build_app(), list(map(str, arguments)))
        assert done.exit_code == status, done.stderr
        return done

    return command


@pytest.fixture
def run(command, tiny):
    def run(*arguments, model=None, status=0):
        common = ["--no-stdin", "--threads", 1, "--temperature", 0, "--max-tokens", 24]
        return command("run", "hi", "-m", model or tiny(), *common, *arguments, status=status)

    return run


@pytest.fixture
def head(tmp_path):
    """One Medusa head, in a folder whose name says nothing."""
    (folder := tmp_path / "head").mkdir()
    (folder / "config.json").write_text('{"medusa_num_heads": 1, "medusa_num_layers": 1}')
    shapes = {"0.0.linear.weight": (256, 256), "0.0.linear.bias": (256,), "0.1.weight": (N_VOCAB, 256)}
    random = np.random.default_rng(0)
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "medusa_lm_head.safetensors")
    return folder


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--regex", "[0-9]{3}"], r"\d{3}\n"),
        (["--choice", "yes, sir", "--choice", "no"], r"(yes, sir|no)\n"),
        (["--json-schema", "schema.json"], r'"é"\n'),
        (["--grammar", "answer.gbnf"], r"(ab){2}\n"),
        (["--json-object"], r"(?s)\{.*"),
        (["--logit-bias", f"{FIRST_BYTE + ord('z')}=100", "--logit-bias", "1=-5"], r"z{24}\n"),
    ],
)
def test_each_flag_shapes_the_answer(run, tmp_path, arguments, pattern):
    (tmp_path / "schema.json").write_text('{"const":\r\n"é"}\r\n', "utf-16")
    (tmp_path / "answer.gbnf").write_text('root ::= pair pair\r\npair ::= "ab"\r\n', "utf-8-sig")
    assert re.fullmatch(pattern, run(*arguments).stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json-schema", "absent.json"], "--json-schema must name a file. Cannot read absent.json"),
        (["--json-schema", "cut.json"], "--json-schema .*JSON"),
        (["--grammar", "."], "--grammar must name a file"),
        (["--prediction", "empty"], "--prediction names empty, which is empty"),
        (["--regex", "a", "--choice", "b"], "--regex cannot be combined with choices"),
        (["--logit-bias", "z"], "--logit-bias takes a token id and a number"),
        (["--logit-bias", "3=101"], "--logit-bias must be at most 100"),
        (["--token-tree", "[(0, 0)]"], "--token-tree has the node"),
    ],
)
def test_bad_input_names_its_flag(run, tmp_path, arguments, message):
    (tmp_path / "cut.json").write_text('{"type": ')
    (tmp_path / "empty").touch()
    assert re.fullmatch(f"error: {message}.*\n", run(*arguments, status=2).stderr)


def test_a_prediction_drafts_and_is_highlighted(run, tmp_path):
    (tmp_path / "old.txt").write_text("z" * 30)
    forced = ["--logit-bias", f"{FIRST_BYTE + ord('z')}=100", "--prompt-lookup-min", 30]
    done = run(*forced, "--method", "ngram", "--no-adaptive", "--prediction", "old.txt", "--highlight")
    assert "\x1b[34mz" in done.stdout and "\x1b[34mprediction" in done.stderr and "grammar" not in done.stderr


def test_reasoning_goes_to_stderr(run, tiny):
    template = CHATML + "{% if enable_thinking is not false %}<think>{% endif %}"
    forced = ["--logit-bias", f"{FIRST_BYTE + ord('z')}=100"]
    done = run(*forced, model=tiny(chat_template=template))
    assert done.stdout == "" and done.stderr.startswith("z" * 24 + "\n") and "24 tokens" in done.stderr
    assert run(*forced, "--no-enable-thinking", model=tiny(chat_template=template)).stdout == "z" * 24 + "\n"


@pytest.mark.parametrize("stream", [True, False])
def test_only_the_answer_is_returned_for_the_history(capsys, stream):
    result = Result("Yes", [], "stop", True, "", Stats(), reasoning="Hm\x1b.", numerics=3, portable=True)
    chunks = [Chunk("", reasoning="Hm"), Chunk("", reasoning="\x1b."), Chunk("Yes", result=result)]
    described = {"target": {"settings": {"context_length": 64}}}
    runner = SimpleNamespace(stream=lambda _: (chunk for chunk in chunks), describe=lambda: described)
    assert print_answer(runner, "?", as_json=False, stream=stream).text == "Yes"
    out, err = capsys.readouterr()
    assert out == "Yes\n" and err.startswith("Hm\\x1b.\n0 tokens")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_loading_and_prefill_leave_no_line_behind(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("localspec.cli.terminal.is_terminal", lambda _: is_terminal)
    monkeypatch.setattr(sys.stderr, "fileno", lambda: 2)
    monkeypatch.setattr("os.get_terminal_size", lambda _: os.terminal_size((80, 24)))
    progress = Progress()
    for call in (
        ("load", 0, 1),
        ("load", 1, 1),
        ("prefill", 9, 9),
        ("prefill", 128, 512),
        ("prefill", 512, 512),
    ):
        progress(*call)
    shown = "\rLoading the model\x1b[K\r\x1b[K\rReading the prompt: 25%\x1b[K\r\x1b[K"
    assert capsys.readouterr().err == (shown if is_terminal else "")


def test_a_head_is_checked_pulled_run_shown_listed_and_removed(command, run, tiny, head):
    assert "with the medusa head" in command("check", tiny(), "-d", head).stdout
    refused = command("check", tiny(), "-d", head, "--method", "eagle", status=2)
    assert "method is eagle" in refused.stdout and "head for medusa" in refused.stdout
    assert command("pull", head).stdout == f"{head}\n"
    assert "is not a head" in command("pull", tiny(), "--target", tiny(), status=2).stderr
    converted = command("pull", head, "--target", tiny()).stdout.strip()

    plain = json.loads(run("--method", "none", "--json").stdout)
    for arguments in (["-d", head], ["-d", converted, "--method", "medusa", "--token-tree", "[(0,), (1,)]"]):
        drafted = json.loads(run(*arguments, "--no-adaptive", "--json").stdout)
        assert drafted["logits_digest"] == plain["logits_digest"] and drafted["stats"]["spec_draft_token_num"]
    assert "\x1b[35mmedusa" in run("-d", head, "--highlight").stderr
    assert "medusa" in json.loads(command("show", tiny(), "-d", head, "--json").stdout)["drafters"]

    assert re.search(rf"{re.escape(str(head))} +yes .* medusa", command("list").stdout)
    assert command("rm", head).stdout == f"Removed {converted}\n"


def test_check_judges_the_tuned_draft(command, tiny):
    draft = str(tiny(tokenizer_variant="tokens"))
    write_stored(
        tuned_file(tiny(), Knobs()), Tuned(knobs=Knobs(), timings=(), drafts_compared=True, draft=draft)
    )
    assert json.loads(command("check", tiny(), "--json", status=2).stdout)["draft"] == draft
