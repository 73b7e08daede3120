"""How a model writes its reasoning and its tool calls, as far as its chat template tells."""

from collections.abc import Mapping
from dataclasses import dataclass

from localspec.grammar.lark import Marker
from localspec.text.calls.formats import format_of
from localspec.text.scanner import Markers


@dataclass(frozen=True)
class Thinking:
    """The form of a reasoning block."""

    opener: Marker
    label: str  # follows the opener
    closer: Marker
    gap: str  # the line breaks between the closer and the answer


class Dialect:
    """The markers and formats of one model."""

    def __init__(self, template: str | None, control_ids: Mapping[str, int]) -> None:
        markers = Markers(control_ids)
        self.thinking = _thinking(template or "", markers)
        self.calls = format_of(template or "", markers)  # None: the template has no format that we know
        self.symbols = markers.symbols


def _thinking(template: str, markers: Markers) -> Thinking | None:
    if "<|channel>" in template:
        return Thinking(markers("<|channel>"), "thought", markers("<channel|>"), "")
    if "<think>" in template or "</think>" in template:
        gap = "\n" if "<think></think>" in template else "\n\n"  # Nemotron; Qwen and the rest
        return Thinking(markers("<think>"), "", markers("</think>"), gap)
    return None
