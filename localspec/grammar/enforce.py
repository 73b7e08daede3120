"""From a JSON schema to a Lark expression: as it stands, rewritten, or for a tool as far as it goes."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from localspec.errors import SettingError
from localspec.grammar.constraints import schema_text
from localspec.grammar.json_lexeme import json_expression
from localspec.grammar.json_rules import KEEP_ORDER, arguments_json
from localspec.grammar.rewrite import rewritten
from localspec.grammar.schema import Schema
from localspec.grammar.solver import TooComplexError

Problem = Callable[[str], str | None]  # what llguidance has against an expression

MAX_QUESTIONS = 5000  # to llguidance about one schema's scalars
_CURABLE = re.compile("oneOf|Unknown format|circular references|min/maxProperties")


class Enforcer:
    """The work on one schema. `problem_of` needs no vocabulary; `failure_of` compiles for the real one.

    `arguments` says that the schema is a function's, whose objects take their keys in any order.
    """

    def __init__(self, where: str, problem_of: Problem, failure_of: Problem, arguments: bool = False) -> None:
        self._where, self._arguments = where, arguments
        self._problem_of, self._failure_of = cache(problem_of), failure_of

    def exact(self, given: Any) -> str:
        """A `%json` expression that allows no invalid value."""
        return self._expression(self._text(given), None)

    def nearest(self, given: Mapping[str, Any]) -> str:
        """A `%json` expression for an object, whatever is wrong with its schema."""
        try:
            return self.exact(given)
        except SettingError as error:
            logging.getLogger("localspec").info("Enforced only in part: %s", error)
        with suppress(SettingError):
            text = self._text(given)
            with suppress(SettingError):
                return self._expression(text, self._unusable)
            return self._without_logic(Schema(text, self._where, self._unusable, logic=False))
        return json_expression({"type": "object"}, {})

    def _text(self, given: Any) -> str:
        try:
            return schema_text(given)
        except ValueError as error:
            raise SettingError(self._where, str(error)) from None

    def _expression(self, text: str, unusable: Callable[[Any], bool] | None) -> str:
        schema = Schema(text, self._where, unusable)
        if schema.has_logic:
            return self._rewritten(schema)
        if self._arguments:  # only plain objects can have their keys reordered
            with suppress(SettingError):
                return self._rewritten(schema)
        schema.close()
        try:
            return self._compiled(schema.root, schema.definitions)
        except SettingError as error:
            if not _CURABLE.match(error.problem):
                raise schema.error(error.problem, self._problem_of) from None
        return self._rewritten(Schema(text, self._where, unusable))  # closed objects would exclude less

    def _rewritten(self, schema: Schema) -> str:
        schema.check_scalars(self._scalar_problem)
        root, definitions = rewritten(schema, self._possible)
        try:
            return self._compiled(root, definitions, well_formed=True)
        except SettingError as error:
            raise schema.refuse("#", f"cannot be used: {error.problem}.") from None

    def _without_logic(self, schema: Schema) -> str:
        """Each argument is held to its own part of the schema, if llguidance takes that."""
        schema.close()
        root, definitions = schema.root, schema.definitions
        with suppress(SettingError):
            return self._compiled(root, definitions)
        members = {
            name: True if self._problem_of(json_expression(part, definitions)) else part
            for name, part in root.get("properties", {}).items()
        }
        simple = {"type": "object", "properties": members, "required": root.get("required", [])}
        closed = root.get("additionalProperties") is False and "patternProperties" not in root
        return self._compiled(simple | {"additionalProperties": not closed}, definitions)

    def _compiled(self, root: Any, definitions: dict[str, Any], well_formed: bool = False) -> str:
        """The expression, or an error with llguidance's own words."""
        expression = json_expression(root, definitions)
        if self._arguments and (well_formed or not self._problem_of(expression)):
            with suppress(SettingError, RecursionError):
                if not self._failure_of(arguments_json({**root, "$defs": definitions})):
                    return expression
            expression = json_expression(root | KEEP_ORDER, definitions)
        if failure := self._failure_of(expression):
            raise SettingError(self._where, failure)
        return expression

    def _ask(self, scalar: Any) -> str | None:
        if self._problem_of.cache_info().currsize > MAX_QUESTIONS:
            raise SettingError(self._where, "has too many different rules to be enforced. Simplify it.")
        return self._problem_of(f"%json {json.dumps(scalar)}")

    def _scalar_problem(self, scalar: Any) -> str | None:
        problem = self._ask(scalar)
        return None if problem is None or problem.startswith("Unsatisfiable") else problem

    def _unusable(self, scalar: Any) -> bool:
        return self._scalar_problem(scalar) is not None

    def _possible(self, scalar: dict[str, Any]) -> bool:
        if self._unusable(scalar):  # it is neither known to have a value nor known to have none
            raise TooComplexError
        return self._ask(scalar) is None
