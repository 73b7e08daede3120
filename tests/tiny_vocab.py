"""The byte-level BPE vocabulary of the tiny models: 4 control tokens, 256 bytes, then merges."""

import gguf

CONTROL = ["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BOS, END_OF_TEXT, IM_START, EOS = range(len(CONTROL))
FIRST_BYTE = len(CONTROL)  # byte b is token FIRST_BYTE + b
N_VOCAB = 384

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.reasoning_content | default('') }}"
    "{{ m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)

_WORDS = (
    "user|assistant|system|Hello| world| the| and| of| to| in| is| that| it| was| for| on| are| with|"
    " they| be| at| one| have| this| from| by| not| what| can| said| each| which| do| how| quick| brown|"
    " fox| jumps| over| lazy| dog| little| people| number| water| sound"
)


def _spell(data: bytes) -> str:
    """Byte-level BPE gives each byte a printable character; unprintable bytes count up from U+0100."""
    hidden = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in data)


def _tokens_and_merges() -> tuple[list[str], list[str]]:
    tokens = CONTROL + [_spell(bytes([byte])) for byte in range(256)]
    merges = []
    for word in (_spell(word.encode()) for word in _WORDS.split("|")):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens and len(tokens) < N_VOCAB:
                tokens.append(word[:end])
                merges.append(f"{word[: end - 1]} {word[end - 1]}")
    assert len(tokens) == N_VOCAB
    return tokens, merges


def add_vocabulary(writer: gguf.GGUFWriter, pad: int, add_bos: bool, variant: str | None) -> None:
    """`variant` makes one difference: "merges", "pre", "bos", "eos", or else the last token's text."""
    tokens, merges = _tokens_and_merges()
    if variant == "merges":
        merges[:2] = merges[1], merges[0]
    elif variant not in (None, "pre", "bos", "eos"):
        tokens[-1], merges[-1] = "zq", "z q"
    kinds = [gguf.TokenType.CONTROL] * len(CONTROL) + [gguf.TokenType.NORMAL] * (N_VOCAB - len(CONTROL))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2" if variant == "pre" else "smollm")
    writer.add_token_list(tokens + [f"[PAD{N_VOCAB + i}]" for i in range(pad)])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * pad)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(IM_START if variant == "bos" else BOS)
    writer.add_eos_token_id(END_OF_TEXT if variant == "eos" else EOS)
    writer.add_add_bos_token(add_bos)
