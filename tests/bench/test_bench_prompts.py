from collections import Counter

import pytest

from localspec.bench.workloads import Prompt, read_prompts
from localspec.errors import PromptError


def test_the_built_in_prompts():
    counts = Counter(prompt.workload for prompt in read_prompts())
    assert counts == dict.fromkeys(("chat", "math", "summary", "code", "extract", "edit"), 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "Café"}\r\n\r\n{"turns": ["Two"]}',
        '[{"Prompt": "Café"},\n "Two"]\n',
        " Café \r\n\nTwo\n",
    ],
)
def test_forms_of_a_file(tmp_path, text, encoding):
    (tmp_path / "p.txt").write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / "p.txt") == [Prompt("prompts", ("Café",)), Prompt("prompts", ("Two",))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": "b",}', "line 2: not valid JSON"),
        ('{"prompt": "a"}\n\n{"text": "b"}', 'line 3: needs "prompt"'),
        ('{"turns": ["a", 1]}', "a list of texts"),
        ('{"prompt": "a", "workload": " Overall"}', "Choose another name"),
        pytest.param("[" * 100_000, "too deep", id="deep"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "p.jsonl").write_text(text)
    with pytest.raises(PromptError, match=message):
        read_prompts(tmp_path / "p.jsonl")
