"""How a model writes its reasoning and its tool calls, as far as its chat template tells."""

from collections.abc import Mapping
from dataclasses import dataclass

from localspec.text.calls.base import CallFormat
from localspec.text.calls.gemma_format import Gemma
from localspec.text.calls.json_formats import Hermes, Llama
from localspec.text.calls.xml_format import Xml
from localspec.text.scanner import Marker, Markers


@dataclass(frozen=True)
class Thinking:
    opener: Marker
    label: str  # follows the opener
    closer: Marker
    gap: str  # the line breaks between the closer and the answer


class Dialect:
    def __init__(self, template: str | None, control_ids: Mapping[str, int]) -> None:
        markers = Markers(control_ids)
        self.thinking = _thinking(template or "", markers)
        self.calls = _call_format(template or "", markers)  # None: the template has no format that we know
        self.symbols = markers.symbols


def _thinking(template: str, markers: Markers) -> Thinking | None:
    if "<|channel>" in template:
        return Thinking(markers("<|channel>"), "thought", markers("<channel|>"), "")
    if "<think>" in template or "</think>" in template:
        gap = "\n" if "<think></think>" in template else "\n\n"  # Nemotron; Qwen and the rest
        return Thinking(markers("<think>"), "", markers("</think>"), gap)
    return None


def _call_format(template: str, markers: Markers) -> CallFormat | None:
    if "<|tool_call>" in template and "call:" in template:
        return Gemma(markers)
    if "<tool_call>" in template and "<function=" in template and "<parameter=" in template:
        return Xml(markers)
    if "<tool_call>" in template and '"arguments"' in template.replace("\\", ""):
        return Hermes(markers)
    if "<|start_header_id|>" in template and '"parameters"' in template.replace("\\", ""):
        return Llama(markers)
    return None
