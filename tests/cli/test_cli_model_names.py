import os
import shlex
import subprocess
import sys

import pytest
from command_line import COMMAND, TIMEOUT, error_of, json_of, localspec
from systems import posix

from localspec.cli.model_names import complete_stored, split_model


@pytest.mark.parametrize(
    "line",
    [
        "smollm2_135m why is the sky blue",
        "SmolLM2_135M:q4_0 -",
        "models/absent.gguf hi",
        "hf.co/owner/repo hi",
        "owner/repo:q4_0 hi",
        "Qwen/Qwen3-0.6B hi",
        "ollama:mine hi",
        "primary 'why is the sky blue'",
        "smollm2_135 hi",
        "qwen2.5:7b hi",
        "phi9:3b hi",
    ],
)
def test_a_first_word_that_is_a_model(line):
    words = shlex.split(line)
    assert split_model(words) == (words[0], words[1:])


@pytest.mark.parametrize(
    ("line", "hinted"),
    [
        ("hello there", False),
        ("TCP/IP 'in a few words'", False),
        ("Summarise: 'some text'", False),
        ("'what is model.gguf' exactly", False),
        ("tests 'are what?'", False),
        ("12:30 'is when?'", False),
        ("https://huggingface.co/datasets/a/b 'is what?'", False),
        ("primary colours", True),
        ("qwen3 is made by whom", True),
        ("smollm2_135m", True),
    ],
)
def test_a_prompt_stays_a_prompt(line, hinted, capsys):
    words = shlex.split(line)
    assert split_model(words) == (None, words)
    assert (f"-m {words[0]}" in capsys.readouterr().err) == hinted


def test_a_model_of_ollamas_runs_by_its_name(monkeypatch, tmp_path):
    manifest = tmp_path / "manifests/registry.ollama.ai/library/mistral/latest"
    for file in (manifest, tmp_path / "blobs/sha256-1"):
        file.parent.mkdir(parents=True)
        file.write_text(
            '{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1"}]}'
        )
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    assert split_model(["mistral", "why so?"]) == ("ollama:mistral:latest", ["why so?"])
    assert split_model(["mistral", "blows", "where?"])[0] is None


@pytest.mark.slow
def test_run_takes_the_model_first(tiny):
    flags = ["--threads", 1, "--temperature", 0, "--max-tokens", 4]
    first, flagged = (json_of("run", *model, "hi", "there", *flags) for model in ([tiny()], ["-m", tiny()]))
    assert first["logits_digest"] == flagged["logits_digest"]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("smollm2_135", "smollm2_135m"), ("qwen2.5:7b", "qwen2_5_7b"), ("smollm2_135m:q4km", "q4_k_m")],
)
@pytest.mark.slow
def test_a_wrong_name_gets_the_nearest(name, nearest):
    assert f"Did you mean '{nearest}" in error_of("run", name, "hi")


def test_a_wrong_command_gets_the_nearest():
    assert "Did you mean 'pull'" in localspec("pul").stderr


@pytest.fixture
def stored(localspec_home):
    snapshot = localspec_home / "hub/models--owner--mine/snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot / "mine-q4_0.gguf").touch()


def test_rm_completes_only_what_is_stored(stored):
    assert complete_stored("") == ["owner/mine:q4_0"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["run", "smollm2_13"], ["smollm2_135m"]),
        (["run", "hello", "smollm2_13"], []),
        (["serve", "--draft", "=", "own"], ["owner/mine:q4_0"]),
        (["pull", "smollm2_135m", ":", "q4_k"], ["q4_k_m", "q4_k_s"]),
        (["run", "-m", "owner/mine", ":"], ["q4_0"]),
    ],
    ids=str,
)
@pytest.mark.slow
@posix("bash and a shell script")
def test_bash_completes_models_without_slow_or_networked_modules(stored, tmp_path, words, expected):
    program = tmp_path / "localspec"
    program.write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, "-X", "importtime", *COMMAND[1:]])} "$@"\n'
    )
    program.chmod(0o755)
    script = f"""eval "$(_LOCALSPEC_COMPLETE=source_bash localspec 2>/dev/null)"
        COMP_WORDS=(localspec {shlex.join(words)}) COMP_CWORD={len(words)}
        _localspec_completion localspec; echo "${{COMPREPLY[@]}}" """
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, env=variables, timeout=TIMEOUT
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.split() == expected and "typer" in imported
    assert not imported & {"huggingface_hub", "httpx", "llama_cpp", "numpy", "rich"}
