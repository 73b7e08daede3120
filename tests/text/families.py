"""Tiny models that write tool calls and reasoning as each family does, and a way to dictate their replies."""

import json
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import tiny
import tiny_vocab
from scripted import promise

from localspec.config.options import RequestOptions
from localspec.decode.prepare import RequestMaker

CONTEXT = 4096
_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


def _template(call, result="<tool_response>{{ m.content }}</tool_response>", thought="", start=""):
    return (
        _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + thought + "{% endif %}"
        "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{% for c in m.tool_calls | default([]) %}{% set f = c.function %}" + call + "{% endfor %}"
        "<|im_end|>\n{% endfor %}<|im_start|>assistant\n" + start
    )


_THINK = "<think>{{ m.reasoning_content }}</think>"
_QWEN = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
_GEMMA = ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>")
HERMES = _template(
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
    thought=_THINK,
    start="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
)
XML = _template(
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    thought=_THINK,
    start="<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
)
LLAMA = _template(
    "{% if loop.length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    result="<|start_header_id|>{{ m.content }}",
)
GEMMA = _template(
    "<|tool_call>call:{{ f.name }}{ {%- for k, v in f.arguments | items %}"
    '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>',
    result="response:{{ m.name }} {{ m.content }}",
    thought="<|channel>thought\n{{ m.reasoning }}<channel|>",
)
GLM = _template(
    "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
)
MISTRAL = _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
LFM = _template("{# <|tool_call_start|> #}")  # like the real one, it leaves past calls out
_GLM = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")


class Family(NamedTuple):
    style: str
    template: str
    markers: tuple = ()
    kind: gguf.TokenType = gguf.TokenType.USER_DEFINED


FAMILIES = {
    "hermes": Family("hermes", HERMES, _QWEN),
    "hermes-control": Family("hermes", HERMES, _QWEN, gguf.TokenType.CONTROL),
    "hermes-text": Family("hermes", HERMES),
    "xml": Family("xml", XML, _QWEN),
    "llama": Family("llama", LLAMA, ("<|python_tag|>", "<|start_header_id|>"), gguf.TokenType.CONTROL),
    "gemma": Family("gemma", GEMMA, _GEMMA),
    "gemma-control": Family("gemma", GEMMA, _GEMMA, gguf.TokenType.CONTROL),
    "glm": Family("glm", GLM, _GLM),
    "glm-control": Family("glm", GLM, _GLM, gguf.TokenType.CONTROL),
    "mistral": Family("mistral", MISTRAL, ("[TOOL_CALLS]", "[ARGS]"), gguf.TokenType.CONTROL),
    "python": Family("python", LFM, ("<|tool_call_start|>", "<|tool_call_end|>"), gguf.TokenType.CONTROL),
    "plain": Family("listed", tiny.CHATML),
}


def write_family(path, family, **options):
    """The family's markers are the tokens from N_VOCAB on."""

    class Marked:
        def __init__(self, writer):
            self._writer = writer

        def add_token_list(self, tokens):
            self._writer.add_token_list([*tokens[: tiny.N_VOCAB], *family.markers])

        def add_token_types(self, kinds):
            self._writer.add_token_types(kinds[: tiny.N_VOCAB] + [family.kind] * len(family.markers))

        def __getattr__(self, name):
            return getattr(self._writer, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "add_vocabulary", lambda w, *rest: tiny_vocab.add_vocabulary(Marked(w), *rest))
        size = {"n_layer": 1, "n_embd": 64, "n_ff": 64, "pad_vocab": len(family.markers)}
        return tiny.write_model(path, chat_template=family.template, **size, **options)


def tool(name, required=(), description="", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def spell(style, calls):
    """How a model of this style writes (name, arguments) pairs."""
    if style == "gemma":
        return "".join(f"<|tool_call>call:{name}{_gemma(given)}<tool_call|>" for name, given in calls)
    if style == "glm":
        return "".join(
            f"<tool_call>{name}{''.join(map(_glm, given.items()))}</tool_call>" for name, given in calls
        )
    if style == "mistral":
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{_dumps(given)}" for name, given in calls)
    if style == "python":
        each = [f"{name}({', '.join(map(_python, given.items()))})" for name, given in calls]
        return f"<|tool_call_start|>[{', '.join(each)}]<|tool_call_end|>"
    key = "parameters" if style == "llama" else "arguments"
    each = [_dumps({"name": name, key: given}) for name, given in calls]
    if style == "llama":
        return "; ".join(each)
    if style == "listed":
        return f"<tool_call>[{', '.join(each)}]</tool_call>"
    if style == "xml":
        each = [f"<function={name}>\n{''.join(map(_xml, given.items()))}</function>" for name, given in calls]
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in each)


def think(style, text):
    """How a reply begins that reasons first. Styles that cannot reason give nothing."""
    return {
        "hermes": f"<think>\n{text}\n</think>\n\n",
        "xml": f"{text}\n</think>\n\n",
        "gemma": f"<|channel>thought\n{text}<channel|>",
    }.get(style, "")


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _xml(item):
    name, value = item
    return f"<parameter={name}>\n{_dumps(value) if isinstance(value, dict | list) else value}\n</parameter>\n"


def _glm(item):
    name, value = item
    text = value if isinstance(value, str) else _dumps(value)
    return f"<arg_key>{name}</arg_key><arg_value>{text}</arg_value>"


def _python(item):
    name, value = item
    return f"{name}={_dumps(value) if isinstance(value, str) else repr(value)}"


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _dumps(value)


def result_of(chunks):
    """The result, once it is seen to be the sum of the chunks."""
    result, calls = chunks[-1].result, []
    for delta in (delta for chunk in chunks for delta in chunk.tool_calls):
        if delta.id:
            calls.append([delta.id, delta.name, ""])
        assert delta.index == len(calls) - 1 and bool(delta.id) == bool(delta.name)
        calls[-1][2] += delta.arguments
    assert calls == [[call.id, call.name, call.arguments] for call in result.tool_calls]
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert "".join(chunk.reasoning for chunk in chunks) == result.reasoning
    return result


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


class Puppet:
    """A real vocabulary, template, grammar and parser, with logits that the test supplies."""

    def __init__(self, vocabulary, style, context):
        self.vocabulary, self.style = vocabulary, style
        self.maker = RequestMaker(vocabulary, context, promise)

    def request(self, messages=({"role": "user", "content": "Hi"},), **options):
        return self.maker.make(messages, RequestOptions(**{"temperature": 0, **options}))

    def prompt(self, messages, **options):
        tokens = self.request(messages, **options).tokens
        return b"".join(
            self.vocabulary.piece(t) or self.vocabulary._text(t).encode() for t in tokens
        ).decode()

    def say(self, reply, *arguments, **options):
        """The chunks of a model that wants to write `reply` and stop. None if the grammar forbids that."""
        request = self.request(*arguments, **options)
        for wanted in [*self.vocabulary._tokenize(reply, control=True), tiny.EOS]:
            logits = np.zeros(self.vocabulary.size, np.float32)
            logits[wanted] = 10
            if request.emit(logits) != wanted:
                return None
            if request.finish_reason:
                break
        return list(request.chunks)
