"""Reads YAML within fixed limits into dicts, lists, strings and None.

Scalars stay text until a setting gives them a type. YAML's own guesses would turn the stop string
`no` into false and the revision `1234567` into a number, and would leave `1e6` a string.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from localspec.encoding import decode_text
from localspec.errors import ConfigError, brief
from localspec.storage import read_up_to

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted with aliases expanded
_NULLS = ("", "~", "null")
_PLAIN_TAGS = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_LINE_START = re.compile(r"^[ \xa0]*(-[ \xa0]+)?([\w.-]+:[ \xa0]+)?", re.MULTILINE)
_TAB_HINT = "a tab cannot indent YAML; use spaces"


def load_yaml(path: Path) -> Any:
    """The one document in `path`, or None if the file is empty."""
    text = re.sub(r"\r\n?", "\n", decode_text(read_up_to(path, MAX_BYTES, "the config file")))
    # No parser takes the no-break spaces of a web page as indentation, or a tab before a line's comment.
    text = _LINE_START.sub(lambda found: found[0].replace("\xa0", " "), text.rstrip("\x1a\x00"))
    text = re.sub(r"^(\t[ \t]*(?=#)| *\t[ \t]*$)", "", text, flags=re.MULTILINE)
    try:
        return _Builder(text).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = min(mark.line, text.count("\n")) + 1 if mark else 1
        problem = _TAB_HINT if mark and text[mark.index : mark.index + 1] == "\t" else error.problem
        if error.context_mark and error.context_mark.line + 1 != line:
            problem = f"{problem} ({error.context} from line {error.context_mark.line + 1})"
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        problem = "a control character, which a text file does not have"
    raise ConfigError(f"{path}, line {line}: invalid YAML: {problem}.")


class _Builder:
    """A builder of values from parser events, so that limits stop the work early. No loader has those."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, Loader=yaml.CBaseLoader)
        self._anchors: dict[str, tuple[Any, int]] = {}  # the value and its expanded size
        self._count = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if value is not None and found is not None:
                    raise _problem(event, "a second document starts here")
                found = found if value is None else value
        return found

    def _value(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _problem(event, f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _problem(event, f"the alias *{event.anchor} has no finished anchor before it")
            value, size = self._anchors[event.anchor]
            self._spend(event, size)
            return value
        if event.tag and not _PLAIN_TAGS.fullmatch(event.tag):
            raise _problem(event, f"the tag {event.tag!r} is not supported")
        count_before = self._count
        self._spend(event, 1)
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            value = None if not event.style and event.value.lower() in _NULLS else event.value
        if event.anchor:
            self._anchors[event.anchor] = (value, self._count - count_before)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._value(event, depth)
            if not isinstance(key, str):
                raise _problem(event, "a key must be text")
            if key in own:
                raise _problem(event, f"the key {brief(key)} is given twice")
            value = self._value(next(self._events), depth)
            if key != "<<":
                own[key] = value
                continue
            for parent in value if isinstance(value, list) else [value]:
                if not isinstance(parent, dict):
                    raise _problem(event, "<< takes a mapping or a list of mappings")
                inherited.update({name: item for name, item in parent.items() if name not in inherited})
        return {**inherited, **own}

    def _spend(self, event: Any, size: int) -> None:
        self._count += size
        if self._count > MAX_VALUES:
            raise _problem(event, f"more than {MAX_VALUES:,} values once aliases are expanded")


def _problem(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
