"""Fill-in-the-middle, the tokenizer's routes, and token ids as a prompt."""

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from server_support import LEGACY, MARKS, dictate, events_of, serving, settings, write_coder
from tiny import BOS, EOS, N_VOCAB

PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE = range(N_VOCAB, N_VOCAB + len(MARKS))
ASKED = {"seed": 1, "max_tokens": 8}
GAP = {"input_prefix": "a <|fim_middle|>", "input_suffix": " the end", **ASKED}


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    path = write_coder(
        tmp_path_factory.mktemp("coder") / "coder.gguf", quant="q8_0", add_bos=True, context=256
    )
    with serving({"coder": settings(path), "plain": settings(tiny(quant="q8_0"))}) as running:
        yield running


def ids(site, text, **fields):
    return site.post("/tokenize", {"content": text, "parse_special": False, **fields})["tokens"]


def digest(site, tokens):
    return site.post(LEGACY, {"prompt": tokens, **ASKED})["logits_digest"]


@hypothesis_settings(max_examples=25)
@given(
    st.lists(st.text(max_size=5) | st.sampled_from(["<s>", "<|im_end|>", " the"])).map("".join), st.booleans()
)
def test_detokenize_undoes_tokenize(site, text, control):
    assert site.post("/detokenize", {"tokens": ids(site, text, parse_special=control)}) == {"content": text}


def test_the_switches_of_tokenize(site):
    assert ids(site, "<|im_end|>", parse_special=None) == [EOS] != ids(site, "<|im_end|>")
    assert ids(site, "Hello", add_special=True) == [BOS, *ids(site, "Hello")]
    assert [entry["piece"] for entry in ids(site, "Helloé", with_pieces=True)] == ["Hello", [0xC3], [0xA9]]
    assert site.refusal("/detokenize", {"tokens": [10**30]})[1]["param"] == "tokens"


def test_token_ids_are_a_prompt_as_they_are(site):
    tokens = ids(site, "Hello world", add_special=True)
    assert digest(site, tokens) == digest(site, "Hello world") != digest(site, tokens[1:])
    answer = site.post(LEGACY, {"prompt": [tokens[1:], tokens[1:2]], "echo": True, **ASKED})
    assert [choice["text"][:5] for choice in answer["choices"]] == ["Hello"] * 2
    assert answer["usage"]["prompt_tokens"] == len(tokens)


def test_suffix_and_infill_build_the_models_own_prompt(site):
    prefix, suffix = GAP["input_prefix"], GAP["input_suffix"]
    gap = [PREFIX, *ids(site, prefix), SUFFIX, *ids(site, suffix), MIDDLE]
    whole = site.post("/infill", GAP | {"input_prefix": prefix[:3], "prompt": prefix[3:]})
    legacy = site.post(LEGACY, {"prompt": prefix, "suffix": suffix, **ASKED})
    assert whole["logits_digest"] == legacy["logits_digest"] == digest(site, [BOS, *gap])
    events = events_of(site.raw("/infill", GAP | {"stream": True}).text)
    assert "".join(event["content"] for event in events) == whole["content"] == legacy["choices"][0]["text"]
    assert [event["stop"] for event in events] == [False] * len(whole["tokens"]) + [True]

    files = [{"filename": "old.py", "text": "1" * 200}, {"filename": "new.py", "text": "x\n"}]
    kept = [
        REPOSITORY,
        *ids(site, "project\n"),
        FILE,
        *ids(site, "new.py\nx\n"),
        FILE,
        *ids(site, "current\n"),
    ]
    assert site.post("/infill", GAP | {"input_extra": files})["logits_digest"] == digest(
        site, [BOS, *kept, *gap]
    )
    assert site.post("/infill", GAP | {"max_tokens": "8"})["tokens"] == whole["tokens"]
    assert site.refusal("/infill", GAP | {"model": "plain"})[1]["code"] == "unsupported_parameter"


def test_what_an_editors_plug_in_sends(site, monkeypatch):
    dictate(monkeypatch, "x = 1 + 2 + 3 + 4 + 5\ny")
    body = {"input_prefix": "Hello " * 9, "input_suffix": "", "input_extra": [], "prompt": "", "n_indent": 4}
    body |= {
        "samplers": ["top_k"],
        "cache_prompt": True,
        "t_max_predict_ms": 500,
        "response_fields": ["content"],
    }
    assert site.post("/infill", body | {"n_predict": 0})["content"] == ""
    answer = site.post("/infill", body | {"stop": ["\n"]})
    assert (answer["content"], answer["stop_type"], answer["stopping_word"]) == (
        "x = 1 + 2 + 3 + 4 + 5",
        "word",
        "\n",
    )
    assert answer["tokens_cached"] == answer["tokens_evaluated"] - 1
