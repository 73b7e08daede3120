"""Runs the measuring commands in this process, and makes what they need."""

import json
import shutil
from pathlib import Path

import gguf
from typer.testing import CliRunner

from localspec.cli.app import build_app

SMALL = ("--threads", 1, "--context-length", 512, "--max-tokens", 8)


def invoke(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


def report_of(*arguments):
    done = invoke(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def refusal_of(*arguments, status=2) -> str:
    done = invoke(*arguments)
    assert (done.exit_code, done.stdout) == (status, ""), done.stderr
    return done.stderr.splitlines()[-1]


def ascii_only(source: Path, path: Path) -> Path:
    """A copy of an f32 model that greedily says only letters: llama-server fails on broken UTF-8."""
    shutil.copy(source, path)
    reader = gguf.GGUFReader(path, "r+")
    [head] = (tensor for tensor in reader.tensors if tensor.name == "output.weight")
    for token, text in enumerate(reader.fields["tokenizer.ggml.tokens"].contents()):
        if not (text.isascii() and text.isalpha()):
            head.data[token] = 0
    reader.data.flush()
    return path


def prompts_file(folder: Path, *records) -> Path:
    records = records or ({"workload": "chat", "prompt": "Hello"}, {"workload": "edit", "prompt": "a b a b"})
    path = folder / "prompts.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
