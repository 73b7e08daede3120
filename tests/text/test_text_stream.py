from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.text.stream import TextStream

FRAGMENTS = [b"a", b"a", b"b", b"\n", "é".encode(), "😀".encode(), b"\xf0\x9f", b"\x80", b"\xed\xa0", b"\xff"]
DATA = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map(b"".join)
STOPS = st.lists(st.text("aab\né😀\ufffd", min_size=1, max_size=4), max_size=3)


def reference(data, stops):
    text = data.decode(errors="replace")
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@settings(max_examples=500)
@given(DATA, STOPS, st.lists(st.integers(0, 30)))
def test_the_text_does_not_depend_on_where_pieces_break(data, stops, cuts):
    for edges in (sorted(cuts), range(len(data))):
        stream = TextStream(stops)
        chunks = [stream.push(data[a:b]) for a, b in zip([0, *edges], [*edges, None], strict=True)]
        assert ("".join(chunks) + stream.flush(), stream.stopped) == reference(data, stops)


def test_a_character_comes_out_whole():
    stream = TextStream([])
    assert [stream.push(bytes([byte])) for byte in "😀é".encode()] == ["", "", "", "😀", "", "é"]


def test_half_a_character_at_the_end_is_replaced():
    stream = TextStream([])
    assert [stream.push(b"a\xf0\x9f"), stream.flush(), stream.flush()] == ["a", "\ufffd", ""]


def test_only_a_possible_stop_is_held_and_only_while_it_is_possible():
    stream = TextStream(["<end>"])
    assert [stream.push(piece) for piece in (b"a<<e", b"n", b"t", b"<en")] == ["a<", "", "<ent", ""]
    assert (stream.flush(), stream.stopped) == ("<en", False)


def test_nothing_follows_a_stop():
    stream = TextStream(["END"])
    assert [stream.push(piece) for piece in (b"one E", b"N", b"D two", b"three")] == ["one ", "", "", ""]
    assert (stream.flush(), stream.stopped) == ("", True)
