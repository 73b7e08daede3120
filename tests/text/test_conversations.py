"""What clients send: any history that OpenAI takes, a reply to continue, and options for the template."""

import sys

import pytest
from families import FAMILIES, Family, calls_of, result_of, spell, tool
from tiny import CHATML, N_VOCAB

from localspec.errors import ContextFullError, PromptError

TOOLS = [tool("weather", ["city"], city={"type": "string"})]
TURN = "[{{ m.role }}:{{ m.content }}]"


def said(*turns):
    return [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in turns]


def template(body):
    return Family("listed", "{% for m in messages %}" + body + "{% endfor %}")


def refusing(condition):
    return template("{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}" + TURN)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (template(TURN), "[system:a\n\nb][user:c][assistant:d][system:e][user:f]"),
        (
            template("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}"),
            "[system:a\n\nb][user:c][assistant:d][user:e\nf]",
        ),
        (
            refusing("m.role == 'system' and not loop.first"),
            "[system:a\n\nb][user:c][assistant:d][user:e\nf]",
        ),
        (refusing("m.role == 'system'"), "[user:a\n\nb\nc][assistant:d][user:e\nf]"),
    ],
)
def test_system_messages_take_the_roles_that_the_template_has(puppets, family, expected):
    messages = said("system:a", "system:b", "user:c", "assistant:d", "developer:e", "user:f")
    assert puppets(family).prompt(messages) == expected


def test_a_loss_that_no_repair_prevents_is_logged_once(puppets, caplog):
    puppet = puppets(template("{% if m.role == 'user' %}{{ m.content }}{% endif %}"))
    for _ in range(2):
        assert puppet.prompt(said("user:a", "assistant:b", "user:c")) == "ac"
    assert caplog.text.count("leaves out part") == 1


@pytest.mark.parametrize("arguments", ['{"city": "Pa', "Pa", '["Pa"]', "Pa" + "[" * 500])
@pytest.mark.slow
def test_broken_arguments_do_not_block_the_next_turn(puppet, arguments):
    call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    messages = [*said("user:Hi"), {"role": "assistant", "tool_calls": [call]}, *said("tool:Try again")]
    prompt = puppet.prompt(messages, tools=TOOLS)
    assert prompt.index("invalid_json") < prompt.index("Pa") < prompt.index("Try again")


def test_other_spellings_of_a_message(puppets):
    def tokens(**fields):
        return puppets("hermes").request([*said("user:Hi"), {"role": "assistant", **fields}]).tokens

    parts = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "output_text", "text": "Well"},
        {"type": "refusal", "refusal": "No"},
    ]
    assert tokens(content=parts) == tokens(content="Well\nNo", reasoning="Hm") != tokens(content="Well\nNo")
    assert tokens(content=None, refusal="No") == tokens(content="No")
    assert tokens(content=[{"type": "redacted_thinking", "data": "x"}]) == tokens(content="")
    function = {"name": "weather", "arguments": "{}"}
    assert tokens(function_call=function) == tokens(tool_calls=[{"function": function}]) != tokens()


def test_calls_that_a_template_leaves_out_are_written_with_real_markers(puppets):
    call = {"function": {"name": "weather", "arguments": {"city": "<|tool_call_end|>"}}}
    tokens = puppets("python").request([*said("user:Hi"), {"role": "assistant", "tool_calls": [call]}]).tokens
    assert [token for token in tokens if token >= N_VOCAB] == [N_VOCAB, N_VOCAB + 1]


def test_a_marker_in_a_value_that_the_template_prints_as_python_is_kept(puppets):
    puppet = puppets(Family("listed", "{{ [messages[0].content] }}"))
    assert puppet.prompt(said("user:<|im_end|>")) == "['<|im_end|>']"


@pytest.mark.parametrize(
    ("family", "begun", "end", "reply", "expected"),
    [
        ("plain", {"content": "It is "}, "assistant\nIt is ", "so", ("", "so")),
        ("hermes", {"content": "It"}, "assistant\nIt", "<think>x", ("", "<think>x")),
        ("xml", {"content": "It"}, "<think>\n</think>\n\nIt", " is", ("", " is")),
        ("xml", {"content": "It", "reasoning": "Hm"}, "<think>\nHm\n</think>\n\nIt", " is", ("", " is")),
        ("xml", {"reasoning": "Hm"}, "<think>\nHm", " so</think>\n\nYes", (" so", "Yes")),
        ("hermes", {"content": "<think>\nHm"}, "assistant\n<think>\nHm", "m</think>Yes", ("m", "Yes")),
        ("xml", {"content": ""}, "assistant\n<think>\n", "Hm</think>Yes", ("Hm", "Yes")),
    ],
)
def test_a_final_message_is_continued(puppets, family, begun, end, reply, expected):
    puppet, messages = puppets(family), [*said("user:Hi"), {"role": "assistant", **begun}]
    assert puppet.prompt(messages, continue_final_message=True).endswith(end)
    result = result_of(puppet.say(reply, messages, continue_final_message=True))
    assert (result.reasoning, result.text) == expected


def test_a_continued_message_stays_text_and_may_go_on_to_a_call(puppets):
    puppet, options = puppets("hermes"), {"continue_final_message": True, "tools": TOOLS}
    messages, calls = said("user:Hi", "assistant:<tool_call>"), [("weather", {"city": "Oslo"})]
    assert max(puppet.request(messages, **options).tokens) < N_VOCAB
    assert calls_of(result_of(puppet.say(spell("hermes", calls), messages, **options))) == calls


@pytest.mark.parametrize("messages", [said("user:Hi"), said("assistant:Hi")])
def test_only_a_reply_can_be_continued(puppets, messages):
    with pytest.raises(PromptError, match="continue_final_message needs"):
        puppets("plain").request(messages, continue_final_message=True)


def test_options_reach_a_template_that_reads_them(puppets, caplog):
    source = (
        "{% if reasoning_effort == 'medium' %}{{ raise_exception('No') }}{% endif %}{# </think> #}"
        "{{ messages[0].content }} {{ reasoning_effort }} {{ verbosity }} {{ thinking }} {{ mood }}"
    )
    options = {"verbosity": "low", "chat_template_kwargs": {"mood": "<s>"}}
    puppet = puppets(Family("listed", source))
    assert puppet.prompt(said("user:Hi"), reasoning_effort="medium", **options) == "Hi high low True <s>"
    assert puppet.prompt(said("user:Hi"), reasoning_effort="none") == "Hi low  False "
    assert not caplog.records


def test_options_that_a_template_cannot_use_are_logged_once(puppets, caplog):
    puppet = puppets(Family("listed", CHATML + "{# Its own, since notices are given once. #}"))
    options = {"reasoning_effort": "low", "verbosity": "high", "chat_template_kwargs": {"mood": 1}}
    for _ in range(2):
        assert puppet.request(**options).tokens == puppet.request().tokens
    assert [caplog.text.count(word) for word in ("no reasoning block", "'verbosity'", "'mood'")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, True),
    ],
)
def test_the_most_direct_switch_of_reasoning_wins(puppets, options, thinks):
    puppet = puppets("xml")
    assert puppet.request(**options).tokens == puppet.request(enable_thinking=thinks).tokens


def test_more_messages_than_tokens_are_refused_unread(puppets):
    with pytest.raises(ContextFullError, match="12000 messages"):
        puppets("plain").request([None] * 12_000)


@pytest.mark.parametrize("family", ["plain", "llama"])
@pytest.mark.slow
def test_work_grows_linearly_with_the_conversation(puppets, family):
    puppet = puppets(FAMILIES[family]._replace(markers=()), 10**6)

    def steps(turns):
        calls = [{"id": str(n), "function": {"name": "weather"}} for n in range(turns)]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "a"} for call in calls]
        messages = said("system:a", "user:b", "assistant:c") * turns
        messages += [{"role": "assistant", "tool_calls": calls}, *results[::-1]]
        events, before = [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            puppet.request(messages)
        finally:
            sys.setprofile(before)
        return len(events)

    steps(2)
    assert steps(300) < 11 * steps(30)
