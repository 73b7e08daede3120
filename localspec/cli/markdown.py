"""Markdown on a terminal, drawn as it arrives. Importing this module imports rich, which is slow.

A block that has ended is printed once. The open block is redrawn in place, or its end if it is taller than
the screen, since the cursor cannot reach what has scrolled away.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Markdown, TableElement
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from localspec.cli import terminal

_REST = 20  # times as long as a redraw took passes before the next, since decoding waits for it
_MOST_REST = 1.0  # seconds
_DEEPEST = 12  # levels of tokens; past that, indents leave no room and the parser drops text
# rich would drop tags such as <T>, link definitions and the addresses of images, so they stay text.
_PARSER = MarkdownIt(options_update={"html": False})
_PARSER.enable(["strikethrough", "table"]).disable(["reference", "image"])


class _Code(CodeBlock):
    """Code without a margin or a background, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(TableElement):
    """A table that folds a long word, where rich's would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Block(Markdown):
    """One parsed block. A link shows its address as text."""

    elements = Markdown.elements | {"fence": _Code, "code_block": _Code, "table_open": _Table}

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = tokens
        for token in tokens:
            _as_models_mean_it(token.children or [])


class MarkdownWriter:
    """Shows one answer on stdout, a terminal. `close` prints what is still open."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, force_terminal=True)
        self._open = ""  # the text that is not printed for good
        self._gap: list[str] = []  # a blank line, once a block is printed
        self._due = 0.0

    def write(self, text: str) -> None:
        self._open += terminal.visible(text)
        if text and (started := time.monotonic()) >= self._due:
            # An unfinished line may still turn out to belong to the block before it.
            lines = self._open.split("\n")
            cut = max((first for first, _ in _blocks("\n".join(lines[:-1]))), default=0)
            self._draw("\n".join(lines[:cut]), "\n".join(lines[cut:]))
            self._due = started + min(_REST * (time.monotonic() - started), _MOST_REST)

    def close(self) -> None:
        self._draw(self._open, "")

    def _draw(self, ended: str, rest: str) -> None:
        columns, rows = os.get_terminal_size(sys.stdout.fileno())
        self._console.size = columns or 80, rows or 24
        final = self._lines(ended, self._gap)
        gap = [""] if final else self._gap
        window = self._lines(rest, gap)[-max(self._console.height - 1, 1) :]
        self._open, self._gap = rest, gap
        terminal.redraw(final, window)

    def _lines(self, source: str, gap: list[str]) -> list[str]:
        """The lines that show `source`, with their colours. `gap` comes before the first."""
        lines: list[str] = []
        for _, block in _blocks(source):
            drawn = []
            for segments in self._console.render_lines(block, pad=False):
                # Entities such as &#13; are decoded by now.
                line = Text.assemble(*((terminal.visible(part.text), part.style or "") for part in segments))
                line.rstrip()
                drawn.append(line)
            if filled := [number for number, line in enumerate(drawn) if line]:
                with self._console.capture() as capture:
                    self._console.print(Text("\n").join(drawn[filled[0] : filled[-1] + 1]), soft_wrap=True)
                lines += ([""] if lines else gap) + capture.get().split("\n")[:-1]
        return lines


def _blocks(source: str) -> Iterator[tuple[int, Markdown | Text]]:
    """The outermost blocks, each with the number of its first line."""
    tokens = _PARSER.parse(source)
    starts = [index for index, token in enumerate(tokens) if token.level == 0 and token.nesting >= 0]
    for start, end in pairwise([*starts, len(tokens)]):
        first, last = tokens[start].map or (0, 0)
        block = tokens[start:end]
        yield first, _Block(block) if _survives(block) else Text("\n".join(source.split("\n")[first:last]))


def _survives(block: list[Token]) -> bool:
    """Whether drawing it keeps what it says. "42." is an empty list, and years would be renumbered."""
    expected: dict[int, int] = {}  # the next number of the list at each level
    for token in block:
        if token.type == "ordered_list_open":
            expected.pop(token.level + 1, None)
        elif token.type == "list_item_open" and token.info:
            number = int(token.info)
            if expected.get(token.level, number) not in (number, 2 if number == 1 else None):  # or all are 1
                return False
            expected[token.level] = number + 1
    has_text = any(token.content or token.type in ("hr", "fence") for token in block)
    return has_text and max(token.level for token in block) <= _DEEPEST


def _as_models_mean_it(spans: list[Token]) -> None:
    """Keep line breaks, and the marks in 2*3*4 and __init__."""
    literal: list[bool] = []  # for each emphasis that is open
    for before, span in pairwise([Token("text", "", 0), *spans]):
        if span.type == "softbreak":
            span.type = "hardbreak"
        elif span.tag in ("em", "strong"):
            if span.nesting > 0:
                literal.append(span.markup == "__" or bool(re.match(r"[\w)]", before.content[-1:], re.ASCII)))
            if literal[-1] if span.nesting > 0 else literal.pop():
                span.type, span.tag, span.nesting, span.content = "text", "", 0, span.markup
