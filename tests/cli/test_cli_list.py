"""What `list` says before any download."""

import json

import pytest
from tiny import THINKING

from localspec.cli.listing import list_
from localspec.models import registry
from localspec.models.ref import resolve


@pytest.fixture
def listed(monkeypatch, capfd):
    def printed(gb, **flags):
        monkeypatch.setattr("localspec.machine.free_bytes", lambda: int(gb * 0.7e9))
        monkeypatch.setattr("localspec.machine.memory_bytes", lambda: int(gb * 1e9))
        list_(**flags)
        text = capfd.readouterr().out
        return {model["name"]: model for model in json.loads(text)} if flags.get("as_json") else text

    return printed


def test_recommendations_fit_and_grow_with_memory(listed):
    largest = []
    for gb in (4, 16, 64):
        chosen = [model for model in listed(gb, as_json=True).values() if model["recommended"]]
        assert 1 <= len(chosen) <= 3 and all(model["good_for"] for model in chosen)
        largest.append(max(model["size_bytes"] for model in chosen))
        assert largest[-1] < gb * 0.7e9
    assert largest[0] < largest[1] < largest[2]
    assert [listed(gb, as_json=True)["gpt_oss_20b"]["fits"] for gb in (8, 20, 32)] == ["no", "tight", "yes"]


def test_variants_are_folded_away(listed):
    brief, whole = listed(16), listed(16, everything=True)
    assert brief.index("Recommended") < brief.index("To download") and "--all adds" in brief
    for key, entry in registry.entries().items():
        assert f"\n{key} " in whole and (f"\n{key} " in brief or entry.variant_of in registry.entries())
    assert len(brief.splitlines()) < 30 and max(map(len, brief.splitlines())) <= 140


def test_every_model_that_leads_its_family_has_a_four_bit_file():
    for key, entry in registry.entries().items():
        assert (
            entry.variant_of
            or entry.architecture == "bert"
            or "4" in "".join((entry.quant, *dict(entry.quants)))
        ), key
    assert resolve("gpt_oss_20b").quant == "mxfp4"


def test_the_draft_is_the_one_that_auto_takes(listed):
    models = listed(16, as_json=True)
    assert models["smollm2_1_7b"]["draft"] == "smollm2_135m:q4_0"
    assert "smollm2_135m" in models["smollm3_3b"]["draft"]  # the universal one
    assert models["smollm2_360m"]["draft"] is None and models["qwen3_5_4b"]["draft"] is None
    assert models["gemma4_e4b"]["draft"] == "mtp_e4b"


def test_a_file_that_is_here_speaks_for_itself(listed, localspec_home, tiny):
    localspec_home.mkdir()
    entries = {"mine": {"path": str(tiny(chat_template=THINKING))}}
    (localspec_home / "models.yaml").write_text(json.dumps({"models": entries}))
    assert "thinking" in listed(16, as_json=True)["mine"]["can"]
