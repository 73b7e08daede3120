"""A constraint that is wrong, unsupported or too large is refused in one line that names the place."""

import pytest
from grammar_support import vocabulary_of
from tiny import FIRST_BYTE

from localspec.config.options import RequestOptions
from localspec.engine import on_stack_of
from localspec.errors import ConfigError
from localspec.grammar.compiler import Grammars
from localspec.grammar.lark_check import MAX_BRACKETS, MAX_RULES


@pytest.fixture(scope="module")
def grammars(tiny):
    return Grammars(vocabulary_of(tiny()))


def refusal(grammars, **options) -> str:
    with pytest.raises(ConfigError) as caught:
        grammars.for_options(RequestOptions(**options))
    message = str(caught.value)
    assert message.startswith(next(iter(options))) and message.isprintable() and len(message) < 400
    return message


def nested(levels):
    schema = {}
    for _ in range(levels):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"type": "text"}, " cannot be used: Invalid type"),
        ({"type": "string", "pattern": "(a"}, " cannot be used: unclosed group"),
        ({"type": "string", "format": "byte", "pattern": "(a"}, " cannot be used: unclosed group"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, " cannot be used: Unsatisfiable schema: minimum"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, " cannot be used: oneOf"),
        ({"items": {"anyOf": [True, {"minimum": "1"}]}}, "/items/anyOf/1 cannot be used"),
        ({"uniqueItems": True}, "/uniqueItems is not supported"),
        ({"not": {}}, " cannot be used: no value matches"),
        ({"type": "string", "not": {"pattern": "a"}}, " cannot be used: the values that not leaves"),
        ({"unevaluatedProperties": False}, "/unevaluatedProperties is not supported"),
        ({"dependencies": ["a"]}, "/dependencies must be an object"),
        ({"x-guidance": {"lenient": True}}, "/x-guidance is not supported"),
        ({"minProperties": 2}, "/minProperties can be at most"),
        ({"$ref": "other.json#/a"}, "/$ref points outside the schema"),
        ({"$ref": "#/$defs/missing"}, "/$ref points to '#/$defs/missing'"),
        ({"required": "a"}, "/required must be a list of names"),
        ({"properties": ["a"]}, "/properties must be an object"),
        ({"enum": []}, "/enum must be a list"),
        ({"const": 2**53 + 1}, "/const must be free of numbers"),
        ({"maxLength": -1}, "/maxLength must be a whole number"),
        ({"multipleOf": 0}, "/multipleOf must be a number above 0"),
        ("string", " must be a schema"),
        ({"const": float("nan")}, "/const has nan"),
    ],
)
def test_a_bad_part_of_a_schema_is_named_by_its_pointer(grammars, part, problem):
    properties = {"fine": {"type": "string"}, "never": False, "a/b": part}
    schema = {"type": "object", "properties": properties, "required": ["a/b"]}
    assert f"json_schema at #/properties/a~1b{problem}" in refusal(grammars, json_schema=schema)


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"json_schema": '{\n"type": }'}, "not valid JSON at line 2, column 9"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": False}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/$defs/a", "$defs": {"a": {"type": 1}}}}, "at #/$defs/a "),
        (
            {"json_schema": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}},
            "itself",
        ),
        ({"json_schema": nested(70)}, "more than 64 levels"),
        ({"json_schema": "[" * 100_000}, "more than 64 levels"),
        ({"json_schema": CHAIN}, "more than 100 schemas deep"),
        ({"json_schema": {"description": "x" * 300_000}}, "longer than 262,144"),
        ({"json_schema": {"const": "\ud800"}}, "valid Unicode"),
        ({"json_schema": {}, "regex": "a"}, "cannot be combined with regex"),
        ({"json_object": True, "choices": ["a"]}, "cannot be combined with choices"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text matches"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "(" * 5000}, "cannot be used"),
        ({"regex": "a" * 300_000}, "longer than"),
        ({"choices": []}, "at least one"),
        ({"choices": "yes"}, "a list"),
        ({"grammar": ""}, "no start rule"),
        ({"grammar": '{"type": "object"}'}, "use json_schema"),
        ({"grammar": 'start: a\n\na: "x" b'}, "at line 3 cannot be used: unknown name"),
        ({"grammar": 'start: a\r\na: ("x"'}, "at line 2 "),
        ({"grammar": "start: <nope>"}, "unknown special token"),
        ({"grammar": "start: " + "(" * 500}, "too deeply nested"),
        ({"grammar": "start: a\na[temperature=2]: /x/"}, "at line 2 uses temperature"),
        ({"grammar": 'start: %json {\n}\na: %json {"extends": {}}'}, "at line 3: %json at #/extends is not"),
        ({"grammar": "start: %json {\n} a\na: b"}, "at line 3 cannot be used"),
        ({"grammar": "start: %json {\n]"}, "at line 2 is not valid JSON"),
        ({"grammar": "start: " + '("a")' * 2001}, "2000 brackets"),
        ({"grammar": "".join(f"a{n}: a{n + 1}\n" for n in range(5000))}, "more than 1000 rules"),
        ({"grammar": 'top ::= "a"'}, "no rule named root"),
        ({"grammar": 'root ::= a\na ::= "x" b'}, "at line 2 uses the rule 'b'"),
        ({"grammar": 'root ::= a\na ::= "x'}, "at line 2 cannot be read"),
        ({"grammar": 'root ::= "\\q"'}, "bad escape"),
        ({"grammar": 'root ::= "\\ud800"'}, "bad escape"),
        ({"grammar": "root ::= [z-a]"}, "runs backwards"),
        ({"grammar": 'root ::= ("a"'}, "closing bracket"),
        ({"grammar": 'root ::= "a"{3,2}'}, "cannot repeat"),
        ({"grammar": "root ::= " + "(" * 5000}, "more than 24 deep"),
        ({"logit_bias": {1: 101}}, "at most 100"),
        ({"logit_bias": {"the": 1}}, "whole number"),
        ({"logit_bias": [1, 2]}, "must map token ids"),
    ],
    ids=lambda value: str(value)[:30].encode("unicode_escape").decode() if isinstance(value, str) else "",
)
def test_refusals(grammars, options, problem):
    assert problem in refusal(grammars, **options)


@pytest.mark.parametrize("name", ["rule", "LEXEME"])
def test_the_deepest_grammar_within_the_limits_does_not_overflow_the_stack(grammars, name):
    last, depth = MAX_RULES - 2, MAX_BRACKETS // MAX_RULES
    rules = [f"{name}{n}: " + '("a" ' * depth + f"{name}{n + 1}" + ")?" * depth for n in range(last)]
    text = "\n".join([f"start: {name}0", *rules, f'{name}{last}: "b"'])

    def follow():
        grammar = grammars.for_options(RequestOptions(grammar=text))
        grammar.renew()
        for _ in range(100):
            grammar.start.compute_bitmask()
            assert grammar.start.is_accepting() and grammar.start.consume_token(FIRST_BYTE + ord("a"))

    on_stack_of(1, follow, AssertionError())


def test_a_new_constraint_replaces_the_default_one():
    base = RequestOptions(regex="a")
    assert base.merged(json_schema=True).constraint == "json_schema"
    assert base.merged(json_object=False, seed=1).constraint == "regex"
    assert base.merged(regex=None).constraint is None
