"""Schemas with logic that llguidance lacks: valid values stay possible, and no invalid one gets through."""

import json
import re
from itertools import permutations

import jsonschema
import pytest
from fuzzing import fuzz
from grammar_support import random_text, takes, vocabulary_of

from localspec.config.options import RequestOptions
from localspec.errors import SettingError
from localspec.grammar.compiler import Grammars
from localspec.grammar.json_rules import arguments_json

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module")
def grammars(tiny):
    return Grammars(vocabulary_of(tiny()))


def record(required="", **more):
    """An object whose keys are the single letters among `more`."""
    properties = {key: more.pop(key) for key in list(more) if len(key) == 1}
    return {"type": "object", "properties": properties, "required": list(required), **more}


def arguments(grammars, schema, strict=False):
    root = json.loads(grammars.check_arguments(schema, "tools", strict).removeprefix("%json "))
    return grammars.lark(f"start: {arguments_json(root)}")


def taken(grammar, values):
    return [value for value in values if takes(grammar, json.dumps(value))]


NODE = {"allOf": [record("a", a=INTEGER), record(b={"$ref": "#", "required": ["a"]})]}
IF = {"if": record(a={"const": "x"}), "then": {"required": ["b"]}, "else": {"not": {"required": ["b"]}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            record(a=INTEGER, b=INTEGER, oneOf=[{"required": ["a"]}, {"required": ["b"]}]),
            [{"a": 1}, {"b": 1}],
            [{}, {"a": 1, "b": 1}],
        ),
        (
            {"oneOf": [{"$ref": "#/$defs/a"}, record("b", b=STRING)], "$defs": {"a": record("a", a=STRING)}},
            [{"a": ""}, {"b": ""}],
            [{"a": "", "b": ""}],
        ),
        ({"oneOf": [{**INTEGER, "maximum": 5}, {**INTEGER, "minimum": 3}]}, [2, 6], [3, 4, 5]),
        ({**STRING, "oneOf": [{"pattern": "^a"}, {"pattern": "^b"}]}, ["ax", "b"], ["c"]),
        ({**STRING, "not": {"enum": ["ab", "abc", "é"]}}, ["", "a", "abd", "abcd"], ["ab", "abc"]),
        ({**INTEGER, "not": {"enum": [0, 2]}}, [-1, 1, 3], [0, 2]),
        (
            {"enum": [1, True, "a", [1], {"a": 1}], "not": {"enum": [True, [1]]}},
            [1, "a", {"a": 1}],
            [True, [1]],
        ),
        ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
        (
            record("a", a=STRING, b=INTEGER, **IF),
            [{"a": "x", "b": 1}, {"a": "y"}],
            [{"a": "x"}, {"a": "", "b": 1}],
        ),
        (
            record(a=STRING, b=STRING, dependencies={"a": ["b"]}),
            [{}, {"b": ""}, {"a": "", "b": ""}],
            [{"a": ""}],
        ),
        (
            record(a=STRING, b=INTEGER, dependentSchemas={"a": record(b={"minimum": 3})}),
            [{"b": 1}, {"a": "", "b": 3}],
            [{"a": "", "b": 1}],
        ),
        ({"type": "object", "propertyNames": {"pattern": "^[a-c]+$"}}, [{"ab": 1, "c": []}], [{"d": 1}]),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, [{"a": 1, "b": 2}], [{"c": 1}]),
        ({"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [[], [3, 1]], [[1, 2, 1]]),
        ({"type": "array", "items": INTEGER, "contains": {"const": 7}}, [[7], [1, 7, 2]], [[], [1]]),
        (NODE, [{"a": 1, "b": {"a": 2}}], [{"a": 1, "b": {}}]),
        (record(a=STRING, b=STRING, minProperties=1), [{"b": ""}], [{}]),
        ({**STRING, "format": "topic"}, ["any"], [1]),
        ({**STRING, "format": "byte"}, ["", "YQ==", "YWI=", "YWJj"], ["Y", "a b="]),
        ({**STRING, "format": "uri-reference"}, ["../a/b?c#d", "/", "https://a.example/b"], ["a b", "\\"]),
        ({**STRING, "format": "json-pointer"}, ["", "/a~1b/0"], ["a", "/~2"]),
        ({**STRING, "format": "uri-template"}, ["/a/{b}{?c,d}"], ["/a/{b"]),
        ({**STRING, "format": "regex"}, [r"^[a-z_]+(\.\d{2})?$"], ["(", "*", "[z-a]"]),
    ],
)
def test_logic_is_enforced(grammars, schema, good, bad):
    valid = jsonschema.Draft7Validator if "dependencies" in schema else jsonschema.Draft202012Validator
    assert all(map(valid(schema).is_valid, good))
    assert taken(grammars.for_options(RequestOptions(json_schema=schema)), good + bad) == good


def test_the_regex_format_writes_only_patterns_that_compile(grammars):
    grammar = grammars.for_options(RequestOptions(json_schema={**STRING, "format": "regex", "minLength": 12}))
    fuzz(lambda rng: re.compile(json.loads(random_text(grammar, rng) or '""')), 30)


def test_an_escape_cannot_pass_a_listed_key_off_as_another(grammars):
    schema = record(a=INTEGER, additionalProperties=True)
    for grammar in (grammars.for_options(RequestOptions(json_schema=schema)), arguments(grammars, schema)):
        assert takes(grammar, '{"b": "x"}') and not takes(grammar, '{"\\u0061": "x"}')


def test_old_drafts_ignore_what_stands_beside_a_reference(grammars):
    schema = {"enum": [1, 9], "not": {"$ref": "#/definitions/a", "maximum": 5}, "definitions": {"a": INTEGER}}
    assert taken(grammars.for_options(RequestOptions(json_schema=schema)), [1, 9]) == [9]
    with pytest.raises(SettingError):
        grammars.check_schema({"$schema": "http://json-schema.org/draft-07/schema#", **schema}, "x")


def test_too_many_cases_are_refused(grammars):
    schema = {"type": "object", "dependencies": {f"a{n}": [f"b{n}"] for n in range(40)}}
    with pytest.raises(SettingError, match="too many cases"):
        grammars.check_schema(schema, "x")


@pytest.mark.parametrize(
    "wrap", [lambda s: s, lambda s: {"type": "object", "allOf": [s, {"required": ["b"]}]}]
)
def test_arguments_come_in_any_order_at_any_depth(grammars, wrap):
    inner = {"type": ["array", "null"], "items": record("xy", x=INTEGER, y=INTEGER)}
    grammar = arguments(grammars, wrap(record("b", a=INTEGER, b=STRING, c=inner)))
    members = {"a": 1, "b": "", "c": [{"y": 1, "x": 2}, {"x": 1, "y": 2}]}
    orders = [dict(order) for size in range(4) for order in permutations(members.items(), size)]
    assert taken(grammar, orders) == [order for order in orders if "b" in order]
    assert takes(grammar, '{"b":"","c":[{"y":1,"x":2}]}')
    assert not any(
        takes(grammar, text) for text in ('{"b": "", "b": ""}', '{"b": "", "z": 1}', '{"b": "", }')
    )


@pytest.mark.parametrize(
    ("counts", "sizes"),
    [({"maxProperties": 1}, [1]), ({"maxProperties": 2}, [1, 2]), ({"minProperties": 3}, [3, 4])],
)
def test_arguments_in_any_order_are_counted(grammars, counts, sizes):
    grammar = arguments(grammars, record("b", **dict.fromkeys("abcd", INTEGER), **counts), strict=True)
    orders = [dict.fromkeys(order, 0) for size in range(5) for order in permutations("abcd", size)]
    assert taken(grammar, orders) == [order for order in orders if "b" in order and len(order) in sizes]


def test_the_longest_chain_of_references_takes_any_order(grammars):
    chain = {str(n): record(a=INTEGER, b={"$ref": f"#/$defs/{n + 1}"}) for n in range(48)} | {"48": INTEGER}
    grammar = arguments(grammars, {"type": "object", "$ref": "#/$defs/0", "$defs": chain}, strict=True)
    assert takes(grammar, '{"b": {"b": {}, "a": 1}, "a": 2}')


def test_more_arguments_than_a_rule_can_count(grammars):
    names = [f"k{number}" for number in range(100)]
    schema = {"type": "object", "properties": dict.fromkeys(names, INTEGER), "required": names[90:]}
    backwards = dict.fromkeys(reversed(names), 0)
    assert taken(arguments(grammars, schema), [backwards, dict.fromkeys(names[:99], 0)]) == [backwards]


@pytest.mark.parametrize(
    ("part", "good", "bad"),
    [
        ({"type": "array", "items": STRING, "uniqueItems": True}, ["a", "b"], [1]),
        ({**STRING, "pattern": r"^(?!\.)\w+$", "maxLength": 3}, "abc", "abcd"),
        ({**STRING, "not": {"pattern": "^a"}}, "b", 1),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, "a"),
        ({"type": "object", "propertyNames": {"format": "uuid"}}, {}, []),
        ({**STRING, "required": True}, "a", 1),
        ({**INTEGER, "$ref": "other.json"}, 1, "a"),
        (
            {"type": "object", "patternProperties": {"(?=a)": STRING}, "additionalProperties": False},
            {"a": ""},
            1,
        ),
        ({"type": "text"}, "a", None),
        ({"type": 1, "required": []}, "a", None),
        ({**INTEGER, "minimum": 2, "maximum": 1}, 1, None),
        ("string", "a", None),
    ],
)
def test_only_a_strict_function_is_refused_and_any_other_is_held_to_the_rest(grammars, part, good, bad):
    schema = record("ab", a=part, b=INTEGER)
    with pytest.raises(SettingError, match=r"^tools at #/properties/a"):
        arguments(grammars, schema, strict=True)
    wrong = [{"a": good}, {"a": good, "b": "x"}, *([] if bad is None else [{"a": bad, "b": 1}])]
    assert taken(arguments(grammars, schema), [{"b": 1, "a": good}, *wrong]) == [{"b": 1, "a": good}]


SCALARS = [None, True, False, 0, 1, 2, 3, 1.5, -1, "", "a", "b", "ab", "ba"]
KINDS = ["object", "object", "array", "string", "integer", "number", "boolean", "null"]


def some_value(rng, depth=2):
    pick = rng.randrange(4) if depth else 0
    if pick == 2:
        return [some_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if pick == 3:
        return {key: some_value(rng, depth - 1) for key in sorted(rng.sample("abc", rng.randrange(4)))}
    return rng.choice(SCALARS)


def some_schema(rng, depth=3, inside=False):
    """`inside` is whether a $ref to the root would be about a smaller value."""
    if not depth or rng.random() < 0.1:
        root = [{"$ref": "#"}] if inside else []
        return rng.choice([True, False, {"type": rng.choice(KINDS)}, {"const": rng.choice(SCALARS)}, *root])

    def same():
        return some_schema(rng, depth - 1, inside)

    def child():
        return some_schema(rng, depth - 1, True)

    def keys():
        return sorted(rng.sample("abc", rng.randint(1, 2)))

    makers = {
        **dict.fromkeys(("not", "if", "then", "else"), same),
        **dict.fromkeys(("oneOf", "anyOf", "allOf"), lambda: [same() for _ in range(rng.randint(1, 3))]),
        **dict.fromkeys(("items", "additionalProperties", "contains", "propertyNames"), child),
        **dict.fromkeys(
            ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), lambda: rng.randrange(4)
        ),
        **{
            f"{end}{of}": lambda: rng.randrange(3)
            for end in ("min", "max")
            for of in ("Items", "Length", "Properties")
        },
        "type": lambda: rng.choice([rng.choice(KINDS), rng.sample(KINDS[1:], 2)]),
        "enum": lambda: [some_value(rng, 1) for _ in range(3)],
        "required": keys,
        "properties": lambda: {key: child() for key in keys()},
        "patternProperties": lambda: {rng.choice(["^a", "^b"]): child()},
        "prefixItems": lambda: [child()],
        "dependentRequired": lambda: {rng.choice("abc"): keys()},
        "dependentSchemas": lambda: {rng.choice("abc"): same()},
        "pattern": lambda: rng.choice(["^a", "b$", "^b"]),
        "multipleOf": lambda: 2,
        "uniqueItems": lambda: True,
    }
    names = [*makers, *["type", "properties", "required", "not", "oneOf"] * 4]
    chosen = rng.sample(names, rng.randint(1, 4))
    return {key: makers[key]() for key in chosen + ["then", "else"] * ("if" in chosen)}


@pytest.mark.slow
def test_fuzz_no_schema_lets_invalid_output_through(grammars):
    checked = []

    def case(rng):
        schema = some_schema(rng)
        if rng.random() < 0.4 and isinstance(schema, dict):
            grammar = arguments(grammars, schema := {**schema, "type": "object"}, strict=True)
        else:
            grammar = grammars.for_options(RequestOptions(json_schema=schema))
        texts = [text for _ in range(4) if (text := random_text(grammar, rng))]
        for value in [*map(json.loads, texts), *taken(grammar, [some_value(rng) for _ in range(60)])]:
            assert jsonschema.Draft202012Validator(schema).is_valid(value), json.dumps([value, schema])
            checked.append(None)

    fuzz(case, 150, allowed=(SettingError,))
    assert len(checked) > 500
