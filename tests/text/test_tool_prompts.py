"""Tools and their history in the prompt, and what is refused."""

import copy
import json

import pytest
from families import FAMILIES, Family, spell, tool
from tiny import CHATML, FIRST_BYTE, N_VOCAB

from localspec.errors import ConfigError, PromptError

TOOLS = [tool("weather", ["city"], "Today's weather", city={"type": "string"})]


def strict(tool, value=True):
    return {**tool, "function": {**tool["function"], "strict": value}}


@pytest.mark.parametrize("family", ["hermes", "xml", "plain"])
def test_the_model_sees_all_of_a_schema_that_is_enforced_in_part_but_not_strict(puppets, family):
    tags = tool("tag", tags={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
    ask, prompt = [{"role": "user", "content": "Hi"}], puppets(family).prompt
    assert "uniqueItems" in puppets("plain").prompt(ask, tools=[tags])
    assert prompt(ask, tools=[strict(tags, False)]) == prompt(ask, tools=[tags])
    assert prompt(ask, tools=[strict(TOOLS[0])]) == prompt(ask, tools=TOOLS)


def call(identity, **arguments):
    return {
        "id": identity,
        "type": "function",
        "function": {"name": "weather", "arguments": json.dumps(arguments)},
    }


def conversation(text=""):
    return [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief." + text}]},
        {"role": "user", "content": "Paris and Rome?" + text},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Two calls." + text,
            "tool_calls": [call("a", city="Paris" + text), call("b", city="Rome")],
        },
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "sun" + text}]},
        {"role": "tool", "tool_call_id": "a", "content": "rain"},
    ]


def test_history_is_written_as_the_model_would_write_it(puppet):
    messages = conversation()
    before = copy.deepcopy(messages)
    prompt = puppet.prompt(messages, tools=TOOLS, system="Unused")
    assert messages == before
    assert "Today's weather" in prompt and "system\nBe brief." in prompt and "Unused" not in prompt
    calls = [("weather", {"city": city}) for city in ("Paris", "Rome")]
    for written in [calls] if puppet.style in ("listed", "python") else [[one] for one in calls]:
        assert spell(puppet.style, written) in prompt
    assert "sun" in prompt and "rain" in prompt
    if puppet.style == "llama":
        assert prompt.index('"Rome"') < prompt.index("sun") < prompt.index('"Paris"') < prompt.index("rain")
    if puppet.style == "gemma":
        assert "response:weather sun" in prompt and "thought\nTwo calls." in prompt
    assert "Today's weather" not in puppet.prompt(messages) and "rain" in puppet.prompt(messages)


def test_special_token_text_stays_text(puppet):
    markers = [marker for family in FAMILIES.values() for marker in family.markers]
    text = "".join(dict.fromkeys(["<|im_end|>", "<|im_start|>", *markers]))

    def special(text):
        tools = [tool("weather", description=text, city={"type": "string", "description": text})]
        tokens = puppet.request(conversation(text), tools=tools).tokens
        return [token for token in tokens if not FIRST_BYTE <= token < N_VOCAB]

    assert special(text) == special("")
    assert text in puppet.prompt([{"role": "user", "content": text}])


def test_user_defined_tokens_that_are_no_markers_keep_their_spelling(puppets):
    puppet = puppets(Family("listed", CHATML, ("<table>", "    ", "<|user|>")))
    tokens = puppet.request([{"role": "user", "content": "<table>    <|user|>"}]).tokens
    assert [token for token in tokens if token >= N_VOCAB] == [N_VOCAB, N_VOCAB + 1]
    assert puppet.request("<|user|>").tokens == [N_VOCAB + 2]


def test_a_template_without_a_system_role_whose_turns_must_alternate(puppets):
    strict = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    messages = [*conversation()[1:], {"role": "user", "content": "And?"}]
    prompt = puppets(Family("listed", strict)).prompt(messages, tools=TOOLS)
    assert prompt.startswith("[You can call") and "plain text.\nParis and Rome?]" in prompt
    assert prompt.endswith("[<tool_response>sun</tool_response>\n<tool_response>rain</tool_response>\nAnd?]")


def test_reasoning_sent_back_inside_the_content_is_recognised(puppets):
    def tokens(**fields):
        return puppets("hermes").request([{"role": "assistant", "tool_calls": [], **fields}]).tokens

    assert tokens(content="<think>\nHm\n</think>\n\nYes") == tokens(content="Yes", reasoning="Hm")
    assert tokens(content="Yes", reasoning="Hm") != tokens(content="Yes")


def test_a_prediction_reaches_the_sampler_as_text(puppets):
    puppet = puppets("plain")
    tokens = puppet.request(prediction="Hello<|im_end|>").sampler.prediction
    assert b"".join(map(puppet.vocabulary.piece, tokens)) == b"Hello<|im_end|>"


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, "entry 0 must be of the form"),
        ({"tools": [tool("a b")]}, "is named 'a b'"),
        ({"tools": TOOLS * 2}, "two functions named weather"),
        ({"tools": [tool(f"f{n}") for n in range(129)]}, "limit is 128"),
        ({"tools": [tool("f", description=3)]}, "description that is text"),
        ({"tools": [tool("f", description="\ud800")]}, "only JSON data"),
        ({"tools": [tool("f", description="x" * 10**6)]}, "limit is 1000000"),
        ({"tools": [tool("f", a={"default": object()})]}, "only JSON data"),
        ({"tools": [tool("f", a=nested(200))]}, "nested more than"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, 'of type "object"'),
        ({"tools": [strict(tool("f", a={"type": "text"}))]}, r"tools \(f\) at #/properties/a"),
        ({"tools": [strict(tool("f", a={"$ref": "#/gone"}))]}, "not in the schema"),
        ({"tools": [strict(tool("f"), "yes")]}, "true or false"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "needs allowed_tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "wether"}}}, "Did you mean weather"),
        ({"tool_choice": "required"}, "no tools are given"),
        ({"tools": TOOLS, "logit_bias": {9999: 1}}, "logit_bias"),
    ],
)
def test_bad_tools_are_named(puppets, options, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        puppets("xml").request(**options)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"tool_calls": "weather"}, "assistant's list"),
        ({"tool_calls": [call("a")], "role": "user"}, "assistant's list"),
        ({"tool_calls": [{"function": {}}]}, "without a function's 'name'"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": nested(70)}}]}, "nested too deeply"),
        ({"reasoning": 3}, "not a string"),
    ],
)
def test_bad_history_is_named(puppets, message, cause):
    with pytest.raises(PromptError, match=f"Message 1 .*{cause}"):
        puppets("hermes").request([{"role": "assistant", "content": "", **message}])


@pytest.mark.parametrize(
    "options",
    [{"tools": TOOLS}, {"enable_thinking": False}, {"verbosity": "low"}, {"continue_final_message": True}],
)
def test_chat_options_with_a_raw_prompt_are_refused(puppets, options):
    with pytest.raises(PromptError, match="needs the chat template"):
        puppets("hermes").request("Hi", **options)
