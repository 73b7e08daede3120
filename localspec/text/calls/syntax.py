"""From one description of a call format to its grammar, its parser and its writer, so that they agree."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from localspec.config.tools import Function
from localspec.grammar.lark import Lark, Marker, literal
from localspec.text.calls.arguments import ArgumentReader, Arguments, Json
from localspec.text.calls.parameters import Parameters
from localspec.text.markup import BLANKS, SPACE, Frame, Markers, Tag
from localspec.text.scanner import Reading, Scanner, Sink

_NAME = re.compile(r"[\w.-]*", re.ASCII)


class Syntax(NamedTuple):
    """How a family of models writes calls, in the patterns of `Markers.frame`.

    The first tag of `start`, or else of `call`, tells calls from text.
    """

    call: str  # with `$name` and `$arguments`
    start: str = ""  # before the first call
    between: str | None = "\n"  # None: a reply has one call
    end: str = ""  # after the last
    arguments: Callable[[Markers], Arguments] = Json
    also: tuple[str, ...] = ()  # other exact texts that models write in place of all before the first name
    bare: tuple[str, ...] = ()  # the same, up to `$name` and one more tag, if calls are only a whole reply
    header: str = ""  # exact text with `$name` before the first tag, if a call is a message to its function


class CallFormat:
    """A syntax in one model's vocabulary."""

    def __init__(self, syntax: Syntax, markers: Markers) -> None:
        before, _, rest = syntax.call.partition("$name")
        after, _, tail = rest.partition("$arguments")
        self.opening = markers.frame(syntax.start + before)  # up to the first name
        self.again = None if syntax.between is None else markers.frame(syntax.between + before)
        self.after_name, self.tail, self.end = map(markers.frame, (after, tail, syntax.end))
        self.arguments = syntax.arguments(markers)
        self.also, self.bare = [markers(text) for text in syntax.also], syntax.bare
        self._header, self._markers = syntax.header, markers
        self.can_write = hasattr(self.arguments, "write")

    def headed(self, names: Iterable[str]) -> list[Tag]:
        """The first tag, with each function's header before it."""
        pattern = self._header + self.opening.tags[0].text
        return [self._markers(pattern.replace("$name", name)) for name in names] if self._header else []

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Past calls, each a name and arguments, as the model would have written them."""
        spell = getattr(self.arguments, "write")  # noqa: B009
        each = [
            call["name"] + self.after_name.text + spell(call["arguments"]) + self.tail.text for call in calls
        ]
        return self.opening.text + (self.again or self.opening).text.join(each) + self.end.text


class Entry(NamedTuple):
    """A way into calls."""

    tag: Tag  # once it is written, a call must follow
    rest: str  # the expression for the rest of the reply
    before_name: Frame  # what is left of the text before the first name
    name: str | None = None  # if the tag has named the function


class Calls:
    """The calls that one reply may make. The grammar fixes all text after an entry's tag."""

    def __init__(self, lark: Lark, form: CallFormat, functions: Sequence[Function], several: bool) -> None:
        self._form, self.several = form, several and form.again is not None
        self._readers: dict[str, ArgumentReader] = {}
        arguments = {}
        for function in functions:
            expression, self._readers[function["name"]] = form.arguments.grammar(lark, Parameters(function))
            arguments[function["name"]] = f"{expression} {form.tail.expression}"
        call = lark.rule(
            *(f"{literal(name)} {form.after_name.expression} {rest}" for name, rest in arguments.items())
        )
        more = f"({form.again.expression} {call})*" if form.again and several else ""
        ending = lark.rule(f"{more} {form.end.expression or (SPACE if more else literal(''))}")

        def entry(tag: Tag, left: Frame) -> Entry:
            return Entry(tag, lark.rule(f"{left.expression} {call} {ending}"), left)

        opener, *later = form.opening.tags
        usual = entry(opener, form.opening.after(opener))
        self.entries = [usual, *(entry(tag, Frame([])) for tag in form.also)]
        self.entries += [usual._replace(tag=tag) for tag in form.headed(arguments)]
        # Reasoning may mention the opening tag, so there it takes the next tag too to begin a call.
        self.early = [usual]
        if later and opener.is_text and later[0].is_text:
            texts = dict.fromkeys(opener.text + gap + later[0].text for gap in ("\n", ""))
            self.early = [entry(Tag(Marker(text)), form.opening.after(later[0])) for text in texts]
        self.bare: list[Entry] = []
        for pattern in form.bare:
            left = form.after_name.after(form.after_name.tags[0]).expression
            for name, rest in arguments.items():
                tag = Tag(Marker(pattern.replace("$name", name)))
                self.bare.append(Entry(tag, lark.rule(f"{left} {rest} {ending}"), Frame([]), name))

    def read(self, entry: Entry, scanner: Scanner, called: Sink, arguments: Sink) -> Reading[None]:
        """Pass on each call's name, and its arguments as JSON text. Never returns."""
        form, name, before = self._form, entry.name, entry.before_name
        while True:
            after = form.after_name
            if name:
                after = after.after(after.tags[0])
            else:
                yield from before.read(scanner)
                yield from scanner.run(BLANKS)
                name = yield from scanner.run(_NAME)
            called(name)
            yield from after.read(scanner)
            yield from self._readers[name](scanner, arguments)
            yield from form.tail.read(scanner)
            if not form.again:
                yield from scanner.until([])
            name, before = None, form.again or before
