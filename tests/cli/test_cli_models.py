import json
from pathlib import Path

import pytest
from command_line import error_of, json_of, localspec
from tiny import write_model

pytestmark = pytest.mark.slow

TARGET = {"n_threads": 1, "context_length": 512, "n_batch": 64, "n_ubatch": 32, "rope_freq_base": 5000}
DRAFT = {"n_threads": 2, "context_length": 256, "n_batch": 128, "cache_type_k": "q8_0", "gpu_layers": 0}


@pytest.fixture
def stored(localspec_home, monkeypatch):
    """A tiny GGUF where a download of owner/tiny-GGUF would be."""
    monkeypatch.setenv("HF_HUB_CACHE", str(localspec_home / "hub"))
    repo, commit = localspec_home / "hub" / "models--owner--tiny-GGUF", "0" * 40
    (repo / "refs").mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    return write_model(repo / "snapshots" / commit / "tiny-Q8_0.gguf", quant="q8_0")


def test_check_accepts_a_pair(tiny):
    done = localspec("check", "-m", tiny(), "-d", tiny(seed=1))
    assert done.returncode == 0 and done.stdout.startswith("ok: ")


def test_check_exits_with_2_on_refusal(tiny):
    done = localspec("check", "-m", tiny(), "-d", tiny("mamba"), "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["ok"]) == (2, False) and "mamba" in verdict["reason"]


def test_check_judges_absent_keys_with_their_recommended_draft():
    verdict = json_of("check", "smollm2_1_7b")
    assert verdict["ok"] and verdict["draft"].startswith("smollm2_135m")
    done = localspec("check", "-m", "qwen3_5_2b")
    assert done.returncode == 2 and done.stdout.startswith("refused: ") and "hybrid" in done.stdout


def test_two_different_models_are_an_error():
    assert "keep one" in error_of("show", "smollm2_135m", "-m", "smollm2_360m")


@pytest.mark.parametrize("source", ["flags", "yaml"])
def test_show_reads_back_each_models_knobs(tiny, tmp_path, source):
    if source == "flags":
        arguments = [tiny(), "-d", tiny(seed=1), "--n-draft", 5]
        for prefix, knobs in (("--", TARGET), ("--draft-", DRAFT)):
            arguments += [f"{prefix}{key.replace('_', '-')}={value}" for key, value in knobs.items()]
    else:
        speculative = {"enabled": True, "n_draft": 5, "draft": {"path": str(tiny(seed=1)), **DRAFT}}
        config = {
            "models": {"lead": {"path": str(tiny()), **TARGET}},
            "inference": {"speculative": speculative},
        }
        (tmp_path / "c.yaml").write_text(json.dumps(config))
        arguments = ["-c", tmp_path / "c.yaml"]
    shown = json_of("show", *arguments)
    assert (shown["method"], shown["n_draft"]) == ("auto" if source == "flags" else "draft_model", 5)
    assert shown["target"]["settings"].items() >= TARGET.items()
    assert shown["draft"]["settings"].items() >= DRAFT.items()


def test_show_as_text(tiny):
    lines = localspec("show", tiny(quant="q8_0"), "--threads", "1", "--no-flash-attn").stdout.splitlines()
    rows = [line.split() for line in lines]
    assert (
        ["n_threads", "1"] in rows and ["flash_attn", "false"] in rows and ["architecture", "llama"] in rows
    )
    assert any(row[:1] == ["Q8_0"] for row in rows)


def test_show_downloads_nothing(tiny, localspec_home):
    absent = json_of("show", "smollm2_1_7b", "--threads", "3")["target"]
    assert (absent["path"], absent["architecture"]) == (None, "llama") and absent["licence"]
    assert absent["requested_settings"]["n_threads"] == 3
    mixed = json_of("show", tiny(), "-d", "smollm2_135m", "--threads", "1")
    assert (mixed["target"]["settings"]["n_threads"], mixed["draft"]["path"]) == (1, None)
    assert not list(localspec_home.rglob("*.gguf"))


def test_pull_list_and_rm(stored):
    name = "owner/tiny-GGUF:q8_0"
    assert localspec("pull", name).stdout == f"{stored}\n"
    listed = {model["name"]: model for model in json_of("list")}
    assert Path(listed[name]["path"]) == stored and not listed["smollm2_1_7b"]["present"]
    assert localspec("list").stdout.partition("On this machine:")[2].split()[:2] == [name, "yes"]

    assert "smollm2_135m" in error_of("rm", name, "smollm2_135")
    assert stored.exists()
    assert localspec("rm", name).stdout == f"Removed {stored}\n"
    assert not stored.exists()
    assert "Nothing is stored" in error_of("rm", name)


def test_rm_leaves_a_file_given_by_path(tmp_path):
    own = write_model(tmp_path / "own.gguf", n_layer=1)
    assert "own.gguf" in error_of("rm", own)
    assert own.exists()
