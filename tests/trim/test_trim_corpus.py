"""Reading replies out of chats and text, as a stream."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.errors import InputError
from localspec.trim import records
from localspec.trim.corpus import cut, read_replies

REPLIES = ["café one", "two\n\nlines", "three"]


def chat(reply):
    roles = {"system": "Be brief.", "user": "Why?", "assistant": reply}
    return {"id": 12345.5, "messages": [{"role": role, "content": text} for role, text in roles.items()]}


def lines(values):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in values)


def read(folder, text, name="data.jsonl", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return list(read_replies(folder / name))


@pytest.mark.parametrize(
    "text",
    [
        lines(map(chat, REPLIES)),
        json.dumps(list(map(chat, REPLIES)), indent=2),
        json.dumps({"messages": [message for reply in REPLIES for message in chat(reply)["messages"]]}),
        lines(chat(reply)["messages"] for reply in REPLIES),
        lines(
            {"conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": r}]} for r in REPLIES
        ),
        lines(
            {"Messages": [{"Role": "Assistant", "Content": [{"type": "text", "text": r}]}]} for r in REPLIES
        ),
        lines({"prompt": "Why?", "completion": reply} for reply in REPLIES),
    ],
    ids=["lines", "array", "one chat", "bare messages", "sharegpt", "parts", "completions"],
)
@pytest.mark.parametrize("name", ["data.JSON", "data"])
def test_only_the_assistants_replies_are_read(tmp_path, text, name):
    assert read(tmp_path, text, name) == REPLIES


def test_tool_calls_count_and_their_results_do_not(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "x"},
    ]
    assert read(tmp_path, lines([{"messages": messages}])) == ['find\n{"a": 1}']


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    ("name", "clean"),
    [("a.jsonl", lines(map(chat, REPLIES)) * 40), ("a.txt", "def café():\n    return 1\n" * 300)],
    ids=["chats", "text"],
)
def test_marks_line_ends_and_blank_lines_read_like_clean_data(tmp_path, encoding, name, clean):
    saved = "\r\n" + clean.replace("\n", "\r\n \r\n\r\n")
    assert read(tmp_path, saved, name, encoding) == read(tmp_path, clean, name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_long_ascii_start_may_go_on_in_utf8(tmp_path, name):
    text = lines([chat("hello world")] * 1000 + [chat("Résumé")])
    assert "Résumé" in "".join(read(tmp_path, text, name))


def test_numbers_and_joined_files_keep_their_values(tmp_path):
    call = {"name": "f", "arguments": {"a": 0.1, "b": 10**30}}
    text = "\ufeff" + lines([{"role": "assistant", "tool_calls": [call]}])
    assert read(tmp_path, text * 2) == ["f\n" + json.dumps(call["arguments"])] * 2


@pytest.mark.parametrize("number", ["nan", "inf", "-inf"])
def test_a_missing_number_as_python_writes_it_is_passed_over(tmp_path, number):
    reply = '{"score": NaN}'
    assert read(tmp_path, lines([{"score": float(number), "text": reply}])) == [reply]


def test_plain_text_loses_nothing(tmp_path):
    text = "{not json}\n" + "word " * 3000 + "x" * 9000 + "\n  last"
    passages = read(tmp_path, text, "notes")
    assert "".join(passages) == text and max(map(len, passages)) <= 1001


@given(st.text("ab \n", max_size=60), st.integers(1, 9))
def test_cutting_keeps_the_text(text, size):
    parts = list(cut(text, size))
    assert "".join(parts) == text and max(map(len, parts)) <= size


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("not json", "not valid JSON"),
        ('{"messages": [{"role": "assistant", "content": "cut', "not valid JSON"),
        ('{"messages": [{"role": "user", "content": "a"}', r"not valid JSON \(.* on line 4\)"),
        ('[{"role": "user", "content": "a"}', "not valid JSON"),
        ('{"messages": "hello"}', '"messages" must be a list'),
        ('{"messages": [3]}', "each message must be"),
        ('{"messages": [{"role": "assistant", "content": 3}]}', "a message's content must be"),
        ('{"messages": [{"role": "assistant"}]}', "a message by the assistant needs"),
        ('{"question": "a"}', "needs an object with"),
        ('{"text": "a", "scores": [NaN]}', "not valid JSON"),
        ('{"text": "a" é}', "not valid JSON"),
        pytest.param('{"a": ' + "1" * 5000 + "}", "not valid JSON", id="huge number"),
        ("7", "needs an object with"),
        pytest.param("[" * 100_000, "the JSON is nested too deeply", id="deep array"),
        pytest.param('{"a":' * 100_000, "the JSON is nested too deeply", id="deep object"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, bad, message):
    good = lines([chat("a")])
    with pytest.raises(InputError, match=f"data.jsonl, line 3: {message}"):
        read(tmp_path, f"{good}\r\n{bad}\n{good}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n\r\n", "is empty"),
        (b"[]", "is empty"),
        (lines([chat(" ")]).encode(), "holds no replies by the assistant"),
        (gzip.compress(b"{}", mtime=0), "is not text"),
    ],
)
def test_a_file_with_nothing_to_count_is_refused(tmp_path, data, message):
    (tmp_path / "data.json").write_bytes(data)
    with pytest.raises(InputError, match=message):
        list(read_replies(tmp_path / "data.json"))


def test_where_blocks_end_makes_no_difference(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "VALUE_LIMIT", 150)  # so that some chats are read a message at a time

    @settings(max_examples=60)
    @given(st.lists(st.text('a"\\\n\U0001f600]', max_size=8), min_size=1), st.integers(1, 40), st.booleans())
    def check(texts, block, as_array):
        monkeypatch.setattr(records, "_BLOCK", block)
        chats = [chat(f"a{text}") for text in texts]
        text = json.dumps(chats, indent=1) if as_array else lines(chats)
        assert read(tmp_path, text) == [f"a{text}" for text in texts]
        with pytest.raises(InputError, match=f"line {text.count(chr(10)) + 2}: not valid"):
            read(tmp_path, text + "\n?")

    check()
    with pytest.raises(InputError, match="line 2: a value is over the limit"):
        read(tmp_path, lines([chat("a"), chat("a" * 1000)]))


@pytest.mark.parametrize("shape", ["array", "one chat", "text"])
@pytest.mark.slow
def test_one_huge_line_is_never_held_whole(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(records, "VALUE_LIMIT", 1 << 16)
    messages = [{"role": "assistant", "content": "word " * 200}] * 4000
    text = {"array": json.dumps(messages), "one chat": json.dumps({"messages": messages})}
    (tmp_path / "data").write_text(text.get(shape, "word " * 800_000))
    read(tmp_path, "{}", "warm.txt")  # the detector loads its tables once
    tracemalloc.start()
    try:
        words = sum(reply.count("word") for reply in read_replies(tmp_path / "data"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert words == 800_000 and peak < 1_000_000
