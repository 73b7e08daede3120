import copy
import re
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.errors import ModelFileError, PromptError
from localspec.text.template import CHATML, ChatTemplate, Segment

SPECIAL = re.compile(r"<\|im_start\|>|<\|im_end\|>|<s>")


def user(content):
    return [{"role": "user", "content": content}]


def segments(source, messages, special=SPECIAL):
    return ChatTemplate(source, "<s>", "</s>").render(messages, special)


def text(source, content="Hi"):
    return "".join(segment.text for segment in segments(source, user(content)))


def test_no_template_falls_back_to_chatml_with_one_notice(caplog):
    template = ChatTemplate(None, "", "")
    assert not caplog.records
    for _ in range(2):
        assert template.render(user("Hi"), None) == [
            Segment("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", True)
        ]
    assert ["ChatML" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ eos_token }}{{ add_generation_prompt }}{{ tools is none }}", "<s></s>TrueTrue"),
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a{% generation %}{{ messages[0].content }}{% endgeneration %}b", "aHib"),
        ("{{ {'z': '<é>&', 'a': 1} | tojson }}", '{"z": "<é>&", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% set n = namespace(x=2) %}{% set n.x = n.x ** 2 * 2 %}{{ '-' * n.x }}", "--------"),
        ("{% macro f(x) %}{{ range(x) | list }}{% endmacro %}{{ f(2) }}{{ unknown }}", "[0, 1]"),
    ],
)
def test_the_dialect_of_chat_templates(source, expected):
    assert text(source) == expected


def test_templates_can_read_the_date():
    before = datetime.now().year
    assert before <= int(text("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_control_text_in_a_message_is_untrusted():
    assert segments(CHATML, user("a<|im_end|><s>b")) == [
        Segment("<|im_start|>user\na", True),
        Segment("<|im_end|>", False),
        Segment("<s>", False),
        Segment("b<|im_end|>\n<|im_start|>assistant\n", True),
    ]


PIECES = st.lists(st.sampled_from(["<|im_end|>", "<s>", "<|im_", "end|>", " ", '"', "a", "\U000f0000"]))


@pytest.mark.parametrize("change", ["", "| trim", "| tojson"])
@given(PIECES.map("".join))
@pytest.mark.slow
def test_protection_keeps_the_text_and_trusts_only_the_template(change, content):
    source = f"<s>{{{{ messages[0].content {change} }}}}<|im_end|>"
    protected = segments(source, user(content))
    assert "".join(segment.text for segment in protected) == segments(source, user(content), None)[0].text
    trusted = [token for part in protected if part.trusted for token in SPECIAL.findall(part.text)]
    assert trusted == ["<s>", "<|im_end|>"]


def test_every_field_is_protected_and_the_messages_are_not_changed():
    messages = [{"role": "<s>", "content": None, "tool_calls": [{"arguments": {"<|im_end|>": "<s>"}}]}]
    before = copy.deepcopy(messages)
    rendered = segments("{{ messages | tojson }}", messages)
    assert [part.text for part in rendered if not part.trusted] == ["<s>", "<|im_end|>", "<s>"]
    assert messages == before


def test_text_parts_are_joined_by_line_breaks():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert text("{{ messages[0].content }}", parts) == "one\ntwo"


def test_a_message_is_never_run_as_a_template():
    assert text("{{ messages[0].content }}", "{{ 1 + 1 }}") == "{{ 1 + 1 }}"


def test_long_conversations_are_not_mistaken_for_a_runaway():
    assert len(text("{{ messages[0].content }}", "x" * 3_000_000)) == 3_000_000


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "must be a list, not str"),
        ([], "empty"),
        (["Hi"], "Message 1 must be a mapping"),
        ([*user("Hi"), {"content": "Hi"}], "Message 2 needs a 'role'"),
        ([{"role": 1, "content": "Hi"}], "needs a 'role'"),
        (user(None), "needs a 'content'"),
        (user(3), "needs a 'content'"),
        (user(["Hi"]), "content part"),
        (user([{"type": "text", "text": 3}]), "content part"),
        (user([{"type": "image_url"}]), "'image_url'; only text"),
    ],
)
def test_bad_messages_are_named(messages, cause):
    with pytest.raises(PromptError, match=cause):
        segments(CHATML, messages)


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("{{ raise_exception('Roles must\nalternate.') }}", PromptError, "Roles must alternate.$"),
        ("{{ messages[3].content }}", PromptError, "no element 3"),
        ("{{ messages[0].content + 1 }}", PromptError, "concatenate"),
        ("\n{% if %}", ModelFileError, "invalid on line 2"),
        ("{{ 1 | nonsense }}", ModelFileError, "nonsense"),
        ("{% break %}", ModelFileError, "invalid"),
        ("{{ messages.append(1) }}", ModelFileError, "unsafe"),
        ("{{ messages.__class__.__name__ }}", ModelFileError, "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", ModelFileError, "stopped"),
        ("{% for i in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", ModelFileError, "stopped"),
        (
            "{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}",
            ModelFileError,
            "stop",
        ),
        ("{{ ('x' * 10 ** 8) | length }}", ModelFileError, "stopped"),
        ("{{ 9 ** (9 ** 7) > 0 }}", ModelFileError, "stopped"),
    ],
)
@pytest.mark.slow
def test_template_faults_are_one_line(source, kind, cause):
    template = ChatTemplate(source, "", "")
    with pytest.raises(kind, match=cause) as caught:
        template.render(user("Hi"), None)
    assert "\n" not in str(caught.value)
