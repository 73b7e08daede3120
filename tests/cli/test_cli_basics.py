import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from command_line import Terminal, error_of, localspec

from localspec.cli import flags
from localspec.cli.app import COMMANDS, build_app
from localspec.cli.progress import Progress
from localspec.config import document
from localspec.config.options import RequestOptions
from localspec.engine.knobs import Knobs

DOCS = Path(__file__).parents[2] / "docs"
OWN_PAGES = {
    **dict.fromkeys(("bench", "verify", "sweep", "tune"), "measuring.md"),
    "serve": "server.md",
    "trim": "trim.md",
}


def code_words(page):
    spans = re.findall(r"`([^`\n]+)`", (DOCS / page).read_text("utf-8"))
    return {word for span in spans for word in re.findall(r"[\w-]+", span)}


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
@pytest.mark.slow
def test_help_imports_nothing_slow(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "localspec", *command, "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout.startswith("Usage: localspec") and "typer" in imported
    assert not imported & {"pydantic", "numpy", "llama_cpp", "rich", "yaml", "huggingface_hub", "jinja2"}


def test_version():
    done = localspec("--version")
    assert done.returncode == 0 and done.stdout.startswith("localspec ")


@pytest.mark.parametrize(
    "arguments", [["run", "--temprature", "0"], ["run", "--seed", "x"], ["runn"], ["rm"]]
)
@pytest.mark.slow
def test_bad_usage_exits_with_2(arguments):
    done = localspec(*arguments)
    assert (done.returncode, done.stdout) == (2, "") and "Error:" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--threads", "-1"], "--threads must be at least 0, not -1"),
        (["--draft-n-batch", "0"], "--draft-n-batch must be at least 1"),
        (["--n-draft", "0"], "--n-draft must be at least 1"),
        (["--temperature", "nan"], "--temperature must be a finite number"),
        (["--cache-type-k", "q9"], "--cache-type-k must be 'f16'"),
        (["--method", "medusa"], "--method is medusa, but no head is given"),
        (["--stop", ""], "--stop must be non-empty"),
        (["--raw", "--system", "x"], "cannot be used with --raw"),
        (["-m", ""], "--model must be a model key or a path"),
        (["-m", "smollm2_1_7"], "smollm2_1_7b"),
        (["-c", "[red]absent.yaml"], "[red]absent.yaml"),
    ],
)
@pytest.mark.slow
def test_a_bad_value_names_its_flag(arguments, message):
    assert message in error_of("run", "hi", *arguments)


def test_bad_yaml_names_the_line(tmp_path):
    (tmp_path / "c.yaml").write_text("models:\n\tlead: x\n")
    assert "c.yaml, line 2" in error_of("run", "hi", "-c", tmp_path / "c.yaml")


def test_every_setting_has_a_flag():
    keys = {flag.key for flag in flags.MODEL_FLAGS}
    assert keys >= {
        prefix + knob for knob in Knobs.model_fields for prefix in ("", "speculative_config.draft.")
    }
    options = {flag.key for flag in flags.REQUEST_FLAGS + flags.SHAPING_FLAGS + flags.LOGPROB_FLAGS}
    need_messages = {"tools", "tool_choice", "parallel_tool_calls", "continue_final_message"}
    assert options == set(RequestOptions.model_fields) - need_messages


@pytest.mark.parametrize("name", COMMANDS)
def test_the_docs_name_every_flag(name):
    command = typer.main.get_command(build_app()).commands[name]
    names = {name for item in command.params for name in item.opts + item.secondary_opts if name[0] == "-"}
    pages = ["cli.md", OWN_PAGES.get(name, "cli.md")]
    assert not (names | {name}).difference(*map(code_words, pages))


def test_the_docs_name_every_key():
    keys = {
        *document.MODEL_KEYS,
        *document.SPECULATIVE_KEYS,
        *document.SECTIONS,
        *document.INFERENCE_KEYS,
        *document.GENERATION_KEYS,
        *document.TIER_REQUEST_KEYS,
        "stream_output",
    }
    not_ours = {*document.AGENT_MODEL_KEYS, *document.VLLM_ONLY_KEYS, "tensor_parallel_size"}
    assert (
        not keys
        - not_ours
        - set().union(*map(code_words, ("settings.md", "drafters.md", "tools.md", "structured.md")))
    )


def test_controls_are_neutralised_on_a_terminal_only():
    text = "[bold]a\x1b[2J\x9b\x07\tb\n"
    command = [
        sys.executable,
        "-c",
        f"from localspec.cli import terminal as t; t.set_up(); t.write({text!r})",
    ]
    assert subprocess.run(command, capture_output=True).stdout.decode() == text
    with Terminal(command) as terminal:
        assert terminal.read_until() == "[bold]a\\x1b[2J\\x9b\\x07\tb\r\n"


def test_progress_in_a_log_is_a_few_lines_on_stderr(capsys):
    progress = Progress()
    for done in range(1001):
        progress("Downloading m.gguf", done * 10**6, 10**9)
    progress("Quantising", 0, None)
    out, err = capsys.readouterr()
    expected = [f"Downloading m.gguf: {percent}% of 1.00 GB" for percent in range(0, 101, 25)]
    assert (out, err.splitlines()) == ("", [*expected, "Quantising"])


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*DOCS.parent.glob("*.md"), *DOCS.rglob("*.md"), *DOCS.parent.glob("benchmarks/**/*.md")):
        for path, _, anchor in (
            each.partition("#") for each in re.findall(r"\]\((?!http)(.+?)\)", page.read_text("utf-8"))
        ):
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (
                    page,
                    anchor,
                )
