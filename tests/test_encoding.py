import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.encoding import decode_text, well_formed

CODE = "def f(x):\n    return x + 1\n" * 30
SAMPLES = {
    "cp1252": [
        "café",
        "Le «\xa0café\xa0» est très bon, n’est-ce pas\xa0?",
        "Il file non è valido",
        "“CAFÉ” 5€ Maß",
    ],
    "cp1251": ["Привет, как дела? Это тест.", CODE + "# Привет, мир"],
    "cp866": ["Том в устройстве не имеет метки"],
    "gbk": ["你好，世界。这是一个测试。", CODE + "# 这是一个测试"],
    "cp932": ["こんにちは、世界。テストです。"],
    "cp949": ["안녕하세요 세계 여러분"],
    **{name: ["naïve 😀 text\r\nin two lines"] for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")},
}


@pytest.mark.parametrize(("name", "text"), [(name, text) for name in SAMPLES for text in SAMPLES[name]])
def test_text_reads_as_it_was_saved(name, text):
    assert decode_text(text.encode(name)) == text


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))


@given(texts, st.integers(0x80, 0xFF), texts)
@pytest.mark.slow
def test_a_stray_byte_affects_only_itself(before, byte, after):
    stray = bytes([byte])
    data = f"é{before}".encode() + stray + after.encode()
    assert decode_text(data) == f"é{before}{stray.decode('cp1252', 'replace')}{after}"


@pytest.mark.filterwarnings("error")
def test_bytes_that_fit_no_encoding_are_read_without_a_warning():
    text = '{"a": "bcd efg hij klm"}' * 9
    assert decode_text(text.encode() + b"\xff\xff\x9d\xfe\xfe\0\xff \x9dC A \x81\x81\x9d").startswith(text)


def test_half_a_pair_becomes_one_replacement_and_a_whole_one_its_character():
    assert well_formed("a\ud83d b\ude00 \ud83d\ude00 é") == "a\ufffd b\ufffd 😀 é"
