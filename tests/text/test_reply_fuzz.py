"""Seeded fuzzing of every call format and reasoning block, through the real grammar and parser."""

import json
import re

import gguf
import jsonschema
import numpy as np
import pytest
from families import FAMILIES, Family, result_of, tool
from fuzzing import fuzz, mutate_json, mutate_text
from scripted import promise
from tiny import CHATML, EOS

from localspec.config.options import RequestOptions
from localspec.decode.prepare import _checked
from localspec.decode.request import Request, Transcript
from localspec.errors import InputError
from localspec.text.calls.formats import FORMATS, TAUGHT
from localspec.text.calls.syntax import CallFormat
from localspec.text.markup import Markers
from localspec.text.reasoning import BLOCKS, Stage, Thinking
from localspec.text.reply import Calling, ReplyParser

STRING = {"type": "string"}
TOOLS = [
    tool("a", ["s"], s=STRING, n={"type": ["integer", "string"]}, e={"enum": ["x", "x y", "", 1, None]}),
    tool("a.b", l={"type": "array", "items": STRING}, o={"type": "object"}, p={**STRING, "pattern": "^.{2}"}),
    tool("json", ["any"], any={}, short={**STRING, "maxLength": 2}),
    tool("ab"),
    {"type": "function", "function": {"name": "free", "parameters": {"type": "object"}}},
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
SYNTAXES = list(dict.fromkeys([TAUGHT, *(syntax for _, syntax in FORMATS)]))
ODD = [*"\"'\\{}[](),:=<>/ \né😀", "\n\n", "\\n", "\\u00e9", "12", "True", "null", *SCHEMAS]

_TAG = re.compile(r'<\|[\w:"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\uff5cDSML\uff5c|</?(?:think|tool_call|arg_\w+)>')
_ALL = repr([SYNTAXES, BLOCKS]) + '<|"|>'
# The last two keep llama.cpp from ending a reply at <|end|>.
CONTROL = (*dict.fromkeys(_TAG.findall(_ALL)), "<|return|>", "<|call|>")


class Recording(Markers):
    """Remembers the tags that a format is made of, which are the words that matter to its parser."""

    def __init__(self, control_ids):
        super().__init__(control_ids)
        self.words = []

    def __call__(self, text):
        self.words.append(text)
        return super().__call__(text)


@pytest.fixture(params=[(), CONTROL], ids=["text", "control"])
def model(request, puppets):
    return puppets(Family("", CHATML, request.param, gguf.TokenType.CONTROL))


@pytest.mark.slow
def test_fuzz_whatever_the_grammar_allows_is_parsed(model):
    vocabulary, grammars = model.vocabulary, model.maker._grammars
    functions = _checked(grammars, json.dumps([each["function"] for each in TOOLS]))
    calls = []

    def case(rng):
        markers = Recording(vocabulary.control_ids)
        thinking = Thinking(rng.choice(BLOCKS)[1], markers) if rng.random() < 0.5 else None
        form = CallFormat(rng.choice(SYNTAXES), markers)
        calling = Calling(form, functions, rng.random() < 0.5, rng.random() < 0.5)
        answer = '"{}"' if rng.random() < 0.2 else None
        made = (markers.symbols, thinking, rng.choice(list(Stage)), calling, answer)
        parser, options = ReplyParser(*made), RequestOptions(temperature=0, max_tokens=250)
        request = Request(
            [5],
            options,
            vocabulary,
            999,
            promise=promise,
            grammar=grammars.lark(parser.grammar),
            parser=parser,
        )
        noise, wish = np.random.default_rng(rng.getrandbits(32)), []
        while not request.finish_reason:
            logits = noise.normal(size=vocabulary.size).astype(np.float32)
            logits[[EOS, *(4 + byte for byte in b'"]})<')]] += 2.5
            wish = wish or vocabulary._tokenize(rng.choice(rng.choice([markers.words, ODD])), control=True)
            if wish:
                logits[wish[0]] += 20
            wish = wish[1:] if wish[:1] == [request.emit(logits)] else []
        result = result_of(list(request.chunks))
        whole = result.tool_calls[: -1 if result.finish_reason == "length" else None]
        for call in whole:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
        assert whole or result.finish_reason == "length" or not calling.required
        assert not answer or result.finish_reason != "stop" or result.text == "{}"
        calls.extend(whole)

    fuzz(case, 60)
    assert len(calls) > 10


def test_fuzz_reasoning_does_not_depend_on_where_pieces_break():
    def case(rng):
        block, markers, stage = rng.choice(BLOCKS)[1], Recording({}), rng.choice(list(Stage))
        thinking = Thinking(block, markers)
        usual = f"{block.opener}{block.label}\nHm é\n{block.closer}{block.gap}{block.turn}{block.lead}Yes"
        reply = mutate_text(rng, usual, markers.words)[:600].encode(errors="replace")

        def parse(pieces):
            transcript = Transcript((), ReplyParser({}, thinking, stage, None, None), {})
            for number, piece in enumerate(pieces, 1):
                transcript.push(5, piece, number == len(pieces))
            return transcript.reasoning, transcript.text

        reasoning, _ = whole = parse([reply])
        assert parse([bytes([byte]) for byte in reply]) == whole
        assert block.closer not in reasoning and reasoning in reply.decode()

    fuzz(case, 300)


def test_fuzz_conversations(puppets):
    call = {"id": "a", "type": "function", "function": {"name": "a", "arguments": '{"s": "x"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "<think>Hm</think>So", "tool_calls": [call, {**call, "id": "b"}]},
        {"role": "tool", "tool_call_id": "b", "name": "a", "content": "Done"},
        {"role": "assistant", "content": "It", "reasoning": "Hm"},
    ]
    words = [
        "role",
        "content",
        "tool_calls",
        "function_call",
        "refusal",
        "thinking",
        "tool",
        "user",
        "<think>",
    ]

    def case(rng):
        options = {"continue_final_message": rng.random() < 0.3, "enable_thinking": rng.choice([None, False])}
        puppet = puppets(rng.choice(list(FAMILIES)))
        puppet.request(mutate_json(rng, messages, words), tools=TOOLS[: rng.randrange(2)], **options)

    fuzz(case, 200, allowed=(InputError,))
