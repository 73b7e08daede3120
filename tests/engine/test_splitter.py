"""No text crashes or stalls the tokenizer, and the guards never change a token."""

import base64
import ctypes
import re
import signal
import subprocess
import sys
import threading
import time
import unicodedata
from pathlib import Path
from random import Random

import gguf
import pytest
from fuzzing import ODD_TEXTS, fuzz
from tiny_vocab import add_vocabulary

from localspec.engine import pinned
from localspec.engine.native import lib
from localspec.engine.pinned import MAX_RUN
from localspec.engine.tokenizer import splitter
from localspec.engine.tokenizer.long_runs import check_runs, with_stack
from localspec.engine.tokenizer.standalone import Tokenizer
from localspec.engine.tokenizer.vocabulary import Vocabulary, _longest_of
from localspec.errors import PromptError

# One name for each list of expressions that llama.cpp has.
PRE_TOKENIZERS = """afmoe bailingmoe chameleon chatglm-bpe dbrx deepseek-coder deepseek-llm deepseek-v3
default exaone-moe falcon flint gemma4 gpt-2 gpt-4o granite-embed-multi-97m grok-2 jais-2 k2-horizon kimi-k2
laguna llama3 minicpm5 mmbert poro-chat qwen35 sarvam-moe seed-coder soprano spark2_5 stablelm2 starcoder
superbpe tekken tekken-num3 tiny_aya ufakzeka viking whitespace youtu zonos3""".split()  # noqa: SIM905
UNITS = ["A", "a", "é", "中", "7", " ", "-", "\n", "\n/", "a ", "\u0301", "-\x1c", " \t", "😀"]
NORMAL, CONTROL, USER, BYTE = (gguf.TokenType[name] for name in ("NORMAL", "CONTROL", "USER_DEFINED", "BYTE"))


def saved(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return Path(writer.path)


def bpe(folder, pre):
    writer = gguf.GGUFWriter(folder / f"{pre}.gguf", "llama")
    add_vocabulary(writer, 0, False, None)
    writer.kv_data[0]["tokenizer.ggml.pre"].value = pre
    return saved(writer)


def sentencepiece(folder, name="llama", fallback=True):
    """llama.cpp makes the special tokens of a model named Phi-3 swallow the blanks after them."""
    kinds = dict.fromkeys(["<unk>", "<s>", "</s>", "<|endoftext|>"], CONTROL)
    kinds |= {f"<0x{byte:02X}>": BYTE for byte in range(256 * fallback)}
    kinds |= dict.fromkeys(["▁", "a", "b", "ab", "▁a"], NORMAL)
    kinds |= dict.fromkeys(["<b>", "<b><b>", "\t\t\t", "\t\t"], USER)
    writer = gguf.GGUFWriter(folder / f"{name}.gguf", "llama")
    writer.add_name(name)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    return saved(writer)


def load(path):
    params = lib.llama_model_default_params()
    params.vocab_only = True
    return Vocabulary(lib.llama_model_load_from_file(str(path).encode(), params))


def unguarded(vocabulary, text, control=True):
    data = text.encode()
    tokens = (ctypes.c_int32 * (3 * len(data) + 8))()
    return tokens[
        : lib.llama_tokenize(vocabulary.handle, data, len(data), tokens, len(tokens), False, control)
    ]


def on_a_small_stack(folder):
    """Run in a child: without the guards, a run of 1,000 overflows this thread's stack."""

    def check():
        for pre in PRE_TOKENIZERS:
            vocabulary = load(bpe(folder, pre))
            for text in ("-" + unit * 1000 + "x" for unit in UNITS):
                try:
                    tokens = vocabulary._tokenize(text, True)
                except PromptError:
                    assert pre in ("soprano", "whitespace")  # this vocabulary does not suit them
                    continue
                assert tokens == with_stack(10_000, lambda: unguarded(vocabulary, text))  # noqa: B023
            print(pre)

    threading.stack_size(128 * 1024)
    threading.Thread(target=check).start()


@pytest.mark.slow
def test_every_pre_tokenizer_takes_long_runs_on_a_thread_with_little_stack(tmp_path):
    paths = [str(Path(__file__).parent), *sys.path]
    code = f"import sys; sys.path[:0] = {paths!r}; import test_splitter as t; t.on_a_small_stack(t.Path())"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, PRE_TOKENIZERS), done.stderr[-2000:]


def test_every_path_takes_what_overflowed_a_whole_stack(tmp_path):
    path = bpe(tmp_path, "gpt-4o")
    vocabulary, trimming, usual = load(path), Tokenizer(path), threading.stack_size(0)
    for text in (
        "A" * 40_000,
        "-" * 40_000,
        base64.b64encode(bytes(30_000) + Random(0).randbytes(3000)).decode(),
    ):
        tokens = vocabulary.continuation(text)
        assert b"".join(map(vocabulary.piece, tokens)).decode() == text
        assert tokens == vocabulary.encode([(text, False)]) == trimming.split(text).tolist()
    assert threading.stack_size(usual) == 0


@pytest.mark.parametrize(
    ("pre", "text", "cause"),
    [
        ("gpt-4o", lambda: "A" * (MAX_RUN + 1), "run of 500,001 characters without white space"),
        ("gpt-4o", lambda: "\n/" * MAX_RUN, "line breaks and slashes"),
        ("exaone-moe", lambda: "a " * MAX_RUN, "letters and spaces"),
        ("deepseek-llm", lambda: " " * 6000 + "1", "takes 5,000"),
        ("superbpe", lambda: ("7" * 4000 + " ") * 2, "too many long runs of digits"),
        ("tekken-num3", lambda: "½" * 30_000, "30,000 digits"),
        ("jais-2", lambda: " " * 200_000, "takes 100,000"),
        ("whitespace", lambda: "a  b", "two blanks"),
        ("soprano", lambda: "中", "no token"),
        ("gpt-2", lambda: "a\ud800", "lone surrogate"),
    ],
)
def test_text_past_a_limit_is_refused_by_its_cause(tmp_path, pre, text, cause):
    with pytest.raises(PromptError, match=cause):
        load(bpe(tmp_path, pre)).encode([(text(), False)])


def test_a_limit_on_time_is_for_the_whole_prompt_and_only_where_it_is_needed(tmp_path):
    with pytest.raises(PromptError, match="too many"):
        load(bpe(tmp_path, "superbpe")).encode([("7" * 1000, False), ("<s>", True)] * 30)
    assert check_runs(" " * 60_000 + "a" + " " * 60_000, "deepseek-llm") and check_runs(
        "7" * MAX_RUN, "gpt-4o"
    )


def test_every_numeral_counts_as_a_digit():
    numerals = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "N")
    assert re.fullmatch(f"{pinned._NUMERALS}+", numerals)


def test_a_character_without_a_token_or_bytes_is_refused(tmp_path):
    vocabulary = load(sentencepiece(tmp_path, fallback=False))
    assert vocabulary._tokenize("ab a", True) == unguarded(vocabulary, "ab a")
    with pytest.raises(PromptError, match="no token for 'z'"):
        vocabulary.encode([("a z", False)])


@pytest.mark.parametrize("kind", ["llama", "Phi-3", "bpe"])
def test_fuzz_cutting_a_text_changes_no_token(tmp_path, monkeypatch, kind):
    for name, value in {"_WHOLE": 0, "_SPECIALS_PER_PART": 1, "_UNKNOWN_PER_PART": 2}.items():
        monkeypatch.setattr(splitter, name, value)
    vocabulary = load(bpe(tmp_path, "default") if kind == "bpe" else sentencepiece(tmp_path, kind))
    words = [
        *UNITS,
        "<s>",
        "</s>",
        "<b>",
        "<|endoftext|>",
        "<",
        "b>",
        "b",
        "\t",
        *set(ODD_TEXTS) - {"\ud800"},
    ]
    words.sort()

    def case(rng):
        text = "".join(rng.choice(words)[:20] * rng.choice((1, 1, 2, 5)) for _ in range(rng.randrange(25)))
        control = rng.random() < 0.5
        assert vocabulary._tokenize(text, control) == unguarded(vocabulary, text, control), text

    fuzz(case, 200)


@pytest.mark.parametrize("unit", ["<s>a", "<b>a", "\t", "😀", "\n"])
@pytest.mark.slow
def test_llama_cpp_gets_only_short_parts_of_what_takes_it_quadratic_time(tmp_path, monkeypatch, unit):
    vocabulary, sizes, real = load(sentencepiece(tmp_path)), [], lib.llama_tokenize
    expected = unguarded(vocabulary, unit * 6000)
    monkeypatch.setattr(lib, "llama_tokenize", lambda *args: sizes.append(args[2]) or real(*args))
    assert vocabulary._tokenize(unit * 6000, True) == expected
    assert max(sizes) < 1100 * len(unit.encode())


def test_the_pattern_finds_the_longest_special_token():
    def case(rng):
        texts = sorted({"".join(rng.choices("a.", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 8))})
        text, flat = "".join(rng.choices("a.b", k=30)), "|".join(map(re.escape, sorted(texts, key=len)[::-1]))
        assert re.findall(_longest_of(texts, rng.randrange(6)), text) == re.findall(flat, text)

    fuzz(case, 100)


def test_a_text_far_too_long_is_known_from_its_start(tmp_path):
    vocabulary = load(bpe(tmp_path, "gpt-2"))
    assert vocabulary.overflows("zq " * 100_000, 4096) and vocabulary.overflows("<s>" * 20_000, 4096)
    assert not vocabulary.overflows(" people" * 10_000, 10_001)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a signal to one thread")
def test_an_interrupt_waits_for_the_native_call():
    ended = []

    def call():
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        ended.append(True)

    with pytest.raises(KeyboardInterrupt):
        with_stack(100, call)
    assert ended
