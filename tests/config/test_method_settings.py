from pathlib import Path

import pytest
import yaml

from localspec.config.build import from_file, from_keywords
from localspec.config.methods import MODEL_FREE
from localspec.config.settings import SuffixSettings
from localspec.errors import ConfigError
from localspec.models.ref import resolve

SMALL, LARGE = "smollm2_135m:q4_0", "smollm2_1_7b"


def settle(**config):
    return from_keywords(LARGE, config, {}).speculative


@pytest.mark.parametrize(
    ("config", "method", "model_free", "draft"),
    [
        ({}, "auto", MODEL_FREE, SMALL),
        ({"method": "auto", "model": "smollm2_360m"}, "auto", MODEL_FREE, "smollm2_360m"),
        ({"model": SMALL}, "draft_model", (), SMALL),
        ({"model": "none"}, "auto", MODEL_FREE, None),
        ({"model": "[ngram]"}, "ngram", ("ngram",), None),
        ({"method": "suffix", "model": "suffix"}, "suffix", ("suffix",), None),
        ({"method": "recycle", "model": "none"}, "recycle", ("recycle",), None),
    ],
)
def test_the_drafters_in_use(caplog, config, method, model_free, draft):
    found = settle(**config)
    chosen = found.draft_for(resolve(LARGE))
    assert (found.method, found.model_free, chosen and chosen.ref.name) == (method, model_free, draft)
    assert not caplog.messages


def test_auto_skips_a_recommended_draft_that_is_too_large(localspec_home):
    assert settle().draft_for(resolve(f"{LARGE}:q4_0")) is not None
    localspec_home.mkdir(exist_ok=True)
    entry = "{size_gb: 3, architecture: qwen3, gguf: {repo: a/b}, draft: qwen3_4b}"
    (localspec_home / "models.yaml").write_text(f"version: 1\nmodels: {{mine: {entry}}}")
    assert settle().draft_for(resolve("mine")).ref.name == "smollm2_135m:q4_0"


def test_auto_takes_the_draft_that_the_registry_recommends_for_gemma_and_qwen3():
    listed = yaml.safe_load((Path(__file__).parents[2] / "models.yaml").read_bytes())["models"]
    for key in ("qwen3_4b", "qwen3_8b", *(key for key in listed if key.startswith("gemma4"))):
        assert settle().draft_for(resolve(key)).ref.name == listed[key]["draft"]


@pytest.mark.parametrize(
    ("method", "low", "high", "window"),
    [
        ("ngram", None, None, (5, 5)),
        ("ngram", 2, None, (2, 2)),
        ("ngram", None, 7, (7, 7)),
        ("ngram", 2, 7, (2, 7)),
        ("auto", None, None, (1, 32)),
        ("auto", None, 7, (1, 7)),
        ("auto", 40, None, (40, 40)),
    ],
)
def test_the_lookup_window(method, low, high, window):
    found = settle(method=method, prompt_lookup_min=low, prompt_lookup_max=high)
    assert (found.prompt_lookup_min, found.prompt_lookup_max) == window


def test_suffix_defaults():
    assert settle(method="suffix").suffix == SuffixSettings(
        max_tree_depth=24, max_spec_factor=1.0, min_token_prob=0.1, max_cached_requests=10_000
    )
    assert settle(suffix_decoding_max_spec_factor=0).suffix == SuffixSettings(max_spec_factor=0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"prompt_lookup_min": 0}, "at least 1"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "at most prompt_lookup_max"),
        ({"suffix_decoding_max_tree_depth": 0}, "at least 1"),
        ({"suffix_decoding_max_cached_requests": -1}, "at least 0"),
        ({"suffix_decoding_max_spec_factor": -0.1}, "at least 0"),
        ({"suffix_decoding_min_token_prob": 1.1}, "at most 1"),
        ({"suffix_decoding_cache": ""}, "a file's path"),
        ({"suffix_decoding_cache": "f", "suffix_decoding_max_cached_requests": 0}, "above 0"),
        ({"method": "draft_model", "model": "none"}, "is none, but the method"),
        ({"method": "suffix", "model": "ngram"}, "is ngram, but the method"),
    ],
)
def test_bad_fields(config, message):
    with pytest.raises(ConfigError, match=message):
        settle(**config)


@pytest.mark.parametrize(
    "field", [{"prompt_lookup_max": 3}, {"suffix_decoding_cache": "f"}, {"model": SMALL}, {"revision": "a"}]
)
def test_a_field_of_another_method_gets_a_notice(caplog, field):
    assert settle(method="recycle", **field).draft is None
    [notice] = caplog.messages
    assert f"{next(iter(field))} has no effect" in notice


def test_a_relative_cache_starts_at_the_file(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("inference: {speculative: {enabled: true, suffix_decoding_cache: replies}}")
    assert from_file(path).speculative.suffix.cache == tmp_path / "replies"
