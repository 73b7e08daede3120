"""The fixed text around reasoning and calls, as a grammar writes it and as a parser reads it."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from localspec.grammar.lark import ANY, Lark, Marker, marker
from localspec.text.scanner import Reading, Scanner

SPACE = "/[ \\n]{1,2}/?"  # in a grammar
BLANKS = re.compile("[ \n]*")  # in a parser

_PIECES = re.compile(r"(\(\(.*?\)\)|\$id|\$to|~|[ \n]+)", re.DOTALL)


class Tag:
    """Exact text with a meaning in a reply. Parts of it may be control tokens."""

    def __init__(self, *parts: Marker) -> None:
        self.parts = parts
        self.text = "".join(part.text for part in parts)
        self.symbol = "".join(part.symbol for part in parts)  # what the parser looks for
        self.expression = " ".join(map(marker, parts))
        self.is_text = all(part.token is None for part in parts)

    def at_once(self, lark: Lark) -> str:
        """The tag, taken as one as soon as it is complete, though free text could go on."""
        return lark.at_once(self.parts[0]) if self.is_text else self.expression

    def through(self, lark: Lark) -> str:
        """Any text, up to and including the tag."""
        first, *rest = self.parts
        # Text that leads up to a control token, as `<` does in DeepSeek's tags, commits to nothing yet.
        leads = first.token is None and rest
        start = lark.terminal(f"{ANY} {marker(first)}") if leads else lark.through(first)
        return " ".join([start, *map(marker, rest)])


class Slack(NamedTuple):
    """A place where models differ. The parser passes over it."""

    text: str  # the usual spelling
    expression: str


class Frame:
    """A sequence of tags, with slack between them."""

    def __init__(self, pieces: Sequence[Tag | Slack]) -> None:
        self.pieces = pieces
        self.tags = [piece for piece in pieces if isinstance(piece, Tag)]
        self.text = "".join(piece.text for piece in pieces)
        self.expression = " ".join(piece.expression for piece in pieces)

    def after(self, tag: Tag) -> "Frame":
        return Frame(self.pieces[self.pieces.index(tag) + 1 :])

    def read(self, scanner: Scanner) -> Reading[None]:
        """Skip to the end of the last tag. The grammar has made sure that they all come."""
        for tag in self.tags:
            yield from scanner.until([tag.symbol])


class Markers:
    """The maker of one model's tags and frames."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._control_ids = control_ids
        self.symbols: dict[int, str] = {}  # by token id

    def __call__(self, text: str) -> Tag:
        inside = sorted((each for each in self._control_ids if each in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, inside))})", text) if inside else [text]
        return Tag(*(self._marker(part) for part in parts if part))

    def frame(self, pattern: str) -> Frame:
        """White space may be left out, `~` is room for some, and `·` and `¶` must be there.

        Those are a space and a line break. `((text))` is optional, `$id` is a short word of the model's
        choice, and `$to` is a function's name where it does not count.
        """
        return Frame([self._piece(piece) for piece in _PIECES.split(pattern) if piece])

    def _piece(self, text: str) -> Tag | Slack:
        if text.startswith("(("):
            return Slack("", f"({self.frame(text[2:-2]).expression})?")
        if text == "$id":
            return Slack("0", "/[A-Za-z0-9_-]{1,40}/")
        if text == "$to":
            return Slack("", "/[A-Za-z0-9_.-]{1,128}/")
        if text == " ":
            return Slack(text, '" "?')
        if text == "~" or text.isspace():
            return Slack(text.strip("~"), SPACE if len(text) <= 2 else f"/[ \\n]{{1,{len(text)}}}/?")
        return self(text.replace("·", " ").replace("¶", "\n"))

    def _marker(self, text: str) -> Marker:
        token = self._control_ids.get(text)
        if token is None:
            return Marker(text)
        return Marker(text, token, self.symbols.setdefault(token, chr(0xD800 + len(self.symbols))))
