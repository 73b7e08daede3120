"""Tool calls through the runner, with and without speculation."""

import json
from itertools import pairwise

import jsonschema
import pytest
from families import FAMILIES, tool, write_family
from tiny import EOS

from localspec import Runner

pytestmark = pytest.mark.slow

TOOLS = [tool("set", ["n"], n={"enum": ["on", "off", 3]}), tool("get", ["all"], all={"type": "boolean"})]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


def runner(path, **speculative):
    return Runner(path, speculative_config=speculative or {"method": "none"}, n_threads=1)


def outcome(result):
    calls = [(call.name, call.arguments) for call in result.tool_calls]
    return result.token_ids, result.logits_digest, result.text, result.reasoning, calls, result.finish_reason


@pytest.mark.parametrize("family", ["hermes-control", "xml", "gemma"])
def test_speculation_changes_no_call(tmp_path, family):
    path = write_family(tmp_path / "model.gguf", FAMILIES[family])
    options = {"tools": TOOLS, "tool_choice": "required", "enable_thinking": False, "max_tokens": 200}
    options |= {"logit_bias": {EOS: -100, 1: -100}, "temperature": 1, "seed": 3}
    with runner(path) as plain:
        expected = plain.chat(QUESTION, **options)
    assert len(expected.tool_calls) >= 2
    draft = {"method": "draft_model", "model": str(path), "adaptive": False, "num_speculative_tokens": 32}
    with runner(path, **draft) as drafted:
        chunks = list(drafted.stream(QUESTION, **options))
    assert outcome(chunks[-1].result) == outcome(expected)

    deltas = [(at, delta) for at, chunk in enumerate(chunks) for delta in chunk.tool_calls]
    for index, call in enumerate(expected.tool_calls):
        assert "".join(delta.arguments for _, delta in deltas if delta.index == index) == call.arguments
    # Somewhere the end of one call and the next one's opening marker were accepted together.
    ends = [a for (a, one), (_, two) in pairwise(deltas) if one.index != two.index]
    assert any(all(chunk.drafter for chunk in chunks[at : at + 6]) for at in ends)


@pytest.mark.real_model
def test_a_real_model_whose_template_knows_no_tools(real_model):
    tools = [tool("get_weather", ["city"], "The weather in a city", city={"type": "string", "maxLength": 30})]
    options = {"tools": tools, "temperature": 0, "max_tokens": 40}
    forced = {"tool_choice": "required", "parallel_tool_calls": False, **options}
    with runner(real_model("smollm2_135m"), method="auto") as model:
        result = model.chat(QUESTION, **forced)
        (call,) = result.tool_calls
        assert result.finish_reason == "tool_calls" and "Paris" in call.arguments
        jsonschema.validate(json.loads(call.arguments), tools[0]["function"]["parameters"])
        made = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        history = [
            *QUESTION,
            {"role": "assistant", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees and sunny in Paris."},
        ]
        assert "17" in model.chat(history, tool_choice="none", **options).text
    with runner(real_model("smollm2_135m")) as plain:
        assert outcome(plain.chat(QUESTION, **forced)) == outcome(result)
