"""Grammars on real tokenizers: what they allow, what they force, and that drafts leave no trace."""

import itertools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
from grammar_cases import cases
from grammar_support import random_reply, sampler_for, text_of, vocabulary_of, write_sentencepiece
from llguidance import LLParserLimits
from tiny import EOS, FIRST_BYTE, N_VOCAB
from tiny_vocab import END_OF_TEXT, IM_START

from localspec.config.options import RequestOptions
from localspec.errors import ConfigError, InputError
from localspec.grammar.compiler import CACHED, Grammars
from localspec.grammar.cursor import Cursor


@pytest.fixture(scope="module")
def bpe(tiny):
    vocabulary = vocabulary_of(tiny(pad_vocab=37))
    return vocabulary, Grammars(vocabulary)


@pytest.fixture(scope="module", params=["bpe", "sentencepiece"])
def either(request, bpe, tmp_path_factory):
    if request.param == "bpe":
        return bpe
    vocabulary = vocabulary_of(write_sentencepiece(tmp_path_factory.mktemp("spm") / "spm.gguf"))
    return vocabulary, Grammars(vocabulary)


def byte_ids(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def matches(grammars, text, **options):
    """Whether the language has `text`, in any spelling."""
    matcher = grammars.for_options(RequestOptions(**options)).start.deep_copy()
    return matcher.consume_tokens(byte_ids(text)) and matcher.is_accepting()


def test_random_replies_are_valid(either):
    vocabulary, grammars = either
    for seed, case in enumerate(cases(48, seed=1)):
        case.check(text_of(vocabulary, random_reply(sampler_for(grammars, **case.options), vocabulary, seed)))


def test_branches_in_any_order_answer_as_if_they_had_been_emitted(either):
    vocabulary, grammars = either
    rng = random.Random(0)

    def answers(place):
        return place.allowed().tolist(), place.only, place.likely, place.ended

    for case in cases(16, seed=2):
        grammar = grammars.for_options(RequestOptions(**case.options))
        cursor, emitted = Cursor(grammar), []
        while not cursor.place.ended and len(emitted) < 12:
            branches = [[]]
            for _ in range(6):
                pending = rng.choice(branches)
                place, fresh = cursor.ahead(pending), grammar.start.deep_copy()
                assert fresh.consume_tokens(emitted + pending)
                assert answers(place) == answers(type(place)(fresh, grammar.tokens))
                if not place.ended:
                    branches.append([*pending, int(rng.choice(place.allowed()))])
            allowed = cursor.place.allowed().tolist()
            assert [token for token in range(vocabulary.size + 5) if cursor.place.allows(token)] == allowed
            emitted.append(rng.choice(allowed))
            cursor.advance(emitted[-1])


@pytest.mark.parametrize("mix", [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.7, "min_p": 0.1}])
def test_the_mask_comes_before_the_filters_and_a_guess_sees_it(bpe, mix):
    vocabulary, grammars = bpe
    rng, digits = np.random.default_rng(0), byte_ids("0123456789")
    sampler, free = sampler_for(grammars, regex=r"\d{30}", **mix), sampler_for(grammars, **mix)
    ahead, reply = sampler_for(grammars, regex=r"\d{30}", **mix), []
    for _ in range(30):
        logits = rng.normal(0, 2, vocabulary.size).astype(np.float32)
        masked = np.full_like(logits, -np.inf)
        masked[digits] = logits[digits]
        token = sampler.pick(logits)
        assert token == free.pick(masked) == ahead.guess(logits[:N_VOCAB], reply)[0]
        assert not ahead.ends(reply)
        for one in (sampler.commit, free.commit, reply.append):
            one(token)
    assert sampler.ended and ahead.ends(reply) and not ahead.ended


@pytest.mark.parametrize(
    "text", ["user the user", " the user", "a▁b", "😀歪é", "<s><|im_end|></s>", "\n\nhe"]
)
def test_forced_text_is_drafted_whole_and_adds_up(either, text):
    vocabulary, grammars = either
    sampler, draft = sampler_for(grammars, choices=[text]), []
    while not sampler.ends(draft):
        assert sampler.certain(draft)
        draft.append(sampler.forced(draft))
    assert text_of(vocabulary, draft) == text
    assert random_reply(sampler, vocabulary) == draft
    if "user" in text:
        assert draft == vocabulary.continuation(text)


def test_the_end_of_forced_text_is_proposed_but_left_open(bpe):
    vocabulary, grammars = bpe
    hello, the, they = (vocabulary.continuation(word)[0] for word in ("Hello", " the", " they"))
    sampler = sampler_for(grammars, regex="Hello the[xy]")
    assert sampler.certain([]) and not sampler.allows([], byte_ids("H")[0])
    assert sampler.forced([hello]) == the and not sampler.certain([hello])
    assert sampler.allows([hello], they) and sampler.ends([hello, they])
    assert sampler.forced([hello, the]) is None
    assert not sampler.allows([the], the) and not sampler.ends([the])


def test_every_end_token_ends_a_complete_reply_and_no_other_special_token_is_text(bpe):
    vocabulary, grammars = bpe
    sampler = sampler_for(grammars, regex="(?s).+")
    special = [token for token in range(vocabulary.size) if not vocabulary.piece(token)]
    assert len(special) == 4 + 37 and not any(sampler.allows([], token) for token in special)
    assert [token for token in special if sampler.allows(byte_ids("a"), token)] == [END_OF_TEXT, EOS]
    assert sampler.ends([*byte_ids("a"), END_OF_TEXT]) and sampler.ends([*byte_ids("a"), EOS])


def test_a_negated_lexeme_matches_no_special_token(bpe):
    vocabulary, grammars = bpe
    allowed = Cursor(grammars.lark("start: NOT_A\nNOT_A: ~/a?/")).place.allowed().tolist()
    assert len(allowed) > 256 and all(map(vocabulary.piece, allowed))


@pytest.mark.parametrize("grammar", ['start: <|im_start|> "a" <[300]>', 'root ::= <[2]> "a" <[300]>'])
def test_a_grammar_can_name_tokens(bpe, grammar):
    vocabulary, grammars = bpe
    sampler = sampler_for(grammars, grammar=grammar)
    assert sampler.forced([]) == IM_START
    assert random_reply(sampler, vocabulary) == [IM_START, *byte_ids("a"), 300]


@pytest.mark.parametrize("options", [{"grammar": 'start: "ab" start'}, {"regex": "((ab){1000}){1000}"}])
def test_forced_text_without_end_comes_a_token_at_a_time(bpe, options):
    vocabulary, grammars = bpe
    assert (
        text_of(vocabulary, random_reply(sampler_for(grammars, **options), vocabulary, limit=6)) == "ababab"
    )


def test_a_bias_moves_the_choice_but_cannot_break_the_grammar(bpe):
    vocabulary, grammars = bpe
    a, b, c = byte_ids("abc")
    for temperature in (0, 1):
        biased = sampler_for(
            grammars, regex="[ab]{9}", logit_bias={a: -100, str(c): 100}, temperature=temperature
        )
        assert random_reply(biased, vocabulary) == [b] * 9
    assert random_reply(sampler_for(grammars, choices=["a"], logit_bias={a: -100}), vocabulary) == [a]
    assert random_reply(sampler_for(grammars, logit_bias={c: 100}), vocabulary, limit=3) == [c] * 3
    with pytest.raises(ConfigError, match=f"logit_bias names token {vocabulary.size}"):
        sampler_for(grammars, logit_bias={vocabulary.size: 1})


def test_a_draft_that_lacks_every_allowed_token_has_no_confidence(bpe):
    sampler = sampler_for(bpe[1], grammar="start: <[390-391]>")
    assert sampler.guess(np.zeros(N_VOCAB, np.float32), []) == (390, 0.0, ())


NODE = {"type": "object", "properties": {"v": {"type": "number"}, "next": {"$ref": "#"}}, "required": ["v"]}
OPEN_SCHEMAS = [
    True,
    {"type": "object"},
    NODE,
    {"type": "number", "exclusiveMinimum": -0.5, "maximum": 2.25},
    {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 9},
    {"enum": [1e-9, 1e15, -2.5]},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1},
    {"allOf": [{"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]},
    {"type": "object", "$ref": "#/$defs/a", "required": ["b"], "$defs": {"a": {"properties": {"a": True}}}},
    {"oneOf": [{"type": "object", "properties": {"k": {"const": k}}, "required": ["k"]} for k in "ab"]},
    {"type": "array", "prefixItems": [{"const": 1}], "additionalItems": False, "minItems": 1},
    {"$ref": "#/parts/a~1b", "parts": {"a/b": {"$ref": "#n"}}, "$defs": {"x": {"$anchor": "n", "const": 3}}},
    {
        "$ref": "#/$defs/a",
        "$defs": {"a": {"$id": "urn:a", "$ref": "#/$defs/b", "$defs": {"b": {"const": 1}}}},
    },
    {"type": "array", "uniqueItems": False, "x-note": {"not": 1}, "items": {"enum": ["not", "$ref"]}},
]


@pytest.mark.parametrize("schema", OPEN_SCHEMAS)
def test_schemas_without_a_longest_value(bpe, schema):
    vocabulary, grammars = bpe
    lean = np.zeros(vocabulary.size)
    lean[[*byte_ids('"]}'), EOS]] = 5, 2, 2, 2
    for seed in range(4):
        reply = random_reply(
            sampler_for(grammars, json_schema=schema, seed=seed), vocabulary, seed, lean=lean
        )
        jsonschema.validate(json.loads(text_of(vocabulary, reply)), schema)


def test_json_has_one_layout_and_no_keys_beyond_those_listed(bpe):
    grammars = bpe[1]
    assert matches(grammars, '{"v": 1, "next": {"v": -2.5}}', json_schema=NODE)
    assert matches(grammars, '{"v": 1, "w": [1, 2]}', json_schema={**NODE, "additionalProperties": True})
    for text in ('{"v":1}', '{ "v": 1}', '{"v": 1}\n', '{"v": 1, "w": 2}'):
        assert not matches(grammars, text, json_schema=NODE)
    assert matches(grammars, '{"a": [null]}', json_object=True) and not matches(
        grammars, "[]", json_object=True
    )


@pytest.mark.parametrize("recursion", ["", '\nunused ::= "x" unused?'])
@pytest.mark.parametrize(
    ("gbnf", "pattern"),
    [
        ('root ::= (word ws "\\n")+\nword ::= [ab]+\nws ::= [ \\n]*', r"([ab]+[ \n]*\n)+"),
        ('root ::= ("a" | "aba") "b"', "(a|aba)b"),
        ('root ::= . [^a\\n] "\\u00e9"? ("b" |) "a"{0}', "(?s).[^a\\n]é?b?"),
        ("\ufeff# note\r\nroot ::= (\r\n  [a-] | # why\r\n  [\\x62\\]]{2,}\r\n)\r\n", r"[a-]|[b\]]{2,}"),
    ],
)
@pytest.mark.slow
def test_gbnf_means_what_it_means_to_llama_cpp(bpe, gbnf, pattern, recursion):
    start = bpe[1].for_options(RequestOptions(grammar=gbnf + recursion)).start
    for length in range(5):
        for text in map("".join, itertools.product("ab\né", repeat=length)):
            matcher = start.deep_copy()
            found = matcher.consume_tokens(byte_ids(text)) and matcher.is_accepting()
            assert found == bool(re.fullmatch(pattern, text)), text


def test_a_schema_inside_lark_is_treated_like_any_other(bpe):
    grammar = f'start: "%json (" %json {json.dumps(NODE, indent=1)} ")"  // stop="x"'
    assert matches(bpe[1], '%json ({"v": 1})', grammar=grammar)
    assert not matches(bpe[1], '%json ({ "v": 1})', grammar=grammar)


@pytest.mark.parametrize("grammar", ['root ::= "(" root* ")"', 'start: "(" start* ")"'])
def test_recursion(bpe, grammar):
    found = [matches(bpe[1], text, grammar=grammar) for text in ("()", "(()(()))", "(()", "()()")]
    assert found == [True, True, False, False]


def test_a_full_lexer_is_renewed_and_changes_no_reply(bpe, monkeypatch):
    vocabulary, grammars = bpe
    options = {"regex": "[ab]*a[ab]{9}c"}
    lean = np.zeros(vocabulary.size)
    lean[byte_ids("c")] = -2
    wanted = [
        random_reply(sampler_for(grammars, **options), vocabulary, seed, 30, lean) for seed in range(25)
    ]
    monkeypatch.setattr("localspec.grammar.compiler._limits", lambda: LLParserLimits(max_lexer_states=150))
    small = Grammars(vocabulary)
    first = small.for_options(RequestOptions(**options)).start
    assert [
        random_reply(sampler_for(small, **options), vocabulary, seed, 30, lean) for seed in range(25)
    ] == wanted
    assert small.for_options(RequestOptions(**options)).start is not first


def test_a_grammar_that_fails_midway_is_one_line(bpe):
    vocabulary, grammars = bpe
    sampler = sampler_for(grammars, grammar='start: /[ab]/ /[cd]/ stuck\nstuck: stuck "x"')
    with pytest.raises(
        InputError, match=r"^The grammar could not be followed after 2 tokens: no token [^\n]*$"
    ):
        random_reply(sampler, vocabulary)


def test_the_cache_is_bounded_and_threads_share_it(bpe):
    grammars = Grammars(bpe[0])
    first = grammars.lark('start: "0"')
    assert grammars.lark('start: "0"') is first
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: grammars.lark(f'start: "{n}"'), range(1, CACHED + 1)))
    assert grammars.lark('start: "0"') is not first
