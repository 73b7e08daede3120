import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import COMMAND, TIMEOUT, Terminal, error_of, json_of, localspec, open_terminal
from systems import OWN_CONSOLE, posix, press_ctrl_c
from tiny import THINKING

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tiny):
    return ["run", "-m", str(tiny()), "--threads", "1", "--temperature", "0", "--max-tokens", "8"]


@pytest.fixture(scope="module")
def joined(run):
    """The digest of the answer when the whole prompt is an argument."""
    return json_of(*run, "Translate\n\ncafé\nau lait")["logits_digest"]


def test_text_goes_to_stdout_and_one_line_to_stderr(run, tiny):
    result = json_of(*run, "hello there")
    assert {"text", "token_ids", "finish_reason", "exact", "logits_digest", "stats"} <= set(result)
    done = localspec(*run, "hello", "there", "-d", tiny(), "--draft-threads", "1", "--no-adaptive")
    assert (done.returncode, done.stdout) == (0, result["text"].removesuffix("\n") + "\n")
    [line] = done.stderr.splitlines()
    assert line.startswith("8 tokens") and "drafted accepted (100%)" in line and line.endswith("| exact")


def test_a_config_file_with_flags_on_top(run, tiny, tmp_path):
    config = tmp_path / "agent.yaml"
    config.write_text(
        f"models: {{lead: {{path: {json.dumps(str(tiny()))}, n_threads: 1}}}}\nrouting: {{a: b}}\n"
        "generation: {max_tokens: 3, default_temperature: 0, stream_output: false}\n",
        "utf-8",
    )
    done = localspec("run", "hi", "-c", config, "--max-tokens", "8")
    assert done.stdout == localspec(*run, "hi").stdout != ""
    assert done.stderr.startswith(f"notice: {config}: localspec does not use routing.\n8 tokens")


def test_raw_and_system_change_the_prompt(run):
    raw, chat, system = (
        json_of(*run, "hi", *extra)["stats"]["prompt_tokens"]
        for extra in (["--raw"], [], ["--system", "Be brief"])
    )
    assert raw < chat < system


def test_raw_beats_the_files_system_message(run, tmp_path):
    (tmp_path / "c.yaml").write_text("generation: {system: Be brief}")
    with_file = json_of(*run, "hi", "--raw", "-c", tmp_path / "c.yaml")
    assert with_file["logits_digest"] == json_of(*run, "hi", "--raw")["logits_digest"]


@posix("arguments that are bytes")
def test_an_argument_in_another_encoding(run, joined):
    prompt = os.fsdecode("Translate\n\ncafé\nau lait".encode("cp1252"))
    assert json_of(*run, prompt)["logits_digest"] == joined


def test_top_logprobs_implies_json(run):
    result = json.loads(localspec(*run, "hi", "--top-logprobs", "2").stdout)
    assert len(result["logprobs"]) == len(result["token_ids"]) == 8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_stdin_is_added_to_the_prompt(run, joined, encoding):
    piped = "café\r\nau lait\r\n".encode(encoding)
    assert json_of(*run, "Translate", input=piped)["logits_digest"] == joined


@pytest.mark.parametrize("prompt", [[], ["-"]])
def test_stdin_alone_is_the_prompt(run, joined, prompt):
    assert json_of(*run, *prompt, input="Translate\n\ncafé\nau lait\n".encode())["logits_digest"] == joined


def test_no_stdin_leaves_it_unread(run, joined):
    assert json_of(*run, "Translate\n\ncafé\nau lait", "--no-stdin", input=b"more")["logits_digest"] == joined


@posix("a shell that closes a descriptor")
def test_closed_stdin(run, joined):
    command = shlex.join([*COMMAND, *run, "Translate\n\ncafé\nau lait", "--json"]) + " <&-"
    done = subprocess.run(command, shell=True, capture_output=True, timeout=TIMEOUT)
    assert json.loads(done.stdout)["logits_digest"] == joined


def test_a_pipe_is_read_to_its_end_and_a_terminal_is_told_of_the_wait(run, joined):
    ours, theirs = open_terminal()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": theirs}
    with (
        subprocess.Popen([*COMMAND, *run, "Translate", "--json"], **pipes) as process,
        os.fdopen(ours, "rb") as screen,
    ):
        os.close(theirs)
        process.stdin.write("café\n".encode())
        process.stdin.flush()
        assert any(b"Waiting for standard input" in line for line in screen)
        assert json.loads(process.communicate(b"au lait\n")[0])["logits_digest"] == joined


def test_a_reply_that_is_missing_or_cut_by_the_context_is_explained(run, tiny):
    thinker = ["-m", tiny(chat_template=THINKING), "--logit-bias", "354=100"]
    done = localspec(*run, "hi", *thinker)
    assert not done.stdout and "still thinking" in done.stderr and "--reasoning-budget" in done.stderr
    done = localspec(*run, "hi", *thinker, "--reasoning-budget", 2, "--max-tokens", 24)
    assert "quick" in done.stdout and "notice" not in done.stderr
    assert "no answer: the model ended" in localspec(*run, "hi", "--logit-bias", "3=100").stderr
    cut = localspec(*run, "hi", "--ignore-eos", "--context-length", 16, "--max-tokens", 99)
    assert "the context of 16 is full" in cut.stderr


@pytest.mark.parametrize("state", ["a file", "unknown user", "damaged", "folders for files", "unset"])
def test_a_path_runs_whatever_the_state_of_the_data_folder(run, joined, tiny, tmp_path, state):
    home, names = (
        tmp_path / "home",
        ("models.yaml", "selftest", "openings", "planner", "tuned", "hints", "hub"),
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LOCALSPEC_")}
    environment |= dict.fromkeys(
        ("HOME", "LOCALSPEC_HOME"), "~nobody-at-all" if state == "unknown user" else str(home)
    )
    if state == "a file":
        home.touch()
    elif state == "unset":
        del environment["HOME"], environment["LOCALSPEC_HOME"]
        (tmp_path / "sitecustomize.py").write_text("import pwd; pwd.getpwuid = {}.__getitem__")
        environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    else:
        home.mkdir()
        for name in names:
            (home / name).write_text("{[") if state == "damaged" else (home / name).mkdir()
    shutil.copy(tiny(), tmp_path / "model.gguf")
    result = json_of(*run, "Translate\n\ncafé\nau lait", "-m", "model.gguf", env=environment, cwd=tmp_path)
    assert result["logits_digest"] == joined


@pytest.mark.parametrize(
    ("piped", "message"),
    [
        (b"", "prompt is empty"),
        (b" \n", "prompt is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\0", "not text"),
        pytest.param(b"y\n" * (2**23 + 1), "16 MiB", id="endless"),
    ],
)
def test_unusable_stdin(run, piped, message):
    assert message in error_of(*run, input=piped)


def test_a_prompt_longer_than_the_context(run):
    assert "256" in error_of(*run, "--context-length", "256", "7 " * 400)


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"GGUF\x03\0\0\0\x09"])
def test_a_damaged_model_is_named(tmp_path, content):
    (tmp_path / "broken.gguf").write_bytes(content)
    assert "broken.gguf" in error_of("run", "hi", "-m", tmp_path / "broken.gguf")


def test_a_refused_pair_fails_or_runs_plainly(run, tiny):
    pair = [*run, "hi", "-d", tiny("mamba")]
    assert "mamba" in error_of(*pair)
    done = localspec(*pair, "--on-incompatible", "plain")
    assert done.returncode == 0 and done.stderr.startswith("notice:") and "is not used" in done.stderr
    done = localspec(*pair, "--on-incompatible", "plain", "--method", "draft_model")  # so no drafter is left
    assert done.returncode == 0 and done.stderr.startswith("notice:") and "nothing drafted" in done.stderr


def test_a_closed_pipe_is_quiet(run):
    ours, theirs = os.pipe()
    os.close(ours)
    done = localspec(*run, "hi", stdout=theirs)
    os.close(theirs)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_exits_with_1(run):
    with Path("/dev/full").open("wb") as full:
        done = localspec(*run, "hi", stdout=full)
    assert (done.returncode, done.stderr) == (1, "error: No space left on device.\n")


def test_ctrl_c_exits_with_130(run):
    command = [*COMMAND, *run, "hi", "--max-tokens", "100000", "--context-length", "32768", "--no-stdin"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **OWN_CONSOLE) as process:
        assert process.stdout.read(1)
        press_ctrl_c(process)
        _, stderr = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 130 and b"Traceback" not in stderr


def say(terminal, line):
    terminal.type(line + "\n")
    return terminal.read_until("\n> ")


def test_a_chat_remembers_until_it_is_cleared(run):
    with Terminal([*COMMAND, *run, "--json"], stdout=subprocess.PIPE) as terminal:
        terminal.read_until("\n> ")
        for line in ("hi", "hi", "", "/clear", "hi"):
            say(terminal, line)
        terminal.type("\x04")
        first, second, fresh = map(json.loads, terminal.process.stdout)
        assert terminal.process.wait(TIMEOUT) == 0
    assert second["stats"]["prompt_tokens"] > first["stats"]["prompt_tokens"]
    assert fresh["logits_digest"] == first["logits_digest"] != second["logits_digest"]


def test_a_chat_outlives_a_full_context(run):
    with Terminal([*COMMAND, *run, "--context-length", "256"], stdout=subprocess.DEVNULL) as terminal:
        terminal.read_until("\n> ")
        assert "error:" in say(terminal, "7" * 400)
        assert "forgotten" not in say(terminal, "7" * 150)
        assert "oldest 2 messages are forgotten" in say(terminal, "8" * 150)
        terminal.type("/exit\n")
        assert terminal.process.wait(TIMEOUT) == 0


def test_a_plain_answer_imports_only_what_it_needs(run):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *run, "hi", "--no-stdin"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "llama_cpp" in imported
    late = {"rich", "prompt_toolkit", "huggingface_hub", "llguidance", "gguf", "localspec.grammar.enforce"}
    assert not imported & late
