"""Replies in every family's format, through the real grammar and parser."""

import json
from itertools import count, permutations

import jsonschema
import numpy as np
import pytest
from families import FAMILIES, HERMES, Family, calls_of, result_of, spell, think, tool
from tiny import EOS, FIRST_BYTE

from localspec.config.options import RequestOptions
from localspec.config.tools import callable_functions
from localspec.errors import SettingError

STRING = {"type": "string"}
WEATHER = tool("weather", ["city"], city=STRING, days={"type": "integer", "minimum": 1})
NOTE = tool(
    "note",
    ["body"],
    body={"type": "object", "properties": {"a": {"type": "array", "items": STRING}, "b": {}}},
    done={"type": "boolean"},
    owner={"anyOf": [STRING, {"type": "null"}]},
    unit={"type": "string", "enum": ["c", "5"]},
)
TOOLS = [WEATHER, NOTE, {"type": "function", "function": {"name": "weather_now"}}]
CALLS = [
    ("weather", {"city": ' São "P" \\ 😀\n}{ <b>"name": "x", call:y{ 12\n', "days": 12}),
    ("note", {"body": {"a": ["x,", ""], "b": {"k": [1.5, None]}}, "done": True, "owner": None, "unit": "5"}),
    ("weather_now", {}),
]
PARIS = [("weather", {"city": "Paris"})]


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.slow
def test_reasoning_text_and_several_calls(puppet):
    thought, preface = (
        think(puppet.style, "Use <tool_call>.\n\nYes."),
        "Looking.\n\n" * (puppet.style != "llama"),
    )
    if puppet.vocabulary.control_ids.get("<tool_call>"):
        thought = thought.replace("<tool_call>", "it")
    chunks = puppet.say(thought + preface + spell(puppet.style, CALLS), tools=TOOLS)
    result = result_of(chunks)
    assert calls_of(result) == CALLS and result.finish_reason == "tool_calls"
    assert result.text == preface.strip()
    assert result.reasoning in thought and result.reasoning.endswith(".\n\nYes.") == bool(thought)
    assert len({call.id for call in result.tool_calls}) == 3
    assert sum(delta.index == 0 for chunk in chunks for delta in chunk.tool_calls) > 20  # streamed
    assert json.loads(json.dumps(result.to_dict()))["tool_calls"][2]["arguments"] == "{}"


def test_arguments_come_in_any_order(puppet):
    read = tool("read", ["path"], path=STRING, offset={"type": "integer"}, limit={"type": "integer"})
    for order in permutations({"path": "a", "offset": 300, "limit": 20}.items()):
        calls = [("read", dict(order))]
        reply = think(puppet.style, "Hm") + spell(puppet.style, calls)
        assert calls_of(result_of(puppet.say(reply, tools=[read]))) == calls


@pytest.mark.parametrize("family", ["hermes", "hermes-control", "xml", "gemma", "gemma-control"])
@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"json_object": True}])
def test_a_call_ends_the_reasoning(puppets, family, options):
    puppet = puppets(family)
    begun, _, _ = think(puppet.style, "Hm.|").partition(".|")
    result = result_of(puppet.say(begun + spell(puppet.style, PARIS), tools=TOOLS, **options))
    assert (result.reasoning, result.text, calls_of(result)) == ("Hm", "", PARIS)


@pytest.mark.parametrize("text", [" Fine <tool \n", '{"name": "Ada"}', "<thin", ""])
def test_auto_lets_the_model_answer_in_text(puppet, text):
    result = result_of(puppet.say(think(puppet.style, "Hm") + text, tools=TOOLS))
    assert (result.text, result.tool_calls, result.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize("family", ["hermes", "xml", "llama", "gemma", "glm", "plain"])
@pytest.mark.slow
def test_the_parts_do_not_depend_on_where_chunks_break(puppets, family):
    puppet = puppets(family)
    preface = "Well <t \n" * (puppet.style != "llama")
    reply = (think(puppet.style, "é </thin <chan\n") + preface + spell(puppet.style, CALLS)).encode()
    options = RequestOptions(tools=TOOLS)
    prompt = puppet.maker._prompts.encode([{"role": "user", "content": "Hi"}], options)

    def parse(pieces):
        parser = puppet.maker._parser(prompt, options, *callable_functions(options.tools, None))
        joined = []
        for number, piece in enumerate(pieces, 1):
            for kind, text in parser.push(FIRST_BYTE, piece, number == len(pieces)):
                if joined and joined[-1][0] == kind:
                    text = joined.pop()[1] + text
                joined.append((kind, text))
        return joined

    whole = parse([reply])
    assert [json.loads(text) for kind, text in whole if kind == "arguments"] == [given for _, given in CALLS]
    for cut in range(len(reply) + 1):
        assert parse([reply[:cut], reply[cut:]]) == whole
    for end in range(1, len(reply) + 1, 29):  # and a reply that is cut short, a byte at a time
        assert parse([reply[at : at + 1] for at in range(end)]) == parse([reply[:end]])


@pytest.mark.slow
def test_tool_choice_and_parallel_calls(puppet):
    def allowed(calls, text="", **options):
        reply = think(puppet.style, "Hm") + text + (spell(puppet.style, calls) if calls else "")
        chunks = puppet.say(reply, tools=TOOLS, **options)
        return chunks is not None and calls_of(result_of(chunks)) == calls

    now = [("weather_now", {})]
    assert allowed(PARIS + now, tool_choice="required")
    assert not allowed([], "No", tool_choice="required") and not allowed([], tool_choice="required")
    assert allowed(now, tool_choice=named("weather_now"))
    assert not allowed(PARIS, tool_choice=named("weather_now"))
    assert not allowed(now + now, tool_choice=named("weather_now"))
    assert allowed(PARIS, parallel_tool_calls=False) and not allowed(PARIS * 2, parallel_tool_calls=False)
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("weather")]}}
    assert allowed(PARIS, tool_choice=some) and allowed([], "No", tool_choice=some)
    assert not allowed(now, tool_choice=some)
    assert not allowed(PARIS, tool_choice="none")
    assert puppet.request(tools=TOOLS, tool_choice="none").tokens == puppet.request().tokens
    for wrong in ({}, {"city": "Paris", "days": 0}, {"city": "Paris", "other": "x"}):
        assert not allowed([("weather", wrong)])


@pytest.mark.slow
def test_a_call_cut_by_max_tokens_says_length(puppet):
    reply = think(puppet.style, "Hm") + spell(puppet.style, PARIS)
    whole = result_of(puppet.say(reply, tools=TOOLS))
    for limit in range(len(whole.token_ids) - 1, 0, -3):
        result = result_of(puppet.say(reply, tools=TOOLS, max_tokens=limit))
        assert result.finish_reason == "length"
        assert all(whole.tool_calls[0].arguments.startswith(call.arguments) for call in result.tool_calls)


def test_a_response_format_applies_after_the_reasoning_and_beside_calls(puppet):
    schema = {"type": "object", "properties": {"name": STRING}, "required": ["name"]}
    answer, thought = '{"name": "weather"}', think(puppet.style, "Not JSON")
    for tools in (None, TOOLS):
        result = result_of(puppet.say(thought + answer, json_schema=schema, tools=tools))
        assert (result.text, result.finish_reason) == (answer, "stop")
        assert result.reasoning == ("Not JSON" if thought else "")
        assert puppet.say(thought + "Prose", json_schema=schema, tools=tools) is None
    call = "<|python_tag|>" * (puppet.style == "llama") + spell(puppet.style, PARIS)
    assert calls_of(result_of(puppet.say(thought + call, json_schema=schema, tools=TOOLS))) == PARIS


@pytest.mark.parametrize(
    "constraint", [{"regex": r"\n? ?no"}, {"choices": ["\n no"]}, {"grammar": 'root ::= "\\n no"'}]
)
def test_white_space_that_a_constraint_asks_for_survives_reasoning(puppet, constraint):
    assert result_of(puppet.say(think(puppet.style, "Hm") + "\n no", **constraint)).text == "\n no"


def test_reasoning_without_a_grammar(puppet):
    thought = think(puppet.style, "One.\nTwo.")
    result = result_of(puppet.say(thought + "Three.\nFour.", stop="\n", logprobs=True))
    assert (result.reasoning, result.text) == ("One.\nTwo." if thought else "", "Three.")
    assert [entry.token_id for entry in result.logprobs] == result.token_ids
    assert ("reasoning" in result.to_dict()) == bool(thought)


def test_stop_strings_leave_arguments_alone(puppet):
    reply = think(puppet.style, "Paris") + spell(puppet.style, PARIS)
    assert calls_of(result_of(puppet.say(reply, tools=TOOLS, stop="Paris"))) == PARIS


def test_enable_thinking(puppets, caplog):
    always_open = Family("xml", FAMILIES["xml"].template.split("<think>\n{% if")[0] + "<think>\n")
    for family in ("hermes", "xml", always_open):
        result = result_of(puppets(family).say("Yes", enable_thinking=False))
        assert (result.text, result.reasoning) == ("Yes", "")
        assert (
            puppets(family)
            .prompt([{"role": "user", "content": ""}], enable_thinking=False)
            .endswith("</think>\n\n")
        )
    assert puppets("gemma").say(think("gemma", "Hm") + "a", regex="a", enable_thinking=False) is None
    puppets(Family("listed", "{{ messages[0].content }}")).request(enable_thinking=True)
    assert "no reasoning block" in caplog.text


def test_raw_prompts_are_never_parsed(puppets):
    reply = think("hermes", "Hm") + spell("hermes", PARIS)
    result = result_of(puppets("hermes").say(reply, "<think>"))
    assert (result.text, result.reasoning, result.tool_calls) == (reply, "", [])


def test_markers_inside_arguments_are_text(puppets):
    calls = [
        ("weather", {"city": "</tool_call>\n<tool_call></think></function>\n<parameter=days>\n<tool_call|>"})
    ]
    for family in ("hermes", "xml", "gemma", "plain"):
        puppet = puppets(family)
        chunks = puppet.say(think(puppet.style, "Hm") + spell(puppet.style, calls), tools=TOOLS)
        assert calls_of(result_of(chunks)) == calls


def test_a_template_that_only_mentions_the_tags_gets_the_fallback(puppets):
    puppet = puppets(Family("listed", HERMES.replace("{{ tools | tojson }}", "")))
    assert calls_of(result_of(puppet.say(spell("listed", PARIS), tools=TOOLS))) == PARIS


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"const": 1}}}
VALUES = {
    "short": {"type": "string", "minLength": 2, "maxLength": 4},
    "empty": {"type": "string", "maxLength": 0},
    "long": {"type": "string", "maxLength": 5000},
    "longer": {"type": "string", "minLength": 1, "maxLength": 10000},
    "one": {"type": "string", "minLength": 1, "maxLength": 1},
    "some": {"type": "string", "minLength": 1},
    "code": {"type": "string", "pattern": "^[A-C]{2}$"},
    "day": {"type": ["string", "null"], "format": "date"},
    "either": {"type": ["string", "integer", "boolean"], "maxLength": 3},
    "many": {"anyOf": [STRING, {"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}]},
    "pick": {"enum": ["a\nb", "null", None, 1, 12, "", '<|"|>', [1]]},
    "typed": {"type": "integer", "enum": [1, "x", True]},
    "ratio": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, STRING], "items": False},
    "table": {"type": "object", "additionalProperties": {"enum": ["x", "y"]}},
    "tree": {"$ref": "#/$defs/node"},
    "odd: key": {"allOf": [{"type": "integer"}, {"minimum": 5, "maximum": 6}]},
    "any": True,
    "never": False,
}
SCHEMAS = [
    *(
        {"properties": {key: value, "z": {"type": "null"}}, "required": [key][: key != "never"]}
        for key, value in VALUES.items()
    ),
    {"properties": VALUES},
    {"type": "object"},
    {"$ref": "#/$defs/node"},
    {"properties": {"a>": STRING}, "required": ["a>", "b"]},
    {"anyOf": [{"properties": {key: STRING}, "required": [key]} for key in "ab"]},
]


@pytest.mark.parametrize("family", ["hermes", "xml", "gemma", "gemma-control", "glm-control", "python"])
@pytest.mark.slow
def test_whatever_the_model_wants_arguments_satisfy_the_schema(puppets, family):
    puppet, random = puppets(family), np.random.default_rng(5)
    closers = [FIRST_BYTE + byte for byte in b'"]}<|>/\n,'] + list(range(384, puppet.vocabulary.size))
    finished = 0
    for schema in SCHEMAS:
        schema = {**schema, "$defs": {"node": NODE}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        for _ in range(2):
            request = puppet.request(
                tools=tools, tool_choice=named("f"), enable_thinking=False, max_tokens=300
            )
            wish = []
            while not request.finish_reason:
                logits = random.normal(size=puppet.vocabulary.size).astype(np.float32)
                logits[[EOS, *closers]] += 1.5
                if not wish and random.random() < 0.1:
                    wish = list({"xml": b"\n</parameter>", "gemma": b'<|"|>'}.get(family, b""))
                if wish:
                    logits[FIRST_BYTE + wish.pop(0)] += 20
                request.emit(logits)
            result = result_of(list(request.chunks))
            if result.finish_reason != "length":
                finished += 1
                ((_, arguments),) = calls_of(result)
                jsonschema.validate(
                    arguments, {**schema, "type": "object"}, format_checker=jsonschema.FormatChecker()
                )
    assert finished > 1.6 * len(SCHEMAS)


def test_all_the_tools_of_a_request_share_one_limit_on_time(puppets, monkeypatch):
    maker, ticks = puppets("xml").maker, count()
    prompt = maker._prompts.encode([{"role": "user", "content": "Hi"}], RequestOptions())
    monkeypatch.setattr("time.thread_time", lambda: next(ticks) / 4)
    options = RequestOptions(tools=[tool(f"timed{n}", path=STRING) for n in range(50)])
    mode, functions = callable_functions(options.tools, None)
    assert maker._parser(prompt, options, mode, functions[:2]).grammar
    with pytest.raises(SettingError, match="tools take more than 10 s to check"):
        maker._parser(prompt, options, mode, functions)


@pytest.mark.slow
def test_the_largest_schemas_compile(puppets):
    nested = STRING
    for _ in range(12):
        nested = {"type": "object", "properties": {**{f"p{n}": STRING for n in range(190)}, "z": nested}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": nested}}]
    options = RequestOptions(tools=tools)
    for family in ("xml", "gemma"):
        maker = puppets(family).maker
        prompt = maker._prompts.encode([{"role": "user", "content": "Hi"}], RequestOptions())
        parser = maker._parser(prompt, options, *callable_functions(options.tools, None))
        assert not maker._grammars.lark(parser.grammar).start.is_error()
