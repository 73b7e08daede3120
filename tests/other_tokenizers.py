"""Tiny models whose tokenizers have little in common with that of `tiny_vocab`."""

from pathlib import Path
from unittest.mock import patch

import gguf
from tiny import N_VOCAB, write_model
from tiny_vocab import _spell

BRACKETS = (
    "{% for message in messages %}{{ '<turn>' + message['role'] + ': ' + message['content'] + '</s>' }}"
    "{% endfor %}{{ '<turn>assistant: ' }}"
)
_CONTROL = ["<unk>", "<s>", "</s>", "<turn>"]
# Some are longer than the tiny vocabulary's tokens, some end inside them, and some are part of a character.
_WORDS = {
    "wide": " the| theory| and| android| foxes| qui| bro| jump|202|14|.\n\n|:\n|   |é|日本| wat| it|'s| lit",
    "sentencepiece": " the| th| quicker| brown| fo| over| lazy| dogs| wor| water| people| and|ing|er| é",
}


def _wide(writer: gguf.GGUFWriter, words: list[str]) -> list[str]:
    tokens, merges = [_spell(bytes([byte])) for byte in reversed(range(256))], []
    for word in (_spell(word.encode()) for word in words):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append(f"{word[: end - 1]} {word[end - 1]}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_merges(merges)
    return tokens


def _sentencepiece(writer: gguf.GGUFWriter, words: list[str]) -> list[str]:
    parts = (word.replace(" ", "▁")[:end] for word in words for end in range(1, len(word) + 1))
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(index) for index in range(N_VOCAB)])
    return [*(f"<0x{byte:02X}>" for byte in range(256)), *dict.fromkeys(parts)]


def write_other(path: Path, kind: str, **options) -> Path:
    """`kind` is "wide", a byte-level BPE that joins digits and line breaks, or "sentencepiece"."""

    def add_vocabulary(writer, *_):
        types = gguf.TokenType
        tokens = _CONTROL + (_wide if kind == "wide" else _sentencepiece)(writer, _WORDS[kind].split("|"))
        kinds = [types.BYTE if token.startswith("<0x") else types.NORMAL for token in tokens]
        kinds[: len(_CONTROL)] = [types.UNKNOWN, *[types.CONTROL] * 3]
        padding = range(len(tokens), N_VOCAB)
        writer.add_token_list(tokens + [f"[PAD{index}]" for index in padding])
        writer.add_token_types(kinds + [types.UNUSED] * len(padding))
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_add_bos_token(True)

    with patch("tiny.add_vocabulary", add_vocabulary):
        return write_model(path, **{"chat_template": BRACKETS, "n_layer": 1, **options})
