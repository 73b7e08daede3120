"""Damaged grammars, expressions and schemas compile or get a short error, and never a crash or a hang."""

import json
import re
from contextlib import suppress

import jsonschema
import pytest
from fuzzing import fuzz, mutate_json, mutate_text
from grammar_support import random_reply, random_text, sampler_for, takes, vocabulary_of

from localspec.config.options import RequestOptions
from localspec.errors import InputError
from localspec.grammar.compiler import Grammars
from localspec.grammar.json_rules import arguments_json
from localspec.text.calls.parameters import arguments_schema

GBNF = [
    'root ::= "a" [b-d]+ ("e" | f){1,3} .?\nf ::= [^\\n"\\x41] # note\n',
    'root ::= item ("," ws item)*\nitem ::= "[" root? "]" | [0-9]{2,} | "\\u00e9"\nws ::= [ \\t]*',
    'root ::= <|im_start|> !<[5]>* <[7]> ""',
]
LARK = [
    'start: "a" WORD ("," WORD)* end?\nWORD: /[a-z]+/ & ~"no"\nend: "."~1..3 | <|im_start|>\n%ignore " "',
    'start: a | %json {"type": "array", "items": {"enum": [1, "x"]}}\na[lazy]: /(?s:.*)/ "end" // note',
    'start: p::0\np::_: "" %if is_ones([0:2]) | "a" p::set_bit(0) %if bit_clear(0) | "b" p::incr([1:2])',
    'start: %lark {\nstart: N{2,4} "a".."f"\nN: %regex {"substring_words": "a b c"}\n}\n%import common.INT',
]
REGEX = [
    r"^[a-f\d]{2,8}(-\w+)*$",
    r"(?i)(yes|no)\s?\.",
    r"\p{Greek}+|[^\x00-\x7f]{1,3}?/\\",
    r"(a|b)*a(a|b){3}",
]
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "name": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 5},
            "size": {"type": ["integer", "null"], "minimum": 0, "exclusiveMaximum": 90, "multipleOf": 3},
            "more": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
            "kind": {"$ref": "#/$defs/kind"},
        },
        "required": ["name", "kind"],
        "$defs": {"kind": {"oneOf": [{"enum": ["a", 1, [2]]}, {"type": "string", "format": "date"}]}},
    },
    {
        "properties": {"a": {"const": 1}, "b": {"items": {"enum": [1, 2]}, "uniqueItems": True}},
        "if": {"required": ["a"]},
        "then": {"not": {"required": ["b"]}},
        "dependentRequired": {"b": ["c"]},
        "patternProperties": {"^x": {"prefixItems": [{"type": "null"}], "contains": {"type": "number"}}},
        "allOf": [{"propertyNames": {"maxLength": 3}}, {"anyOf": [{"minProperties": 1}, {"type": "number"}]}],
    },
]
SIGNS = [*'()[]{}|*+?"\\/<>^$.-,:!~&#\n', "{0}", "{2,}", "{99999}", "::=", "root", "start", "\\x", "(?"]
LARK_WORDS = [
    *SIGNS,
    "%json",
    "%lark {",
    "%ignore",
    "%llguidance {}",
    "[lazy]",
    "<[0-9]>",
    "::_",
    "%if",
    "@a",
]
KEYWORDS = sorted({*re.findall(r'"([$\w]+)":', json.dumps(SCHEMAS)), "#", "$id", "else", "object", "string"})


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return vocabulary_of(tiny())


@pytest.fixture(scope="module")
def grammars(vocabulary):
    return Grammars(vocabulary)


def compiled(grammars, vocabulary, rng, **constraint):
    """The grammar, after a few tokens were sampled under it, or None if it is refused as it should be."""
    try:
        random_reply(sampler_for(grammars, **constraint), vocabulary, rng.randrange(100), limit=8)
        return grammars.for_options(RequestOptions(**constraint))
    except InputError as error:
        assert str(error).isprintable() and len(str(error)) < 700 and "panic" not in str(error), constraint
        return None


@pytest.mark.parametrize(("samples", "words"), [(GBNF, SIGNS), (LARK, LARK_WORDS)], ids=["gbnf", "lark"])
def test_fuzz_grammars(grammars, vocabulary, samples, words):
    for sample in samples:
        assert grammars.for_options(RequestOptions(grammar=sample))
    fuzz(
        lambda rng: compiled(grammars, vocabulary, rng, grammar=mutate_text(rng, rng.choice(samples), words)),
        150,
    )


def test_fuzz_regular_expressions(grammars, vocabulary):
    def case(rng):
        regex = mutate_text(rng, rng.choice(REGEX), SIGNS)
        grammar = compiled(grammars, vocabulary, rng, regex=regex)
        # Where the two syntaxes agree, and Python cannot take long.
        plain = len(regex) < 40 and not re.search(
            r"[*+?}][*+{]|\?\?\?|&&|--|~~|\|\||\[[^]]*\[|\\[<>]|\{\D", regex
        )
        if grammar and plain and (text := random_text(grammar, rng, limit=12)) is not None:
            with suppress(re.error, OverflowError):
                assert re.fullmatch(regex, text), (regex, text)

    fuzz(case, 150)


def test_fuzz_schemas(grammars, vocabulary):
    def case(rng):
        schema = mutate_json(rng, rng.choice(SCHEMAS), KEYWORDS)
        grammar = compiled(grammars, vocabulary, rng, json_schema=schema)
        if grammar and isinstance(schema, dict) and (text := random_text(grammar, rng)):
            validator = jsonschema.Draft202012Validator
            if validator(validator.META_SCHEMA).is_valid(schema) and '"$id"' not in json.dumps(schema):
                with suppress(re.error, RecursionError):
                    assert validator(schema).is_valid(json.loads(text)), (schema, text)

    fuzz(case, 100)


@pytest.mark.slow
def test_fuzz_no_schema_fails_a_tool_that_is_not_strict(grammars):
    def case(rng):
        schema = mutate_json(rng, rng.choice(SCHEMAS), KEYWORDS)
        function = {"parameters": schema if isinstance(schema, dict) else {"properties": schema}}
        expression = grammars.check_arguments(arguments_schema(function), "tools", strict=False)
        grammar = grammars.lark(f"start: {arguments_json(json.loads(expression.removeprefix('%json ')))}")
        assert not takes(grammar, "[]")
        assert isinstance(json.loads(random_text(grammar, rng) or "{}"), dict)

    fuzz(case, 100)
