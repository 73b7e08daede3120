"""Translates llama.cpp's GBNF into llguidance's Lark, keeping its meaning.

llguidance's own converter turns rules into lexemes, which match greedily: after `ws ::= [ \\n]*` a line break
can never come. Here a grammar without recursion becomes one lexeme, and in any other each character is one.
"""

import re
from graphlib import CycleError, TopologicalSorter

from localspec.errors import SettingError, brief

MAX_NESTING = 24  # of brackets

_CHARACTER = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[^xuU])|[^\\]"
_WORDS = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*)
    |(?P<head>[\w-]+)[ \t]*::=
    |(?P<name>[\w-]+)
    |"(?P<text>(?:\\.|[^"\\])*)"
    |\[(?P<set>(?:\\.|[^\]\\])*)\]
    |(?P<token>!?<[^<>\s]+>)
    |(?P<repeat>[*+?]|\{\s*\d{1,6}\s*(?:,\s*\d{0,6}\s*)?\})
    |(?P<sign>[.|()])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{sign: sign for sign in '\\"[]-^/'}}


def gbnf_to_lark(text: str) -> str:
    reader = _Reader(text)
    reader.read()
    return reader.lark()


def regex_literal(text: str) -> str:
    """A regular expression for just this text, safe between Lark's slashes."""
    return "".join(c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._bodies: dict[str, str] = {}  # in Lark, with a NUL before the number of each rule used
        self._numbers = {"root": 0}
        self._uses: dict[str, dict[str, int]] = {}  # the rules that each rule uses, and where
        self._rule = ""
        self._groups: list[list[list[str]]] = []  # for each open bracket, its alternatives' items
        self._names_tokens = False

    def read(self) -> None:
        while self._at < len(self._text):
            word = _WORDS.match(self._text, self._at)
            if not word or not word.lastgroup:
                raise self._refuse(f"cannot be read from {brief(self._text[self._at : self._at + 20])} on.")
            if word.lastgroup != "blank":
                self._take(word.lastgroup, word[word.lastgroup])
            self._at = word.end()
        self._end_rule()

    def lark(self) -> str:
        if "root" not in self._bodies:
            raise SettingError("grammar", "has no rule named root, which is where GBNF starts.")
        for used in self._uses.values():
            for name, self._at in used.items():
                if name not in self._bodies:
                    raise self._refuse(f"uses the rule {brief(name)}, which is not defined.")
        try:
            TopologicalSorter(self._uses).prepare()
            prefix = "r" if self._names_tokens else "R"
        except CycleError:
            prefix = "r"
        rules = (f"\0{self._numbers[name]}: {body}" for name, body in self._bodies.items())
        return "\n".join(["start: \0" + "0", *rules]).replace("\0", prefix)

    def _take(self, kind: str, word: str) -> None:
        if kind == "head":
            self._end_rule()
            self._rule, self._groups, self._uses[word] = word, [[[]]], {}
            self._numbers.setdefault(word, len(self._numbers))
            return
        if not self._groups:
            raise self._refuse("must start with a rule, as in: root ::= ...")
        items = self._groups[-1][-1]
        if kind == "name":
            self._uses[self._rule].setdefault(word, self._at)
            items.append(f"\0{self._numbers.setdefault(word, len(self._numbers))}")
        elif kind == "text":
            characters = " ".join(f"/{regex_literal(c)}/" for c, _ in self._characters(word))
            items.append(characters or '""')
        elif kind == "set":
            items.append(self._set(word))
        elif kind == "token":
            items.append(self._token(word))
        elif kind == "repeat":
            self._repeat(items, "".join(word.split()))
        elif word == ".":
            items.append("/(?s:.)/")
        elif word == "|":
            self._groups[-1].append([])
        elif word == "(":
            self._groups.append([[]])
            if len(self._groups) > MAX_NESTING:
                raise self._refuse(f"has brackets more than {MAX_NESTING} deep. Move some into a rule.")
        elif len(self._groups) == 1:
            raise self._refuse("closes a bracket that is not open.")
        else:
            inner = _alternatives(self._groups.pop())
            self._groups[-1][-1].append(f"({inner})")

    def _end_rule(self) -> None:
        if len(self._groups) > 1:
            raise self._refuse(f"needs a closing bracket in the rule {brief(self._rule)}.")
        if self._groups:
            self._bodies[self._rule] = _alternatives(self._groups[0])

    def _repeat(self, items: list[str], word: str) -> None:
        counts = [int(count) for count in re.findall(r"\d+", word)]
        if not items or counts != sorted(counts):
            raise self._refuse(f"cannot repeat with {word}.")
        item = items[-1]
        single = item[-1] == ")" or (" " not in item and item[-1] not in "*+?}")
        items[-1] = '""' if word in ("{0}", "{0,0}") else item + word if single else f"({item}){word}"

    def _token(self, word: str) -> str:
        self._names_tokens = True
        if not word.startswith("!"):
            return word
        if not word.startswith("!<["):
            raise self._refuse(f"can exclude a token only by its id, as in !<[42]>, not {brief(word)}.")
        return f"<[^{word[3:]}"

    def _set(self, word: str) -> str:
        characters, ranges = self._characters(word.removeprefix("^")), ""
        while characters:
            spans = len(characters) > 2 and characters[1] == ("-", False)
            (low, _), (high, _) = characters[0], characters[2 if spans else 0]
            if low > high:
                raise self._refuse(f"has a range that runs backwards in {brief(word)}.")
            ranges += f"{regex_literal(low)}-{regex_literal(high)}"
            del characters[: 3 if spans else 1]
        if not ranges and not word:
            raise self._refuse("has an empty set of characters.")
        return f"/[{'^' * word.startswith('^')}{ranges}]/" if ranges else "/(?s:.)/"

    def _characters(self, word: str) -> list[tuple[str, bool]]:
        """Each character, and whether it was escaped."""
        written = re.findall(_CHARACTER, word, re.DOTALL)
        codes = [
            int(c[2:], 16) if len(c) > 2 else ord(_ESCAPES.get(c[-1], c[-1]) if c[1:] else c) for c in written
        ]
        unknown = "".join(written) != word or any(len(c) == 2 and c[1] not in _ESCAPES for c in written)
        if unknown or any(code > 0x10FFFF or 0xD800 <= code <= 0xDFFF for code in codes):
            raise self._refuse(f"has a bad escape in {brief(word)}.")
        return [(chr(code), len(c) > 1) for code, c in zip(codes, written, strict=True)]

    def _refuse(self, problem: str) -> SettingError:
        line = self._text.count("\n", 0, self._at) + 1
        return SettingError("grammar", f"at line {line} {problem}")


def _alternatives(group: list[list[str]]) -> str:
    return " | ".join(" ".join(items) or '""' for items in group)
