"""Conversations and replies under every chat template that llama.cpp ships."""

import json
import random
import re
from typing import Literal

import engine_source
import gguf
import pydantic
import pytest
from families import Family, calls_of, result_of, tool

from localspec.config.options import RequestOptions
from localspec.errors import LocalSpecError
from localspec.text.prompt import PromptEncoder
from localspec.text.template import ChatTemplate

STRING = {"type": "string", "description": "Text"}
TOOLS = [
    tool("read", ["path"], "Reads a file", path=STRING, offset={"type": "integer", "description": "A line"}),
    tool("stop", description="Ends the task"),
]
NOT_FOR_CHAT = re.compile("-tts$|translategemma")  # they take speech or language settings

# These get the taught format: the template shows no tools, or we do not know its syntax.
TAUGHT = re.compile(
    "SmolLM3|ASR|R1-Distill|V3.1|rwkv|gemma-2|Phi-3.5|command-r-plus|MiniMax-M3|functionary-medium-v3.2"
)


class Text:
    """A vocabulary whose tokens are the prompt's characters."""

    bos_text, eos_text, control_ids, special_pattern = "<s>", "</s>", {}, None

    def __init__(self, template):
        self.chat_template = template

    def overflows(self, text, limit):
        return len(text) > limit

    def encode(self, segments):
        return "".join(text for text, _ in segments)


@pytest.fixture(scope="module")
def templates():
    found = engine_source.templates()
    assert len(found) > 70
    return found


@pytest.fixture(scope="module")
def encoders(templates):
    chats = {name: text for name, text in templates.items() if not NOT_FOR_CHAT.search(name)}
    return {name: PromptEncoder(Text(text), 100_000) for name, text in chats.items()}


def prompt(encoder, messages, **options):
    return encoder.encode(messages, RequestOptions(**options)).tokens


def conversation(shape):
    """A letter for each message. C has a call, D two and text, X one that was cut, E nothing, R a result."""
    roles = {"S": "system", "V": "developer", "U": "user", "R": "tool"}
    messages, waiting = [], []
    for at, letter in enumerate(shape):
        message = {
            "role": roles.get(letter, "assistant"),
            "content": None if letter in "CXE" else f"Word{at}x",
        }
        if letter in "CDX":
            waiting = [f"call_{at}_{n}" for n in range(1 + (letter == "D"))]
            arguments = [json.dumps({"path": f"Word{at}{n}y"})[: -2 if letter == "X" else None] for n in "01"]
            message["reasoning_content"] = "Hm."
            message["tool_calls"] = [
                {"id": identity, "type": "function", "function": {"name": "read", "arguments": text}}
                for identity, text in zip(waiting, arguments, strict=False)
            ]
        if letter == "R":
            message["tool_call_id"] = waiting.pop() if waiting else "call_gone"
        messages.append(message)
    return messages


CHATS = ["U", "S", "SSU", "SVUAU", "SUASU", "UASU", "USAU", "SUS", "UU", "SAU", "UAAU", "UA", "UEU"]
AGENTS = [
    "SUCR",
    "SUDRR",
    "UDRRAU",
    "UCRU",
    "UCRCRAUCR",
    "SUXR",
    "SUCRSU",
    "SRU",
    "UARU",
    "SCR",
    "UCU",
    "UACR",
]


@pytest.mark.parametrize("shape", CHATS + AGENTS)
@pytest.mark.slow
def test_every_message_reaches_the_model(encoders, shape):
    messages, faults = conversation(shape), {}
    words = re.findall(r"Word\d+[xy]", json.dumps(messages))
    for name, encoder in encoders.items():
        for tools in (TOOLS, None) if shape in AGENTS else (None, TOOLS):
            try:
                text = prompt(encoder, messages, tools=tools)
            except LocalSpecError as error:
                text = faults[name] = str(error)
            if lost := [word for word in words + ["Reads a file"] * bool(tools) if word not in text]:
                faults.setdefault(name, lost)
    assert not faults, "\n".join(f"{name}: {fault!r}" for name, fault in faults.items())


def test_an_ordinary_chat_is_left_to_the_template(encoders):
    messages = conversation("UAU")
    messages[1] |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Hm.")
    for name, encoder in encoders.items():
        own = encoder._template.text({"messages": messages, "functions": "[]"})
        assert prompt(encoder, messages) == own, name


@pytest.mark.slow
def test_a_long_conversation_gets_the_repairs_that_all_of_it_needs(encoders, monkeypatch):
    rng = random.Random(0)
    usual = ["UA", "UCRA", "UCRCRCRCRCRCRCRA"]
    for fault in ["", "U", "UAS", "UCRCRCRCR", "UDRRA", "UCRCRCRRCRCRCRA", "UAA", "UE"]:
        exchanges = [rng.choice(usual)] * 9
        messages = conversation("".join([*exchanges[:6], fault, *exchanges[6:], "U"]))
        for name in rng.sample(sorted(encoders), 8):
            abridged = prompt(encoders[name], messages, tools=TOOLS)
            with monkeypatch.context() as patch:
                patch.setattr("localspec.text.repairs.abridged", list)
                assert prompt(encoders[name], messages, tools=TOOLS) == abridged, (name, fault)


@pytest.mark.parametrize("shape", ["UA" * 50 + "U", "SU" + "CR" * 50, "UCRCRA" * 20 + "U"])
def test_a_long_conversation_without_faults_is_rendered_once(encoders, monkeypatch, shape):
    sizes, text = [], ChatTemplate.text
    monkeypatch.setattr(
        ChatTemplate, "text", lambda *given: sizes.append(len(given[1]["messages"])) or text(*given)
    )
    for name in ("openai-gpt-oss-120b", "google-gemma-4-31B-it"):
        prompt(encoders[name], conversation(shape), tools=TOOLS)
    assert [size for size in sizes if size > 50] == [len(shape)] * 2


@pytest.mark.slow
def test_templates_that_are_not_for_chat_answer_or_refuse_in_one_line(templates):
    for name in filter(NOT_FOR_CHAT.search, templates):
        with pytest.raises(LocalSpecError, match=r"^The model's chat template [^\n]*$"):
            prompt(PromptEncoder(Text(templates[name]), 1000), conversation("U"))


@pytest.mark.parametrize("effort", ["none", "minimal", "medium", "xhigh"])
def test_every_effort_is_taken(encoders, effort):
    options = {"reasoning_effort": effort, "verbosity": "low", "chat_template_kwargs": {"other": [1]}}
    texts = {name: prompt(encoder, conversation("U"), **options) for name, encoder in encoders.items()}
    nearest = {"none": "low", "minimal": "low", "medium": "medium", "xhigh": "high"}[effort]
    assert f"Reasoning: {nearest}\n" in texts["openai-gpt-oss-120b"]
    assert texts["Qwen3.5-4B"].endswith("</think>\n\n") == (effort == "none")


def test_a_final_message_is_continued(encoders):
    for name, encoder in encoders.items():
        text = prompt(encoder, conversation("UA"), continue_final_message=True)
        assert text.startswith(prompt(encoder, conversation("U"))) and text.endswith("Word1x"), name


def test_a_model_gets_its_own_tool_prompt(encoders):
    taught = [
        name
        for name, each in encoders.items()
        if "You can call these" in prompt(each, conversation("U"), tools=TOOLS)
    ]
    assert taught == list(filter(TAUGHT.search, encoders))


_TAGS = re.compile(
    r"<\|[\w:\"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\uff5cDSML\uff5c|</?[\w:|]*(?:think|tool_calls?|arg_\w+)[\w:]*>|"
    r"<\uff5ctool\u2581[\w\u2581]+\uff5c>"
)
_ENDS = re.compile(
    r"\s*(<\|(im_end|eo[tm]_id|call|calls|end_of_text|role_end|message_sep|END_OF_TURN_TOKEN|ifm\|im_end|"
    r"observation)\|>|</s>|<seed:eos>|<\|tool_response>|\[e~\[|<end_of_sentence>|<SPECIAL_12>|<sep>|"
    r"<\|(eot|end_of_msg|content_model_end_sampling)\|>|"
    r"</assistant>|<\uff5c(end|hy_eos)|\[Done|(?<=</tool_calls>)\n<\|end\|>)"
)


@pytest.mark.parametrize("kind", ["text", "control"])
@pytest.mark.slow
def test_a_call_as_the_template_writes_it_is_parsed(encoders, templates, puppets, kind):
    """The template is the witness: what it makes of a past call is what the model was trained to write."""
    arguments = {"offset": 3, "path": "a <b> c"}
    messages = [*conversation("U"), {"role": "assistant", "content": ""}, {"role": "tool", "content": "Done"}]
    messages[1]["tool_calls"] = [{"id": "abcdefghi", "function": {"name": "read", "arguments": arguments}}]
    faults = {}
    for name, encoder in encoders.items():
        if TAUGHT.search(name):
            continue
        form = encoder.dialect.tool_use.format
        whole = prompt(encoder, messages, tools=TOOLS).rpartition("Word0x")[2]
        start = re.search(
            "|".join(map(re.escape, [form.opening.tags[0].text, " to=functions", '{"name"'])), whole
        )
        reply = whole[start.start() : _ENDS.search(whole, start.end()).start()]
        tags = dict.fromkeys(_TAGS.findall(reply)) if kind == "control" else ()
        puppet = puppets(Family("", templates[name], tuple(tags), gguf.TokenType.CONTROL), 20_000)
        chunks = puppet.say(reply, tools=TOOLS, enable_thinking=False)
        if not chunks or (calls_of(result_of(chunks)), chunks[-1].result.text) != ([("read", arguments)], ""):
            faults[name] = reply
    assert not faults, "\n".join(f"{name}: {fault!r}" for name, fault in faults.items())


_HEAD = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
_JSON, _PAIR = '{"path": "a"}', "<arg_key>path</arg_key>\n<arg_value>a</arg_value>"
_XML = "<function=read>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"
_ATEM = (
    ' to=read<|message|><atem:function_calls>\n<atem:invoke name="read">\n'
    '<atem:parameter name="path">a</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)
_INVOKE = f'<|message_model|>read<|content_invoke_tool_json|>{{"name":"read","args":{_JSON}}}<|end_message|>'
_K3 = (
    '<|open|>call tool="read" index="1"<|sep|><|open|>argument key="path" type="string"<|sep|>a'
    "<|close|>argument<|sep|><|close|>call<|sep|>"
)
_PARAM = '<function name="read"><param name="path">{}</param></function>'
_GEMMA = '<|tool_call>call:read{path:<|"|>a<|"|>}<tool_call|>'


@pytest.mark.parametrize(
    ("name", "reply", "reasoning", "text", "calls"),
    [
        ("openai-gpt-oss-120b", _HEAD + "final<|message|>Yes", "Hm.", "Yes", 0),
        ("openai-gpt-oss-120b", "<|channel|>final<|message|>Yes", "", "Yes", 0),
        (
            "openai-gpt-oss-120b",
            _HEAD + f"commentary to=functions.read <|constrain|>json<|message|>{_JSON}",
            "Hm.",
            "",
            1,
        ),
        ("openai-gpt-oss-120b", _HEAD + f"analysis to=functions.read<|message|>{_JSON}", "Hm.", "", 1),
        (
            "openai-gpt-oss-120b",
            _HEAD + "commentary<|message|>Wait.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.read json<|message|>{_JSON}",
            *("Hm.", "Wait.", 1),
        ),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]Yes", "Hm.", "Yes", 0),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            "[THINK]Hm.[/THINK]So" + f"[TOOL_CALLS]read[ARGS]{_JSON}" * 2,
            "Hm.",
            "So",
            2,
        ),
        ("Mistral-Small-3.2-24B-Instruct-2506", f"[TOOL_CALLS]read[ARGS]{_JSON}", "", "", 1),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            f'[TOOL_CALLS] [{{"name": "read", "arguments": {_JSON}}}]',
            "",
            "",
            1,
        ),
        ("GLM-4.6", f"\n<think>Hm.</think>\nSo\n<tool_call>read\n{_PAIR}\n</tool_call>", "Hm.", "So", 1),
        ("GLM-4.7-Flash", "Hm.</think>" + f"<tool_call>read{_PAIR}</tool_call>" * 2, "Hm.", "", 2),
        ("LFM2-8B-A1B", "<|tool_call_start|>[read(path=\"a\"), read(path='a')]<|tool_call_end|>", "", "", 2),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"name":"read","parameters":{"path":"a"}}', "", "", 1),
        (
            "meta-llama-Llama-3.2-3B-Instruct",
            f'{{"type": "function", "name": "read", "parameters": {_JSON}}}',
            "",
            "",
            1,
        ),
        ("Qwen3.5-4B", f"Hm.\n<tool_call>\n{_XML}\n</think>\n\n", "Hm.", "", 1),
        ("Qwen3.5-4B", f"Hm.\n<tool_call>\n{_XML}", "Hm.", "", 1),
        ("Qwen3-Coder", f"So\n\n{_XML}", "", "So", 1),
        (
            "Qwen-Qwen3-0.6B",
            f'<think>Hm.<tool_call>{{"name":"read","arguments":{_JSON}}}</tool_call>',
            "Hm.",
            "",
            1,
        ),
        ("google-gemma-4-31B-it", _GEMMA, "", "", 1),
        ("muse-glimmer", _ATEM, "", "", 1),
        ("muse-glimmer", " to=self<|message|>Hm." + f"<|eom|><|start|>assistant{_ATEM}" * 2, "Hm.", "", 2),
        ("thinkingmachines-Inkling", "<|content_thinking|>Hm.<|end_message|>" + _INVOKE * 2, "Hm.", "", 2),
        ("thinkingmachines-Inkling", "<|content_text|>I read<|end_message|>" + _INVOKE, "", "I read", 1),
        (
            "Kimi-K3",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>"
            f"<|open|>tools<|sep|>{_K3 * 2}<|close|>tools<|sep|><|close|>message<|sep|>",
            *("Hm.", "", 2),
        ),
        ("openbmb-MiniCPM5-1B", "\n".join(map(_PARAM.format, ["a", "<![CDATA[a]]>"])), "", "", 2),
        ("Cohere2MoE", "Hm.<|END_THINKING|><|START_TEXT|>Yes<|END_TEXT|>", "Hm.", "Yes", 0),
        ("upstage-Solar-Open-100B", "<|think|>Hm.<|end|><|begin|>assistant<|content|>Yes", "Hm.", "Yes", 0),
        ("ByteDance-Seed-OSS", "<seed:think>Hm.</seed:think>Yes", "Hm.", "Yes", 0),
        ("Apriel-1.6-15b-Thinker-fixed", "Hm.\n[BEGIN FINAL RESPONSE]\nYes", "Hm.", "Yes", 0),
        (
            "muse-glimmer",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes",
            "Hm.",
            "Yes",
            0,
        ),
        (
            "Kimi-K3",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes<|close|>response<|sep|>",
            "Hm.",
            "Yes",
            0,
        ),
        (
            "thinkingmachines-Inkling",
            "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes",
            "Hm.",
            "Yes",
            0,
        ),
    ],
)
@pytest.mark.parametrize(
    "kind", [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL], ids=["text", "control"]
)
@pytest.mark.slow
def test_what_real_models_write(templates, puppets, kind, name, reply, reasoning, text, calls):
    # llama.cpp ends a reply at gpt-oss's and Solar's <|end|> unless the vocabulary has their other ends.
    ends = ("<|return|>", "<|call|>") if "<|end|>" in reply else ()
    puppet = puppets(Family("", templates[name], (*dict.fromkeys(_TAGS.findall(reply)), *ends), kind), 20_000)
    for options in [{"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"} if calls else {}]:
        if not (text and "tool_choice" in options):
            result = result_of(puppet.say(reply, **options))
            assert (result.reasoning, result.text) == (reasoning, text)
            assert calls_of(result) == [("read", {"path": "a"})] * calls


def test_gemma_s_thoughts_around_calls(templates, puppets):
    tags = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
    for kind in (gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL):
        puppet = puppets(Family("", templates["google-gemma-4-31B-it"], tags, kind), 20_000)
        early = result_of(puppet.say(f"<|channel>thought\nHm.{_GEMMA}", tools=TOOLS, enable_thinking=True))
        assert (early.reasoning, calls_of(early)) == ("Hm.", [("read", {"path": "a"})])
        for thinks in (None, False):
            options = {"tools": TOOLS, "enable_thinking": thinks}
            result = result_of(puppet.say("<|channel>thought\n<channel|>Yes", conversation("UCR"), **options))
            assert (result.reasoning, result.text) == ("", "Yes")


def test_every_template_shows_every_field_of_a_pydantic_model(encoders):
    class Street(pydantic.BaseModel):
        house_number: int = pydantic.Field(description="Counted from the square")
        next_street: "Street | None" = None

    class Home(pydantic.BaseModel):
        postal_town: str
        roof_kind: Literal["thatched", "tiled"] | None

    class Person(pydantic.BaseModel):
        first_home: Home
        other_homes: list[Home] | None

    class Route(pydantic.BaseModel):
        way_point: Street | Home

    words = {
        Person: "first_home other_homes postal_town roof_kind thatched",
        Route: "house_number square next_street tiled",
    }
    for model, wanted in words.items():
        tools = [{"type": "function", "function": {"name": "save", "parameters": model.model_json_schema()}}]
        for name, encoder in encoders.items():
            text = prompt(encoder, conversation("U"), tools=tools)
            assert not [word for word in wanted.split() if word not in text], name


def test_templates_get_what_they_expect_of_their_caller(encoders):
    def text(name, **options):
        return prompt(encoders[name], conversation("U"), **options)

    assert not [name for name in encoders if "26 Jul 2024" in text(name)]
    assert "thinking budget, which is 512" in text("ByteDance-Seed-OSS", reasoning_budget=512)
    assert "thinking budget is 0" in text("ByteDance-Seed-OSS", enable_thinking=False)
    assert "You MUST call tools" in text("Kimi-K3", tools=TOOLS, tool_choice="required")
    for name in ("Kimi-K3", "Cohere2MoE", "deepseek-ai-DeepSeek-V4"):
        assert "postal_town" in text(name, json_schema={"required": ["postal_town"]}), name
    for name in ("Kimi-K3", "muse-glimmer"):
        assert text(name, reasoning_effort="low") != text(name, reasoning_effort="high"), name
    for name in ("MiniMax-M3", "muse-spark", "Cohere2MoE"):
        assert text(name, enable_thinking=True) != text(name, enable_thinking=False), name


def test_half_an_emoji_in_a_conversation_is_replaced(encoders):
    def text(half):
        messages = conversation("UCR")
        messages[1]["tool_calls"][0]["function"]["arguments"] = json.dumps({"path": f"a{half}"})
        messages[2]["content"] = f"Shipped {half}"
        return prompt(encoders["Qwen3-Coder"], messages, tools=TOOLS)

    assert text("\ud83d") == text("\ufffd")
