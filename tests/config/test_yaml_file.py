import codecs
from pathlib import Path

import pytest

from localspec.encoding import decode_text
from localspec.errors import ConfigError
from localspec.yaml_file import load_yaml

AGENT = Path(__file__).with_name("agent.yaml")


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_yaml(path)

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
def test_any_saved_form_reads_like_the_clean_file(load, encoding, newline):
    loaded = load(AGENT.read_text("utf-8").replace("\n", newline).encode(encoding))
    assert loaded == load_yaml(AGENT)
    assert loaded["generation"]["system"] == "Réponds en français."


@pytest.mark.parametrize("text", ["", "\n\n", "# nothing\n", "---\n", "\ufeff", "---\n...\n"])
def test_an_empty_file_is_none(load, text):
    assert load(text) is None


def test_scalars_stay_text(load):
    assert load("a: [no, 007, 1e6, 12:30, 'null', NULL, ~]") == {
        "a": ["no", "007", "1e6", "12:30", "null", None, None]
    }


def test_anchors_and_merge_keys(load):
    loaded = load("a: &a {x: 1, y: 2}\nb: &b {x: 3, z: 4}\nc:\n  y: 5\n  <<: [*a, *b]\n")
    assert loaded["c"] == {"x": "1", "y": "5", "z": "4"}


def test_tabs_that_only_pad_are_accepted(load):
    assert load("a:\t1\t\n\t\n\t# note\nb: 2\t# note\n") == {"a": "1", "b": "2"}


def test_no_break_spaces_indent(load):
    assert load("a:\n\xa0\xa0b:\xa0c\xa0d\n") == {"a": {"b": "c\xa0d"}}


def alias_bomb():
    lines = ["a0: &a0 [x, x]"] + [f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "line", "problem"),
    [
        ("a:\n  b: 1\n  b: 2\n", 3, "'b' is given twice"),
        ("a:\n\tb: 1\n", 2, "use spaces"),
        ("a: [1, 2\nb: 3\n", 2, "from line 1"),
        ("a: 1\n---\nb: 2\n", 2, "second document"),
        ("a: 1\nb: \x07\n", 2, "control character"),
        ("a: !!python/name:os.getcwd ''\n", 1, "not supported"),
        ("a: &a [*a]\n", 1, "*a"),
        ("? [a]\n: 1\n", 1, "key must be text"),
        ("a:\n  <<: 1\n", 2, "takes a mapping"),
        pytest.param("a: " + "[" * 5000, 1, "nest", id="deep"),
        pytest.param(alias_bomb(), 15, "aliases are expanded", id="alias-bomb"),
    ],
)
def test_bad_yaml_is_a_short_error_with_the_line(load, text, line, problem):
    with pytest.raises(ConfigError) as caught:
        load(text)
    message = str(caught.value).partition("config.yaml, ")[2]
    assert message.startswith(f"line {line}:") and problem in message
    assert "\n" not in message and len(message) < 200


def test_a_huge_file_is_refused(load):
    with pytest.raises(ConfigError, match="too large"):
        load("#" * (2**20 + 1))


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_an_unreadable_file_is_named(tmp_path, name):
    with pytest.raises(ConfigError, match="Cannot read the config file"):
        load_yaml(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("歪 😀".encode(), "歪 😀"),
        (codecs.BOM_UTF16_BE + "歪😀".encode("utf-16-be"), "歪😀"),
        ("Привет, мир".encode("utf-16-le"), "Привет, мир"),
        ("café “x”".encode("cp1252"), "café “x”"),
        ("é😀".encode()[:-1], "é\ufffd"),
        (b"", ""),
    ],
)
def test_decode_text(data, text):
    assert decode_text(data) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text", ["Résumé", "café", "Größe\n", "año", "€5", "voilà", "a " * 150_000 + "é a"], ids=len
)
def test_a_few_accents_are_enough(text, encoding):
    assert decode_text(text.encode(encoding)) == text
