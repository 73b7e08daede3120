import re

import pytest
from command_line import error_of, localspec

from localspec.cli import terminal


@pytest.mark.slow
def test_guessed_tokens_are_coloured_with_a_legend(tiny):
    run = ["run", "hi", "-m", tiny(), "--threads", 1, "--temperature", 0, "--max-tokens", 12, "--no-adaptive"]
    done = localspec(*run, "-d", tiny(), "--method", "draft_model", "--highlight")
    assert "\x1b[35m" in done.stdout and "\x1b[35mdraft_model" in done.stderr
    assert "\x1b" not in re.sub(r"\x1b\[(35|0)m", "", done.stdout)


def test_text_cannot_add_escapes_even_in_a_pipe(capsys):
    terminal.write("\x1b[2J", 32)
    terminal.write("\x9b1m\n", 0)
    assert capsys.readouterr().out == "\x1b[32m\\x1b[2J\x1b[0m\\x9b1m\n"


def test_json_cannot_be_highlighted():
    assert "--json" in error_of("run", "hi", "--highlight", "--json")
