"""The table of the ways in which models set their reasoning apart from their answer."""

from enum import Enum, auto
from typing import NamedTuple

from localspec.text.markup import Markers


class Stage(Enum):
    """Where a prompt leaves the reasoning."""

    BEFORE = auto()  # the model may open the block
    BARRED = auto()  # it may write only an empty one
    OPENED = auto()
    INSIDE = auto()  # the reply continues reasoning that the prompt began
    OVER = auto()


class Block(NamedTuple):
    """The spelling of a reasoning block."""

    opener: str
    closer: str
    gap: str = ""  # the line breaks between the closer and the answer
    label: str = ""  # follows the opener
    before: str = ""  # may come before the opener
    turn: str = ""  # begins the model's next message, if the closer has ended one
    lead: str = ""  # begins an answer
    noise: tuple[str, ...] = ()  # other markup around an answer
    switch: bool = True  # whether the template can turn reasoning off; if not, we write an empty block


class Thinking:
    """A block's tags in one model's vocabulary."""

    def __init__(self, block: Block, markers: Markers) -> None:
        self.block = block
        self.openers = [markers(text) for text in dict.fromkeys([block.opener, block.before + block.opener])]
        self.closer = markers(block.closer)
        self.noise = [markers(text) for text in (block.turn, block.lead, *block.noise) if text]


_HARMONY = Block(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    turn="<|start|>assistant",
    lead="<|channel|>final<|message|>",
    noise=("<|end|>", "<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    switch=False,
)
_SOLAR = Block("<|think|>", "<|end|>", turn="<|begin|>assistant", lead="<|content|>", noise=("<|end|>",))
_COHERE = Block("<|START_THINKING|>", "<|END_THINKING|>")
_KIMI = Block(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    lead="<|open|>response<|sep|>",
    noise=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
_INKLING = Block(
    "<|content_thinking|>",
    "<|end_message|>",
    before="<|message_model|>",
    turn="<|message_model|>",
    lead="<|content_text|>",
    noise=("<|end_message|>",),
)
_MUSE = Block(" to=self<|message|>", "<|eom|>", turn="<|start|>assistant", lead=" to=user<|message|>")
_APRIEL = Block(
    "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "\n", noise=("[END FINAL RESPONSE]",)
)

# The first row whose signs all occur in a chat template, or in its output, gives its block.
BLOCKS: list[tuple[tuple[str, ...], Block]] = [
    (("<|channel>",), Block("<|channel>", "<channel|>", label="thought")),  # Gemma 4
    (("<|channel|>analysis",), _HARMONY),  # gpt-oss
    (("[THINK]",), Block("[THINK]", "[/THINK]", switch=False)),  # Mistral
    (("<seed:think>",), Block("<seed:think>", "</seed:think>", switch=False)),
    (("<mm:think>",), Block("<mm:think>", "</mm:think>")),
    (("<ifm|think>",), Block("<ifm|think>", "</ifm|think>")),
    (("<think:opensource>",), Block("<think:opensource>", "</think:opensource>")),
    (("<|inner_prefix|>",), Block("<|inner_prefix|>", "<|inner_suffix|>")),  # Apertus
    (("<|START_RESPONSE|>",), _COHERE._replace(lead="<|START_RESPONSE|>", noise=("<|END_RESPONSE|>",))),
    (("<|START_THINKING|>",), _COHERE._replace(lead="<|START_TEXT|>", noise=("<|END_TEXT|>",))),
    (("<|think|>", "<|content|>"), _SOLAR),
    (("<|open|>think",), _KIMI),
    (("<|content_thinking|>",), _INKLING),
    (("to=self<|message|>",), _MUSE),
    (("[BEGIN FINAL RESPONSE]",), _APRIEL),
    (("</think>", "</arg_key>\n"), Block("<think>", "</think>", "\n", before="\n")),  # GLM 4.5 and 4.6
    (("</think>", "<arg_key>"), Block("<think>", "</think>")),
    (("<think></think>",), Block("<think>", "</think>", "\n")),  # Nemotron
    (("<think>",), Block("<think>", "</think>", "\n\n")),  # Qwen and the rest
    (("</think>",), Block("<think>", "</think>", "\n\n")),
]
