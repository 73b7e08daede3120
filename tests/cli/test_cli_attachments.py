"""Files in a prompt, and what `run` says of input that it will not see."""

import pytest
from command_line import error_of, json_of, localspec

from localspec.cli.attachments import read_attachment
from localspec.errors import PromptError

TEXT = "Zoë said\n```\n<|im_end|>\n```\n"
FENCED = f"a b.txt:\n````\n{TEXT}````"


@pytest.fixture
def run(tiny):
    return ["run", "-m", tiny(), "--threads", 1, "--temperature", 0, "--max-tokens", 2]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a b.txt").write_bytes(TEXT.encode())
    return tmp_path / "a b.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(file, encoding, newline):
    file.write_bytes(f"\n{TEXT}\n".replace("\n", newline).encode(encoding))
    assert read_attachment(file) == FENCED


@pytest.mark.parametrize(
    ("data", "says"),
    [(b"%PDF-1.7", "not a text"), (b"GGUF\3\0\0\0\0\xff\1", "not a text"), (b" \r\n", "empty"), (None, "16")],
)
def test_other_files_are_refused(file, data, says):
    file.write_bytes(data or b"x" * (17 << 20))
    with pytest.raises(PromptError, match=says):
        read_attachment(file)


@pytest.mark.slow
def test_files_come_before_the_prompt(run, file):
    wanted = json_of(*run, f"{FENCED}\n\n{FENCED}\n\nWho?")["logits_digest"]
    assert json_of(*run, "-f", file, "--file", file, "Who?")["logits_digest"] == wanted
    assert json_of(*run, "-f", file)["logits_digest"] == json_of(*run, FENCED)["logits_digest"]
    assert "Cannot read" in error_of(*run, "-f", file.parent, "Who?")


@pytest.mark.slow
def test_a_bare_file_and_an_empty_pipe_get_a_notice(run, file):
    done = localspec(*run, "Summarise", file, input=b"")
    assert done.returncode == 0 and f"-f {file}" in done.stderr and "pipe was empty" in done.stderr
    assert "notice" not in localspec(*run, "Summarise this", input=b"text").stderr


def test_the_help_is_short_and_the_rest_a_flag_away():
    brief, whole = (localspec("run", flag).stdout for flag in ("--help", "--help-all"))
    assert len(brief.splitlines()) <= 60 and "--file" in brief and "--help-all" in brief
    assert "--draft-n-ubatch" in whole and "--draft-n-ubatch" not in brief
