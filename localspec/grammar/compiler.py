"""Compiles a request's constraint for one vocabulary, with llguidance. Every kind becomes Lark first."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Protocol

from localspec.engine import GrammarTokens, Spelling, on_stack_of
from localspec.errors import SettingError
from localspec.grammar.cursor import Grammar
from localspec.grammar.gbnf import gbnf_to_lark, regex_literal

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

__all__ = ["Grammar", "Grammars"]

CACHED = 16  # compiled grammars
TOOL_SECONDS = 10  # of CPU time, to check the schemas of one request's tools

_SHORT = 200  # characters of an expression whose check is worth remembering
_GBNF = re.compile(r"(?:\s|#[^\n]*\n)*[\w-]+[ \t]*::=")


class Constrained(Protocol):
    """The options of a request that limit its tokens."""

    @property
    def json_schema(self) -> Any: ...
    @property
    def json_object(self) -> bool: ...
    @property
    def regex(self) -> str | None: ...
    @property
    def choices(self) -> Sequence[str] | None: ...
    @property
    def grammar(self) -> str | None: ...
    @property
    def logit_bias(self) -> Mapping[int, float] | None: ...


class _LateError(Exception):
    """Time is up. Unlike a `SettingError`, it does not lead to a try with a simpler schema."""


class Grammars:
    """A vocabulary's compiler and cache of grammars. It is built on first use. Threads may share one."""

    def __init__(self, vocabulary: Spelling) -> None:
        self._vocabulary = vocabulary
        self._tokens: GrammarTokens | None = None
        self._compiled: OrderedDict[str, Grammar] = OrderedDict()
        self._lock = threading.Lock()

    def for_options(self, options: Constrained) -> Grammar | None:
        """The grammar of the options' constraint, if they have one."""
        self.check_biases(options)
        expression = self.expression(options)
        return None if expression is None else self.lark(f"start: {expression}")

    def check_biases(self, options: Constrained) -> None:
        if options.logit_bias and (token := max(options.logit_bias)) >= self._vocabulary.size:
            last = self._vocabulary.size - 1
            raise SettingError("logit_bias", f"names token {token}, but this model's ids end at {last}.")

    def expression(self, options: Constrained) -> str | None:
        """The options' constraint, checked, as the body of a Lark rule."""
        if options.json_schema is not None:
            return self.check_schema(options.json_schema, "json_schema")
        if options.json_object:
            return self.check_schema({"type": "object"}, "json_object")
        if options.regex is not None:
            from llguidance import regex_to_lark

            if (len(options.regex) - len(options.regex.rstrip("\\"))) % 2:
                raise SettingError("regex", "cannot end in a lone backslash.")
            return self._checked_regex(regex_to_lark(options.regex, "dw"), "regex")
        if options.choices is not None:
            return self._checked_regex("|".join(map(regex_literal, options.choices)), "choices")
        return None if options.grammar is None else self._checked_grammar(options.grammar)

    def check_schema(self, schema: Any, where: str) -> str:
        """A JSON schema as the body of a Lark rule. An error starts with `where` and the place."""
        from localspec.grammar.enforce import Enforcer  # late, like llguidance: most runs have no schema

        return Enforcer(where, _problem_of, self._failure_of).exact(schema)

    def check_arguments(
        self, schema: Mapping[str, Any], where: str, strict: bool, began: float | None = None
    ) -> str:
        """As `check_schema`, for a function. Unless it is `strict`, what cannot be enforced is left out.

        `began` is the `time.thread_time()` at which the work on the request's tools began.
        """
        from localspec.grammar.enforce import Enforcer

        deadline = (time.thread_time() if began is None else began) + TOOL_SECONDS

        def in_time(ask: Callable[[str], str | None], expression: str) -> str | None:
            if time.thread_time() > deadline:
                raise _LateError
            return ask(expression)

        enforcer = Enforcer(where, partial(in_time, _problem_of), partial(in_time, self._failure_of), True)
        try:
            return enforcer.exact(schema) if strict else enforcer.nearest(schema)
        except _LateError:
            problem = f"take more than {TOOL_SECONDS} s to check. Give fewer or simpler tools."
            raise SettingError("tools", problem) from None

    def lark(self, text: str, where: str = "grammar") -> Grammar:
        """Compile a Lark grammar. It can name any token as <[id]>, and a control token by its text."""
        grammar = self._compile(text, _deep_matcher)
        if isinstance(grammar, str):
            line = re.search(r"\b(\d+)\(\d+\): ", grammar) if where == "grammar" else None
            place = f"at line {line[1]} " if line else ""
            raise SettingError(where, f"{place}cannot be used: {_problem(grammar)}.")
        return grammar

    def _checked_regex(self, regex: str, where: str) -> str:
        expression = f"/{regex}/" if regex else '""'
        self.lark(f"start: {expression}", where)
        return expression

    def _checked_grammar(self, text: str) -> str:
        from localspec.grammar.lark_check import checked_lark

        text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        if text.lstrip().startswith("{"):
            raise SettingError("grammar", "must be GBNF or Lark. For a JSON schema, use json_schema.")
        gbnf = _GBNF.match(text)
        text = checked_lark(gbnf_to_lark(text) if gbnf else text, self.check_schema)
        try:
            self.lark(text, "GBNF" if gbnf else "grammar")  # a translation's lines are not the user's
        except SettingError as error:
            raise SettingError("grammar", error.problem) from None
        return f"%lark {{\n{text}\n}}"

    def _failure_of(self, expression: str) -> str | None:
        grammar = self._compile(f"start: {expression}", _matcher)  # on this thread, whose time is counted
        return _problem(grammar) if isinstance(grammar, str) else None

    def _compile(self, text: str, matcher: Callable[["LLTokenizer", str], "LLMatcher"]) -> Grammar | str:
        """The grammar, or llguidance's report on it."""
        with self._lock:
            tokens = self._tokens = self._tokens or GrammarTokens(self._vocabulary)
            if text in self._compiled:
                self._compiled.move_to_end(text)
                return self._compiled[text]
        grammar = Grammar(tokens, partial(matcher, tokens.tokenizer, text))
        first = grammar.start.deep_copy()
        first.compute_bitmask()  # some grammars turn out to allow nothing, or too much work, only here
        if first.is_error():
            return first.get_error()
        with self._lock:
            self._compiled[text] = grammar
            if len(self._compiled) > CACHED:
                self._compiled.popitem(last=False)
        return grammar


def _limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(step_max_items=5_000_000, max_lexer_states=50_000, verbose_errors=False)


def _matcher(tokenizer: "LLTokenizer", text: str) -> "LLMatcher":
    from llguidance import LLMatcher

    unforced = f'{text}\n%llguidance {{"no_forcing": true}}'  # `Place` finds forced text, within a limit
    return LLMatcher(tokenizer, unforced, log_level=0, limits=_limits())


def _deep_matcher(tokenizer: "LLTokenizer", text: str) -> "LLMatcher":
    """With stack for the longest chain of rules that `lark_check` allows."""
    refusal = SettingError("grammar", "needs more memory than the system gives. Free some, and try again.")
    return on_stack_of(32, partial(_matcher, tokenizer, text), refusal)


def _problem_of(expression: str) -> str | None:
    return _remembered(expression) if len(expression) <= _SHORT else _validate(expression)


def _validate(expression: str) -> str | None:
    from llguidance import LLMatcher

    report = LLMatcher.validate_grammar(f"start: {expression}", limits=_limits())
    return _problem(report) if report else None


_remembered = lru_cache(4096)(_validate)  # a check takes 1 ms, and schemas share their types and bounds


def _problem(report: str) -> str:
    """The cause in one of llguidance's reports, which also quote the grammar over several lines."""
    if "NoExtension" in report:
        return "no text matches it"
    cause = re.search(r"^error: (.*)", report, re.MULTILINE)
    line = cause[1] if cause else report.strip().splitlines()[0]
    line = re.sub(r"^((at )?\d+\(\d+\): |failed to (compile|parse) JSON schema: )+", "", line).rstrip(".: ")
    line = line.partition("; following special tokens")[0]
    return "".join(c if c.isprintable() else "?" for c in line[:200])
