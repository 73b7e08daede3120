"""The Jinja dialect of chat templates, with limits on what a faulty template can use up."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from localspec.errors import LocalSpecError, ModelFileError, PromptError

_ALLOWANCE = 1_000_000  # characters, loop steps or bits that a template may use whatever its input


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, times in ((left, right), (right, left)):
            if isinstance(value, str | list | tuple) and isinstance(times, int):
                _within(len(value) * times, _ALLOWANCE)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _within(left.bit_length() * right, _ALLOWANCE)
        return super().call_binop(context, operator, left, right)


def compile_template(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return sandbox.from_string(source)
    except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
        line = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise ModelFileError(f"The model's chat template is invalid{line}: {_one_line(error)}.") from error


def run_template(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    """Render, allowing output and `range` loops that are generous for this many messages of this size."""
    max_length = _ALLOWANCE + 16 * len(repr((variables["messages"], variables["tools"])))
    max_steps = _ALLOWANCE + 4 * len(variables["messages"]) ** 2
    length = steps = 0

    def counted_range(*bounds: int) -> range:
        nonlocal steps
        numbers = safe_range(*bounds)
        steps = _within(steps + len(numbers), max_steps)
        return numbers

    pieces = []
    try:
        for piece in template.generate(variables, range=counted_range):
            length = _within(length + len(piece), max_length)
            pieces.append(piece)
    except LocalSpecError:
        raise
    except (jinja2.exceptions.SecurityError, RecursionError, OverflowError, MemoryError) as error:
        raise ModelFileError(f"The model's chat template was stopped: {_one_line(error)}.") from error
    except Exception as error:  # a template is a program, and can fail as any Python expression can
        raise PromptError(
            f"The model's chat template failed on these messages: {_one_line(error)}."
        ) from error
    return "".join(pieces)


def _within(amount: int, limit: int) -> int:
    if amount > limit:
        raise ModelFileError(
            "The model's chat template was stopped: it does far more than the messages need."
        )
    return amount


def _refuse(reason: object) -> NoReturn:
    raise PromptError(f"The model's chat template refuses these messages: {_one_line(reason)}.")


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _one_line(reason: object) -> str:
    return " ".join(str(reason).split())[:300].rstrip(".") or type(reason).__name__
