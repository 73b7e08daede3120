"""A model that would think for ever is made to answer, in every style of reasoning block."""

import json
import re

import gguf
import numpy as np
import pytest
import tiny
from families import Family, result_of, tool

from localspec.text.reasoning import BLOCKS

HELLO = [{"role": "user", "content": "Hi"}]
FLAG = {
    "type": "object",
    "properties": {"on": {"const": True}},
    "required": ["on"],
    "additionalProperties": False,
}
ASKED = {
    "text": {},
    "schema": {"json_schema": FLAG},
    "tools": {"tools": [tool("stop")], "tool_choice": "required", "parallel_tool_calls": False},
}


def family(signs, block, kind):
    tags = re.findall(r"<[^<>]+>|\[/?THINK]", "".join([block.opener, block.closer, block.turn, block.lead]))
    tags += ["<|return|>", "<|call|>"] * ("<|end|>" in tags)  # without these, llama.cpp ends a reply there
    return Family("listed", f"{{# {' '.join(signs)} #}}{tiny.CHATML}", tuple(dict.fromkeys(tags)), kind)


def ramble(puppet, opening, words="x", **options):
    """The result of a model that writes `opening`, and then `words` over and over while it may."""
    request = puppet.request(HELLO, **{"max_tokens": 150, **options})
    wishes = (
        puppet.vocabulary._tokenize(opening, control=True)
        + [tiny.FIRST_BYTE + b for b in words.encode()] * 999
    )
    while not request.finish_reason:
        logits = np.zeros(puppet.vocabulary.size, np.float32)
        logits[[tiny.FIRST_BYTE + ord(" "), tiny.FIRST_BYTE + ord("\n")]] = -5
        logits[wishes[request.generated]] = 10
        request.emit(logits)
    return result_of(list(request.chunks))


@pytest.mark.parametrize(
    "kind", [gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED], ids=["control", "text"]
)
@pytest.mark.parametrize(("signs", "block"), BLOCKS, ids=[signs[-1] for signs, _ in BLOCKS])
@pytest.mark.slow
def test_the_thought_ends_at_the_budget_and_an_answer_follows(puppets, signs, block, kind):
    puppet = puppets(family(signs, block, kind))
    results = {
        name: ramble(puppet, block.opener + block.label, reasoning_budget=7, **ASKED[name]) for name in ASKED
    }
    assert {result.reasoning for result in results.values()} == {"x" * 7}
    assert set(results["text"].text) == {"x"}
    assert json.loads(results["schema"].text) == {"on": True}
    assert [call.name for call in results["tools"].tool_calls] == ["stop"]


@pytest.fixture
def thinker(puppets):
    return puppets(Family("listed", tiny.THINKING))


@pytest.mark.parametrize("asked", ["text", "schema"])
def test_a_character_or_a_closer_that_has_begun_is_finished(thinker, asked):
    assert ramble(thinker, "", "歪", reasoning_budget=4, **ASKED[asked]).reasoning == "歪歪"
    result = ramble(thinker, "ab</", reasoning_budget=4, **ASKED[asked])
    assert result.reasoning == "ab" and "think" not in result.text


def test_a_thought_that_ends_in_time_is_left_alone(thinker):
    results = [ramble(thinker, "abc</think>", reasoning_budget=budget) for budget in (None, 20)]
    assert results[0].token_ids == results[1].token_ids


def test_an_effort_is_a_budget_only_where_the_template_has_no_levels(thinker, puppets):
    assert [len(ramble(thinker, "", reasoning_effort=effort).reasoning) for effort in ("low", "medium")] == [
        30,
        75,
    ]
    assert len(ramble(thinker, "", reasoning_effort="minimal", max_tokens=None, stop="x").reasoning) == 256
    levelled = puppets(Family("listed", "{{ reasoning_effort }}" + tiny.THINKING))
    assert not ramble(levelled, "", reasoning_effort="low").text
    assert not ramble(thinker, "", reasoning_budget=0).reasoning


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "a"),
        ("<|im_start|>us", "a"),
        ("a<|im_start|>", ""),
        ("<|im_", "a"),
        ("<|im_start|>b", "auser"),
        ("start", "auser"),
    ],
)
@pytest.mark.parametrize("name", ["plain", "hermes-control"])
def test_a_stop_string_may_spell_a_control_token(puppets, name, stop, text):
    result = result_of(puppets(name).say("a<|im_start|>user", stop=stop))
    assert (result.text, result.stop_text) == (text, None if text == "auser" else stop)
