import csv
import sys
from xml.etree import ElementTree

import pytest
from bench_support import SMALL, invoke, prompts_file, refusal_of, report_of
from systems import stock_differs

from localspec.bench.compare import Record
from localspec.bench.modes import Sample
from localspec.bench.plots import plot_bench
from localspec.bench.summary import summarise


def test_a_benchmark_with_its_csv_and_chart(tiny, tmp_path):
    prompts = prompts_file(tmp_path, {"workload": "=$x^$", "prompt": "Hi"}, {"turns": ["a b", "again"]})
    table, chart = tmp_path / "new" / "out.csv", tmp_path / "out.svg"
    report = report_of(
        "bench", "-m", tiny(), "-d", tiny(), *SMALL, "--prompts", prompts, "--csv", table, "--plot", chart
    )
    modes = ["stock", "stock-lookup", "plain", "auto"]
    assert [record["mode"] for record in report["records"][:8]] == modes + modes[1:] + modes[:1]
    assert [record["cold"] for record in report["records"]] == [True] * 4 + [False] * 4 + [True] * 16
    assert (report["rows"][-1]["identical"], report["rows"][-1]["replies"]) == (6, 6)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert (len(rows), rows[0]["workload"]) == (12, "'=$x^$")
    texts = {node.text for node in ElementTree.parse(chart).findall(".//{*}text")}
    assert {"=$x^$", "overall", "Speedup over stock", *modes} <= texts

    plot_bench(report["rows"], tmp_path / "again.svg")
    assert (tmp_path / "again.svg").read_bytes() == chart.read_bytes()
    plot_bench(report["rows"], tmp_path / "again.PNG")
    assert (tmp_path / "again.PNG").read_bytes().startswith(b"\x89PNG")


def test_replies_of_one_token_have_no_speed(tiny, tmp_path):
    done = invoke(
        *("bench", "-m", tiny(), *SMALL, "--max-tokens", 1, "--modes", "plain"),
        *("--prompts", prompts_file(tmp_path), "--plot", tmp_path / "out.svg"),
    )
    assert done.exit_code == 0, done.stderr
    assert done.stdout.splitlines()[3].split()[:4] == ["overall", "plain", "-", "-"]


def test_the_summary():
    def record(mode, workload, repeat, seconds, last=1):
        sample = Sample([1] * 10 + [last], 1.0 + repeat, seconds, None, 5, 10, 5)
        return Record(mode, workload, "ab".index(workload), 0, repeat, repeat == 0, sample)

    records = [record("plain", workload, repeat, 8) for workload in "ab" for repeat in (0, 1)]
    records += [record("fast", "a", 0, 2), record("fast", "a", 1, 6)]
    records += [record("fast", "b", 0, 1), record("fast", "b", 1, 1, last=2)]
    _, a, _, b, plain, overall = summarise(records, {"plain": None, "fast": "plain"})
    assert (a.tokens_per_second, a.speedup_low, a.speedup_high) == pytest.approx((2.5, 4 / 3, 4))
    assert (a.speedup, b.speedup, overall.speedup) == pytest.approx((2, 8, 4))
    assert (overall.first_token_seconds, overall.accept_rate, overall.tokens_per_pass) == (1, 0.5, 2)
    assert (a.whole_speedup, b.whole_speedup, overall.whole_speedup) == pytest.approx((3, 4.5, 13.5**0.5))
    assert (overall.identical, overall.replies, plain.identical) == (3, 4, None)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["llama", "qwen35moe"])
def test_passes(tiny, monkeypatch, arch):
    monkeypatch.setattr("localspec.bench.pass_costs._PROBE_BYTES", 1 << 20)
    report = report_of(
        "bench", "-m", tiny(arch), "--threads", 1, "--passes", "--rows", "1,4", "--cached", "16,0"
    )
    assert [(row["cached"], row["rows"]) for row in report["rows"]] == [(0, 1), (0, 4), (16, 1), (16, 4)]
    assert all(row["ours"] > 0 and row["stock"] > 0 for row in report["rows"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--modes plian", "Did you mean plain?"),
        ("--profile --modes plain", "--modes cannot be used with --profile"),
        ("--rows 1", "--rows needs --passes"),
        ("--passes --plot a.svg", "--plot cannot be used with --passes"),
        ("--passes --rows 0", "whole numbers"),
        ("--plot a.pdf", ".svg or .png"),
        ("--csv .", "Cannot write"),
        ("--stop x", "no stop strings"),
    ],
)
def test_refusals(tiny, arguments, message):
    assert message in refusal_of("bench", "-m", tiny(), "--threads", 1, *arguments.split())


def test_a_missing_matplotlib_is_named_before_anything_loads(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal_of("bench", "-m", "absent.gguf", "--plot", tmp_path / "a.svg")


def test_verify_passes_on_our_kernels(tiny):
    model = tiny(quant="f16")
    report = report_of("verify", "-m", model, "-d", model, *SMALL, "--no-adaptive", "Hello")
    assert report["identical"] and report["exact"] and report["prompts"][0]["accepted"] > 0


@stock_differs
def test_verify_names_the_first_difference_on_stock_kernels(tiny, monkeypatch):
    monkeypatch.setenv("LOCALSPEC_KERNELS", "off")
    model = tiny(quant="f16")
    done = invoke("verify", "-m", model, "-d", model, *SMALL, "--no-adaptive", "Hello")
    assert done.exit_code == 1
    assert "prompt 1: different: the logits differ from token 2 on" in done.stdout


def test_verify_needs_speculation(tiny):
    assert "Speculation is off" in refusal_of("verify", "-m", tiny(), *SMALL, "--method", "none")


def test_a_profile_counts_each_models_steps(tiny):
    flags = [
        "-m",
        tiny(),
        "-d",
        tiny(noise=0.1),
        "--no-adaptive",
        "--n-draft",
        2,
        "--threads",
        2,
        "--max-tokens",
        4,
    ]
    report = report_of("bench", "--profile", *flags)
    rows = {row["name"]: row for row in report["rows"]}
    assert rows["target mul_mat"]["steps"] == 2 * 4 + 1  # four for each layer, and the output matrix
    assert rows["target mul_mat"]["items"] > 1 and rows["draft mul_mat"]["steps"] > 0
    assert rows["Python and llama.cpp"]["alone"] == 1
    speeds = [report["projected"][cores][0] for cores in ("2", "4", "8", "16")]
    assert speeds == sorted(speeds) and speeds[0] < speeds[-1] < 8 * speeds[0]
