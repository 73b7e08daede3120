"""Real tokenizers without their weights, and replies to random logits."""

import gguf
import numpy as np

from localspec.config.options import RequestOptions
from localspec.engine.native import lib
from localspec.engine.tokenizer.vocabulary import Vocabulary
from localspec.sampling.sampler import Sampler


def vocabulary_of(path) -> Vocabulary:
    params = lib.llama_model_default_params()
    params.vocab_only = True
    return Vocabulary(lib.llama_model_load_from_file(str(path).encode(), params))


def write_sentencepiece(path):
    """Llama 2's kind of tokenizer: a space before the text, U+2581 for spaces, and byte tokens."""
    words = ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁t", "he", "▁the", "us", "er", "user", "▁user", '":', '",']
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * len(words))
    writer.add_token_scores([-float(rank) for rank in range(len(tokens))])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def sampler_for(grammars, reply=(), **given) -> Sampler:
    options = RequestOptions(**{"temperature": 1.0, "top_p": 1.0, "seed": 0, **given})
    sampler = Sampler(options, [], grammars.for_options(options))
    for token in reply:
        sampler.commit(token)
    return sampler


def random_reply(sampler, vocabulary, seed=0, limit=1200, lean=0.0) -> list[int]:
    """`lean` is added to the logits."""
    rng, reply = np.random.default_rng(seed), []
    while not sampler.ended and len(reply) < limit:
        reply.append(sampler.pick((rng.normal(0, 2, vocabulary.size) + lean).astype(np.float32)))
        sampler.commit(reply[-1])
    return reply


def text_of(vocabulary, tokens) -> str:
    return b"".join(map(vocabulary.piece, tokens)).decode()


def takes(grammar, text: str) -> bool:
    """Whether the whole of `text` is a text of the grammar."""
    matcher = grammar.start.deep_copy()
    tokens = [grammar.tokens.of_byte[byte] for byte in text.encode()]
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def random_text(grammar, rng, limit=300) -> str | None:
    """A random text in printable ASCII, leaning towards closing marks. None if it does not end in time."""
    matcher, text = grammar.start.deep_copy(), ""
    tokens = {chr(byte): grammar.tokens.of_byte[byte] for byte in range(32, 127)}
    while len(text) < limit and not matcher.is_error():
        mask = matcher.compute_bitmask()
        allowed = [sign for sign, token in tokens.items() if mask[token // 8] >> token % 8 & 1]
        if not allowed or (matcher.is_accepting() and rng.random() < 0.5):
            break
        text += rng.choices(allowed, [30 if sign in '"]}ab' else 1 for sign in allowed])[0]
        matcher.consume_token(tokens[text[-1]])
    return text if matcher.is_accepting() else None
