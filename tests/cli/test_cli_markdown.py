import io
import os
import random
import re
import sys

import pytest
from fuzzing import fuzz, mutate_text
from screen import Emulator

from localspec.cli import markdown, terminal

DOCUMENT = """## Title

Some **bold** text, a List<T> and a [link](https://example.org/a).
A second line.

1. one

2. two
   - inner

```python
def f():

    return 1
```

| a | b |
|---|---|
| 1 | supercalifragilisticexpialidocious_supercalifragilistic |

> quoted

[1]: https://example.org/b
"""
OURS = re.compile(r"\x1b\[([\d;]*m|\d+A|[JK]|\?7[hl])")


class Tty(io.StringIO):
    def fileno(self):
        return 1


@pytest.fixture
def draw(monkeypatch):
    """`draw(pieces)` is the screen, and all that was written. A function among the pieces is called."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(markdown, "_REST", 0)
    monkeypatch.setattr(os, "get_terminal_size", lambda *_: os.terminal_size((50, 8)))

    def drawn(pieces, close=True):
        with monkeypatch.context() as patch:
            output = Tty()
            for name in ("stdout", "stderr"):
                patch.setattr(sys, name, output)
            patch.setattr(terminal, "is_terminal", lambda stream: stream is output)
            patch.setattr(terminal._Cursor, "window", ())
            patch.setattr(terminal._Cursor, "in_answer", False)
            writer = markdown.MarkdownWriter()
            for piece in pieces:
                piece() if callable(piece) else writer.write(piece)
            if close:
                writer.close()
        emulator = Emulator(50, 8)
        emulator.feed(output.getvalue().replace("\n", "\r\n").encode())
        return emulator, output.getvalue()

    return drawn


def test_markup_becomes_style_and_no_text_is_lost(draw):
    screen, _ = draw([DOCUMENT])
    assert "".join(cell.data for row in screen.cells()[1:4] for cell in row if cell.bold) == "bold"
    assert not re.search(r"\*\*|```|##|…", screen.text)
    for text in (
        "List<T>",
        "example.org/a",
        "\nA second line.\n",
        "\ndef f():\n\n    return 1\n",
        "example.org/b",
    ):
        assert text in screen.text
    assert draw(["1. a\n1. b\n1. c"])[0].text.split() == ["1", "a", "2", "b", "3", "c"]
    assert "deep" in draw(["> " * 30 + "deep"])[0].text


@pytest.mark.parametrize(
    "text", ["42.", "-", "1969. a\n1972. b", "2*3*4 and 2**3 + 4**2", "call __init__ first"]
)
def test_what_only_looks_like_markup_stays(draw, text):
    assert draw([text])[0].text == text


def test_text_shows_before_its_block_ends(draw):
    assert draw(["An **open** ", "paragraph"], close=False)[0].text == "An open paragraph"


@pytest.mark.parametrize("seed", range(3))
def test_the_screen_does_not_depend_on_the_chunks(draw, seed):
    cuts = sorted(random.Random(seed).sample(range(len(DOCUMENT)), 50))
    pieces = [DOCUMENT[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert draw(pieces)[0].cells() == draw([DOCUMENT])[0].cells()


def test_a_block_taller_than_the_screen_is_printed_once(draw):
    lines = [f"line {number}\n" for number in range(30)]
    assert draw(["```\n", *lines, "```\n"])[0].text == "".join(lines).rstrip()


def test_reasoning_is_dimmed_and_a_notice_is_not_drawn_over(draw):
    screen, raw = draw([lambda: terminal.aside("hmm"), "one", lambda: terminal.note("notice"), " two"])
    assert screen.text == "hmm\nnotice\none two" and "\x1b[2mhmm\x1b[0m" in raw


def test_fuzz_markdown(draw):
    """No text acts on the terminal."""
    words = ["\x1b[2J", "\x1b]8;;x\x07", "\x9b1m", "&#27;c", "&#13;", "&#12;", "\r", "\b", "[red]", "%1b"]
    links = "[a](http://x/\x1b\\) <http://x/%1b%9b%07> ![b&#12;](y) [c](<&#27;c>)\n```\x1b[2J\n\x1bc\n```\n"

    def check(text):
        half = len(text) // 2
        raw = draw([text[:half], text[half:]])[1]
        assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", OURS.sub("", re.sub(r"\r(?=\x1b)", "", raw)))
        assert max(map(int, re.findall(r"\x1b\[(\d+)A", raw)), default=0) < 8

    check(links + " ".join(words))
    fuzz(
        lambda rng: check(mutate_text(rng, links + DOCUMENT, words)[:2000].encode(errors="replace").decode()),
        15,
    )
