"""The Jinja dialect of chat templates. They come from strangers' files, so each run has a `Budget`."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from localspec.errors import LocalSpecError, ModelFileError, PromptError
from localspec.text.render_limits import Budget

MAX_CHARACTERS = 300_000

# Their cost cannot be told beforehand, and chat templates have no use for them.
_BARRED_FILTERS = ("pprint", "striptags", "urlize", "wordwrap")
_BARRED_METHODS = ("encode", "to_bytes", "translate", "striptags")

_budget: ContextVar[Budget] = ContextVar("budget")  # unset while compiling, so Jinja folds no constants


class Program:
    """A compiled template."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_CHARACTERS:
            raise ModelFileError(
                f"The model's chat template has {len(source)} characters; the limit is {MAX_CHARACTERS}."
            )
        sandbox = _Sandbox()
        try:
            tree = sandbox.parse(source)
            self.names = {name.name for name in tree.find_all(nodes.Name)}  # of the variables it may read
            self._template = sandbox.from_string(_Metered().visit(tree).set_environment(sandbox))
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError, MemoryError) as error:
            line = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise ModelFileError(
                f"The model's chat template is invalid{line}: {_one_line(error)}."
            ) from error

    def run(self, variables: Mapping[str, Any]) -> str:
        before = _budget.set(Budget(variables))
        try:
            return self._template.render(variables)
        except LocalSpecError:
            raise
        except (jinja2.exceptions.SecurityError, RecursionError, OverflowError, MemoryError) as error:
            raise ModelFileError(f"The model's chat template was stopped: {_one_line(error)}.") from error
        except Exception as error:  # a template is a program, and can fail as any Python expression can
            raise PromptError(
                f"The model's chat template failed on these messages: {_one_line(error)}."
            ) from error
        finally:
            _budget.reset(before)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """The only value that can change. Its text leaves out what it holds, so its weight stays the same."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: _metered(name, f) for name, f in filters.items() if name not in _BARRED_FILTERS}
        self.filters["_tick"] = lambda value: _budget.get().tick(value)
        self.filters["_keep"] = lambda value: _budget.get().keep(value)
        self.filters["_write"] = lambda value: _budget.get().write(value)
        self.tests["in"] = lambda value, items: _budget.get().tick(value in items)
        del self.globals["lipsum"]
        self.globals["namespace"] = _Namespace
        self.globals["raise_exception"] = _refuse
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern[:200])

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        barred = attr in _BARRED_METHODS and callable(value)
        return not barred and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.before_operator(operator, left, right)
        return budget.keep(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        method = (
            function if isinstance(function, jinja2.Undefined) else getattr(function, "__wrapped__", function)
        )
        if isinstance(subject := getattr(method, "__self__", None), str):  # Jinja wraps `str.format`
            args = tuple(map(list, args)) if method.__name__ == "join" else args
            named = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            budget.before_call(method.__name__, subject, [*args, *named])
        return budget.keep(super().call(context, function, *args, **kwargs))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))  # some filters are given a context before their value

    @wraps(function)
    def metered(*given: Any, **named: Any) -> Any:
        budget, value, rest = _budget.get(), given[at], given[at + 1 :]
        if name == "join":
            value = list(value)
            budget.before_call(name, rest[0] if rest else named.get("d", ""), [value])
        elif name == "sum":
            value = map(budget.tick, value)
        elif rest or named:
            budget.before_call(name, value, [*rest, *named.values()])
        return budget.keep(function(*given[:at], value, *rest, **named))

    return metered


class _Metered(NodeTransformer):
    """Rewrites a template so that each step, new value and piece of output passes the budget."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.Assign) and (steps := _without_mutation(node)):
            return [self.generic_visit(step) for step in steps]
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through("_tick", nodes.Const(0, lineno=node.lineno))))
            node.test = node.test and _through("_tick", node.test)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("_write", child) for child in node.nodes]
        elif isinstance(node, nodes.Concat):
            return _through("join", nodes.List(node.nodes, lineno=node.lineno))
        elif isinstance(node, nodes.Compare | nodes.Test):
            return _through("_tick", node)
        elif isinstance(node, nodes.Getitem):
            return _through("_keep", node) if isinstance(node.arg, nodes.Slice) else node
        elif (
            isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "load") == "load"
        ):
            return _through("_keep", node)
        elif isinstance(node, nodes.Name) and node.name in ("varargs", "kwargs") and node.ctx == "load":
            return _through("_keep", node)  # the containers that a macro is handed
        return node


def _through(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _without_mutation(node: nodes.Assign) -> list[nodes.Assign] | None:
    """`set x = ns.items.append(y)` and `.pop(0)`, which Kimi's templates use, as assignments."""
    match node.node:
        case nodes.Call(
            node=nodes.Getattr(node=nodes.Getattr(node=nodes.Name(name=space), attr=field), attr=method),
            args=[argument],
        ):
            pass
        case _:
            return None

    def items() -> nodes.Getattr:
        return nodes.Getattr(nodes.Name(space, "load"), field, "load")

    result: nodes.Expr
    changed: nodes.Expr
    if method == "append":
        result, changed = nodes.Const(None), nodes.Add(items(), nodes.List([argument]))
    elif method == "pop" and argument == nodes.Const(0):
        result = nodes.Getitem(items(), argument, "load")
        changed = nodes.Getitem(items(), nodes.Slice(nodes.Const(1), None, None), "load")
    else:
        return None
    steps = [nodes.Assign(node.target, result), nodes.Assign(nodes.NSRef(space, field), changed)]
    for step in steps:
        step.set_lineno(node.lineno)
    return steps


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
    budget = _budget.get()
    budget.before_call("indent", "", [indent])
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=_listed
    )
    return "".join(map(budget.write, encoder.iterencode(value)))


def _listed(value: object) -> list[Any]:
    """Filters such as `map` give generators."""
    if isinstance(value, Iterable) and not isinstance(value, jinja2.Undefined):
        return _budget.get().keep(list(value))
    raise TypeError(f"{type(value).__name__} is not JSON data")


def _one_line(reason: object) -> str:
    return " ".join(str(reason).split())[:300].rstrip(".") or type(reason).__name__
