"""The table of tool-call formats.

Some models have a format of their own, and get the generic one:

- DeepSeek R1 and V3.1: their own templates never show the tools.
- Command R+: its prompt demands a call in every reply, and an answer needs another template.
- Functionary 3.2: its prompt already opens the call, and its template fails on arguments that are a mapping.
- MiniMax M3: it writes nested values as nested tags, for which there is no grammar.
"""

# ruff: noqa: RUF001 (DeepSeek's markers are made of wide bars)

from functools import partial

from localspec.text.calls.gemma_format import Gemma
from localspec.text.calls.python_format import Python
from localspec.text.calls.syntax import Syntax
from localspec.text.calls.xml_format import Xml

_OBJECT = '{~"name": "$name", "arguments": $arguments}'
_WITH_ID = '{~"name": "$name", "arguments": $arguments((, "id": "$id"))}'


def _listed(opener: str, closer: str = "", call: str = _OBJECT) -> Syntax:
    return Syntax(call, f"{opener}~[~", ",((\n)) ", f"~]~{closer}" if closer else "~]")


def _invoked(section: str, prefix: str = "", attributes: str = "") -> Syntax:
    return Syntax(
        f'<{prefix}invoke name="$name">\n$arguments\n</{prefix}invoke>',
        start=f"<{section}>\n",
        end=f"\n</{section}>",
        arguments=partial(Xml, f'<{prefix}parameter·name="$key"{attributes}>$value</{prefix}parameter>'),
    )


def _keyed(tag: str = "{}", after_name: str = "", *, section: bool = False) -> Syntax:
    call, calls, key, value = map(tag.format, ("tool_call", "tool_calls", "arg_key", "arg_value"))
    return Syntax(
        f"<{call}>~$name{after_name}~$arguments~</{call}>",
        start=f"<{calls}>\n" * section,
        end=f"\n</{calls}>" * section,
        arguments=partial(Xml, f"<{key}>$key</{key}>~<{value}>$value</{value}>"),
    )


# SmolLM2 was trained on this, and a model whose own format we do not know is taught it.
TAUGHT = _listed("<tool_call>", "</tool_call>")

_QWEN_XML = Syntax(
    "<tool_call>\n<function=$name>\n$arguments\n</function>\n</tool_call>",
    arguments=partial(Xml, "<parameter=$key>$value</parameter>", pad="\n"),
    also=("<function=",),
)
_SEED = Syntax(
    "<seed:tool_call>\n<function=$name>\n$arguments\n</function>\n</seed:tool_call>",
    arguments=partial(Xml, "<parameter=$key>$value</parameter>"),
)
_LLAMA = Syntax(
    '{~(("type": "function", ))"name": "$name", "parameters": $arguments}',
    start="<|python_tag|>",
    between="; ",
    bare=tuple(
        f'{{{kind}"name": "$name",'.replace(" ", space)
        for kind in ("", '"type": "function", ')
        for space in (" ", "")
    ),
)
_HARMONY = Syntax(
    "<|channel|>commentary·to=functions.$name((<|channel|>commentary))(( <|constrain|> json))((·json))"
    "<|message|>$arguments",
    between=None,
    also=("<|channel|>analysis to=functions.", "to=functions."),
)
_LFM = Syntax("$name$arguments", "<|tool_call_start|>~[", ", ", "]<|tool_call_end|>", Python)
_KIMI = Syntax(
    "<|tool_call_begin|>~functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    start="<|tool_calls_section_begin|>~",
    end="~<|tool_calls_section_end|>",
)
_COHERE = Syntax(
    '{"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}',
    "<|START_ACTION|>~[\n    ",
    ",\n    ",
    "\n]<|END_ACTION|>",
)
_SOLAR = Syntax(
    "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments<|tool_call:end|>",
    "<|tool_calls|>~",
)
_DEEPSEEK_R1 = Syntax(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name¶```json\n$arguments\n```<｜tool▁call▁end｜>",
    start="<｜tool▁calls▁begin｜>~",
    end="~<｜tool▁calls▁end｜>",
)
_KIMI_K3 = Syntax(
    '<|open|>call·tool="$name"·index="$id"<|sep|>$arguments<|close|>call<|sep|>',
    "<|open|>tools<|sep|>~",
    "~",
    "<|close|>tools<|sep|>((<|close|>message<|sep|>))",
    partial(Xml, '<|open|>argument·key="$key"·type="$id"<|sep|>$value<|close|>argument<|sep|>'),
)
_MINICPM = Syntax(
    '<function·name="$name">~$arguments~</function>',
    arguments=partial(Xml, '<param·name="$key">$value</param>', cdata=True),
)
_MUSE = _invoked("atem:function_calls", "atem:")
_MUSE = Syntax(
    _MUSE.start + _MUSE.call + _MUSE.end,
    between="<|eom|><|start|>assistant·to=$to<|message|>",
    arguments=_MUSE.arguments,
    header=" to=$name<|message|>",
)
_INKLING = Syntax(
    '<|content_invoke_tool_json|>~{"name": "$name", "args": $arguments}',
    between="<|end_message|><|message_model|>$to",
    end="((<|end_message|>))",
    header="$name",
)
_GIGACHAT = Syntax(f"<|message_sep|>¶¶function·call<|role_sep|>¶~{_OBJECT}", between=None)

# The first row whose signs all occur in a chat template, or in its output, gives its format.
FORMATS: list[tuple[tuple[str, ...], Syntax]] = [
    (("<|tool_call>", "call:"), Syntax("<|tool_call>~call:$name$arguments<tool_call|>", arguments=Gemma)),
    (("<|channel|>commentary", "functions."), _HARMONY),  # gpt-oss
    (("[TOOL_CALLS]", "[CALL_ID]"), Syntax("[TOOL_CALLS]~$name(([CALL_ID]$id))[ARGS]$arguments")),
    (("[TOOL_CALLS]", "[ARGS]"), Syntax("[TOOL_CALLS]~$name[ARGS]$arguments")),
    (("[TOOL_CALLS]",), _listed("[TOOL_CALLS]", call=_WITH_ID)),  # Mistral before 3.2
    (("<seed:tool_call>",), _SEED),
    (("<tool_call>", "<function=", "<parameter="), _QWEN_XML),
    (("<tool_call>", "<arg_key>"), _keyed()),  # GLM
    (("<ifm|arg_key>",), _keyed("ifm|{}", section=True)),
    (("<arg_key:opensource>",), _keyed("{}:opensource", "<tool_sep:opensource>", section=True)),  # Hunyuan
    (("<minimax:tool_call>",), _invoked("minimax:tool_call")),
    (("<｜DSML｜function_calls>",), _invoked("｜DSML｜function_calls", "｜DSML｜", ' string="$id"')),
    (("<｜DSML｜tool_calls>",), _invoked("｜DSML｜tool_calls", "｜DSML｜", ' string="$id"')),
    (("<|tool_call_start|>",), _LFM),
    (("List of tools: ", "<|im_start|>"), _LFM),
    (("<|tool_calls_section_begin|>",), _KIMI),
    (("<|open|>call tool=",), _KIMI_K3),
    (("function<｜tool▁sep｜>", "```json"), _DEEPSEEK_R1),
    (('<function name="', '<param name="'), _MINICPM),
    (("<atem:function_calls>",), _MUSE),
    (("<|content_invoke_tool_json|>",), _INKLING),
    (("<|START_ACTION|>",), _COHERE),
    (("<|tool_call:begin|>",), _SOLAR),
    (
        ("<|tools_prefix|>",),
        _listed("<|tools_prefix|>", "<|tools_suffix|>", '{"$name": $arguments}'),
    ),  # Apertus
    (("<TOOLCALL>",), _listed("<TOOLCALL>", "</TOOLCALL>")),  # Nemotron Nano 2
    (("<tool_calls>[",), _listed("<tool_calls>", "</tool_calls>", _WITH_ID)),  # Apriel
    (('<tool_calls>\n{"name"',), Syntax(_OBJECT, "<tool_calls>\n", end="\n</tool_calls>")),  # MiniMax M1
    (("<|function_call|>",), Syntax(f"<|function_call|>~{_OBJECT}", between=None)),  # GigaChat 3.1
    (("function call<|role_sep|>",), _GIGACHAT),  # GigaChat 3
    (("<|tool_call|>", "JSON list"), _listed("<|tool_call|>")),  # Granite 3
    (("functools[",), Syntax(_OBJECT, "functools[~", ", ", "]")),  # FireFunction
    (("<function=", "<|eom_id|>"), Syntax("<function=$name>$arguments</function>")),  # Functionary 3.1
    (("<tool_call>", '"arguments"'), Syntax(f"<tool_call>\n{_OBJECT}\n</tool_call>")),  # Qwen, SmolLM3
    (("<|start_header_id|>", '"parameters"'), _LLAMA),
]
