"""`localspec trim`: counts, costs, the search and the command."""

import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import FIRST_BYTE, N_VOCAB
from typer.testing import CliRunner

from localspec import Runner
from localspec.cli.app import build_app
from localspec.gguf_header import read_header
from localspec.trim.cost import CACHED, Cost, count_flops
from localspec.trim.counts import Counts
from localspec.trim.report import choose, trim_vocabulary

SPECIAL = [0, 1, 2, 3]


@pytest.fixture
def no_optuna(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)


@pytest.fixture
def trim(tiny, tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, where chats.jsonl has digits from the assistant only."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("localspec.cli.terminal.set_up", lambda: None)
    chat = [{"role": "user", "content": "XYZ" * 50}, {"role": "assistant", "content": "777777 the 8"}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 20)

    def run(*arguments, status=0):
        done = CliRunner().invoke(build_app(), ["trim", "-d", str(tiny()), "-o", "out", *map(str, arguments)])
        assert done.exit_code == status, done.output
        return done.stderr if status else done.stdout

    return run


def kept(folder):
    return json.loads((folder / "out").read_text())["tokens"]


@pytest.mark.slow
def test_the_file_holds_the_special_and_the_most_frequent_tokens(trim, tiny, tmp_path):
    report = json.loads(
        trim("--data", "chats.jsonl", "--min-coverage", 0.6, "--coverage-weight", 0, "--json")
    )
    assert kept(tmp_path) == [*SPECIAL, FIRST_BYTE + ord("7")]
    assert report["held_out_coverage"] == pytest.approx(6 / 9) and report["held_out_tokens"] == 2 * 9
    assert (report["search"], report["tpe_size"], report["scan_size"]) == ("tpe", 5, 5)
    assert "Chosen: 5 tokens" in (tmp_path / "out.svg").read_text()
    config = {"method": "draft_model", "model": str(tiny()), "draft_vocab": "out"}
    with Runner(tiny(), speculative_config=config, n_threads=1) as runner:
        assert '"fixed": 5' in json.dumps(runner.describe())


def test_it_works_without_optuna_and_matplotlib_and_can_measure(trim, tmp_path, no_optuna, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    text = trim("--data", "chats.jsonl", "--min-coverage", 1, "--cost", "time", "--threads", 1)
    assert "Optuna is not installed" in text and "ms, measured" in text and "100.0% of 18 tokens" in text
    assert len(kept(tmp_path)) == len(SPECIAL) + 4 and not (tmp_path / "out.svg").exists()


def test_replies_can_be_generated(trim, tiny, tmp_path, no_optuna):
    (tmp_path / "prompts.txt").write_text("Hello\n")
    flags = ("--max-tokens", 12, "--temperature", 0, "--threads", 1, "--min-coverage", 1)
    text = trim("-m", tiny(), "--prompts", "prompts.txt", *flags, "--plot", "chart.png")
    with Runner(tiny(), n_threads=1) as runner:
        reply = runner.chat([{"role": "user", "content": "Hello"}], max_tokens=12, temperature=0)
    assert kept(tmp_path) == sorted({*SPECIAL, *reply.token_ids}) and "takes three replies" in text
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to count"),
        ("--data absent", "no such file"),
        ("--data .", "Cannot read ."),
        ("--data bad.jsonl", "bad.jsonl, line 2: not valid JSON"),
        ("--data chats.jsonl --min-coverage 95", "--min-coverage takes a share"),
        ("--data chats.jsonl --coverage-weight nan", "--coverage-weight takes a share"),
        ("--data chats.jsonl --cost bytes", "--cost takes"),
        ("--data chats.jsonl --max-tokens 5", "needs --prompts"),
        ("--data chats.jsonl -o chats.jsonl", "would be overwritten"),
        ("--data chats.jsonl -o .", "is not a file"),
        ("--data chats.jsonl --plot a.pdf", ".svg or .png"),
        ("--data chats.jsonl -d none", "no draft model"),
    ],
)
def test_bad_input_gets_one_line_and_no_file(trim, tmp_path, arguments, message):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{oops}\n')
    [line] = trim(*arguments.split(), status=2).splitlines()
    assert message in line and not (tmp_path / "out").exists()


def test_a_target_with_another_tokenizer_is_refused(trim, tiny):
    assert "token 383" in trim("--data", "chats.jsonl", "-m", tiny(tokenizer_variant="tokens"), status=2)


def test_flops_follow_the_dimensions(tiny):
    layer = 256 * (256 + 128 + 128 + 256) + 3 * 256 * 512 + 2 * CACHED * 256
    assert count_flops(read_header(tiny())) == Cost("flops", 2 * 2 * layer, 2 * 256)
    experts = read_header(tiny("qwen3moe"))
    assert count_flops(experts).fixed < 2 * sum(np.prod(t.shape) for t in experts.tensors if "blk." in t.name)


def test_held_out_replies_have_no_say_and_tokens_seen_once_promise_nothing(no_optuna):
    counts = Counts(N_VOCAB, SPECIAL)
    for reply in range(10):
        counts.add([50, 50, 50, 300 + reply, N_VOCAB + 5])
    assert counts.ranking()[:8].tolist() == [*SPECIAL, 50, 300, 301, 303]
    found = trim_vocabulary(counts, Cost("flops", 1, 1), N_VOCAB, floor=0.7, weight=0.35, seed=0)
    assert found.tokens == [*SPECIAL, 50] and found.report["held_out_coverage"] == 0.75
    assert found.expected[200] == 0.75


def curves(counts):
    coverage = np.concatenate([[0], np.cumsum(counts)]) / sum(counts)
    return coverage, Cost("flops", 3 * len(counts), 1).shares(len(counts), len(counts))


def test_the_scan_is_the_best_size_above_the_floor(no_optuna):
    @given(
        st.lists(st.integers(0, 50), min_size=2, max_size=30).filter(any), st.floats(0, 1), st.floats(0, 1)
    )
    def check(counts, floor, weight):
        coverage, cost = curves(counts)
        size = choose(coverage, cost, floor=floor, weight=weight, least=2, seed=0).size
        values = [
            weight * covered + (1 - weight) * (1 - c) for covered, c in zip(coverage, cost, strict=True)
        ]
        allowed = [n for n in range(2, len(coverage)) if coverage[n] >= floor]
        assert size in allowed and values[size] == max(values[n] for n in allowed)

    check()


def test_tpe_is_seeded_and_checked_against_the_scan(monkeypatch):
    zipf = curves(1 / np.arange(1, 50_000) ** 1.1)
    limits = {"floor": 0.6, "weight": 0.35, "least": 1}
    first, again = (choose(*zipf, **limits, seed=1) for _ in range(2))
    assert first == again and first.search == "tpe" and 0 <= first.tpe_shortfall < 1e-4
    monkeypatch.setattr("localspec.trim.report.TRIALS", 1)
    poor = choose(*zipf, **limits, seed=0)
    assert poor.search == "scan" and poor.size == first.scan_size != poor.tpe_size
