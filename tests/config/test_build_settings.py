from pathlib import Path

import pytest
from tiny import write_model

from localspec.config.build import from_file, from_keywords
from localspec.config.options import RequestOptions
from localspec.engine.knobs import Knobs
from localspec.errors import ConfigError, InputError
from localspec.models.fetch import local_path
from localspec.models.ref import DEFAULT_MODEL, resolve

AGENT = Path(__file__).with_name("agent.yaml")
SMALL, MEDIUM, LARGE = "smollm2_135m", "smollm2_360m", "smollm2_1_7b"
KNOBS = {
    "gpu_layers": -1,
    "n_threads": 3,
    "n_batch": 64,
    "n_ubatch": 32,
    "flash_attn": False,
    "context_length": 768,
    "use_mlock": True,
    "cache_type_k": "q8_0",
    "cache_type_v": "f32",
    "tensor_split": [3.0, 1.0],
    "split_mode": "row",
    "main_gpu": 1,
    "offload_kqv": False,
    "rope_freq_base": 5000.0,
    "rope_freq_scale": 0.5,
}


@pytest.fixture
def load(tmp_path):
    def load(text, model=None, **overrides):
        path = tmp_path / "config.yaml"
        path.write_text(text, "utf-8")
        return from_file(path, model, overrides)

    return load


def speculative(fields):
    return f"inference: {{speculative: {{{fields}}}}}"


def test_defaults(caplog):
    settings = from_keywords(None, None, {})
    assert settings.target.ref == resolve(DEFAULT_MODEL)
    assert (settings.target.knobs, settings.request) == (Knobs(), RequestOptions())
    assert (settings.speculative.method, settings.speculative.num_speculative_tokens) == ("auto", 16)
    assert (settings.exact, settings.prompt_cache, settings.stream_output) == (None, True, True)
    assert not caplog.messages


def test_every_knob_by_keyword_and_by_yaml(load):
    assert set(KNOBS) == set(Knobs.model_fields)
    by_keyword = from_keywords(LARGE, {"model": SMALL, "draft": KNOBS}, KNOBS)
    assert by_keyword.target.knobs == by_keyword.speculative.draft.knobs == Knobs(**KNOBS)
    text = f"models: {{lead: {KNOBS}}}\n" + speculative(f"enabled: true, model: {SMALL}, draft: {KNOBS}")
    assert load(text) == by_keyword


def test_a_draft_alone_speculates():
    found = from_keywords(LARGE, {"model": MEDIUM}, {}).speculative
    assert (found.method, found.draft.ref) == ("draft_model", resolve(MEDIUM))


def test_draft_knobs_are_kept_for_the_recommended_draft(caplog):
    found = from_keywords(LARGE, {"draft": {"n_threads": 1}, "num_speculative_tokens": 3}, {}).speculative
    assert (found.method, found.draft, found.draft_knobs.n_threads) == ("auto", None, 1)
    assert not caplog.messages


def test_vllm_fields(caplog):
    config = {
        "method": "draft_model",
        "model": SMALL,
        "num_speculative_tokens": 5,
        "quantization": "q4_0",
        "revision": None,
        "max_model_len": 100,
        "draft_tensor_parallel_size": 1,
        "adaptive": False,
        "enforce_eager": True,
        "moe_backend": "triton",
    }
    found = from_keywords(LARGE, config, {"on_incompatible": "plain"}).speculative
    assert found.draft.ref == resolve(f"{SMALL}:q4_0")
    assert (found.num_speculative_tokens, found.max_model_len, found.adaptive) == (5, 100, False)
    assert found.on_incompatible == "plain"
    [notice] = caplog.messages
    assert "enforce_eager" in notice and "moe_backend" in notice


def test_revision_reaches_the_draft():
    found = from_keywords(LARGE, {"model": "owner/repo", "revision": "v2"}, {}).speculative
    assert found.draft.ref == resolve("owner/repo", revision="v2") != resolve("owner/repo")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": SMALL, "num_speculative_tokens": 0}, "num_speculative_tokens must be at least 1"),
        ({"model": SMALL, "num_speculative_tokens": 257}, "at most 256"),
        ({"model": SMALL, "num_speculative_tokens": True}, "not a switch"),
        ({"model": SMALL, "num_speculative_token": 2}, "Did you mean num_speculative_tokens"),
        ({"model": SMALL, "n_draft": 2, "num_speculative_tokens": 3}, "the same setting"),
        ({"model": SMALL, "draft": {"path": MEDIUM}}, "the same setting"),
        ({"model": SMALL, "draft": {"n_thread": 1}}, r"draft\.n_thread .* Did you mean n_threads"),
        ({"model": SMALL, "draft": {"n_batch": 0}}, r"speculative_config\.draft\.n_batch must be"),
        ({"model": SMALL, "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size must be 1"),
        ({"model": SMALL, "tensor_parallel_size": 1}, "Did you mean draft_tensor_parallel_size"),
        ({"model": SMALL, "max_model_len": 0}, "at least 1"),
        ({"model": SMALL, "max_model_len": 513}, "target's context_length, 512"),
        ({"model": SMALL, "max_model_len": 300, "draft": {"context_length": 256}}, "draft's context_length"),
        ({"model": ""}, "must be a model key or a path"),
        ({"model": 3}, "must be a model key or a path"),
        ({"model": "smollm2_135"}, "smollm2_135"),
        ({"method": "draft_model"}, "no draft model is given.*smollm2_135m"),
        ({"quantization": "q4_0"}, "quantization describes the draft model"),
        ({"method": "draftmodel"}, "Did you mean draft_model"),
        ({"method": "ngram_gpu"}, "ngram_gpu method, which is not available"),
        ({"method": "dflash"}, "dflash method, which is not available"),
        (SMALL, "speculative_config must be a mapping"),
    ],
)
def test_bad_speculative_config(config, message):
    with pytest.raises(ConfigError, match=message):
        from_keywords(LARGE, config, {"context_length": 512})


def test_a_draft_length_needs_no_draft_model_but_its_knobs_do(tiny, caplog):
    assert from_keywords(tiny(), {"num_speculative_tokens": 4}, {}).speculative.num_speculative_tokens == 4
    assert not caplog.messages
    from_keywords(tiny(), {"draft": {"n_threads": 1}}, {})
    assert "no effect" in caplog.text


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"n_thread": 2}, "n_thread is not a setting. Did you mean n_threads"),
        ({"n_threads": True}, "n_threads is not a switch"),
        ({"tensor_split": [1, True]}, "tensor_split is not a switch"),
        ({"rope_freq_base": float("nan")}, "rope_freq_base must be"),
        ({"cache_type_k": "q4_k"}, "cache_type_k must be 'f16'.*not 'q4_k'"),
        ({"exact": "very"}, "exact must be true or false"),
        ({"on_incompatible": "ignore"}, "on_incompatible must be 'error' or 'plain'"),
    ],
)
def test_bad_keyword(knobs, message):
    with pytest.raises(ConfigError, match=message):
        from_keywords(LARGE, None, knobs)


def test_an_agents_file_loads_with_one_notice(caplog):
    settings = from_file(AGENT)
    assert settings.target.ref == resolve(LARGE)
    assert settings.target.knobs == Knobs(
        context_length=16384, gpu_layers=-1, cache_type_k="q8_0", rope_freq_base=1e6
    )
    assert settings.request == RequestOptions(
        max_tokens=256, temperature=0.2, top_p=0.8, system="Réponds en français."
    )
    assert settings.speculative.num_speculative_tokens == 4
    assert settings.speculative.draft.knobs == Knobs(n_threads=2, flash_attn=False)
    assert (settings.prompt_cache, settings.stream_output) == (False, False)
    [notice] = caplog.messages
    for key in ("routing", "mcp", "log_level", "models.lead.adapter", "max_bytes", "generation.budget_mode"):
        assert key in notice


def test_model_is_a_tier_or_replaces_the_default_tiers_path():
    scribe = from_file(AGENT, "Scribe")
    assert (scribe.target.ref, scribe.target.knobs) == (resolve(MEDIUM), Knobs(n_threads=3))
    assert (scribe.request.temperature, scribe.request.max_tokens) == (0.6, 4096)
    other = from_file(AGENT, SMALL)
    assert (other.target.ref, other.target.knobs.context_length) == (resolve(SMALL), 16384)


def test_overrides_beat_the_file_key_by_key():
    overrides = {"gpu_layers": 0, "temperature": 0, "speculative_config": {"draft": {"n_threads": 1}}}
    settings = from_file(AGENT, None, overrides)
    assert (settings.target.knobs.gpu_layers, settings.target.knobs.context_length) == (0, 16384)
    assert (settings.request.temperature, settings.request.top_p) == (0, 0.8)
    assert settings.speculative.draft.knobs == Knobs(n_threads=1, flash_attn=False)


def test_relative_paths_start_at_the_file_but_overrides_at_the_working_folder(load, tmp_path, monkeypatch):
    beside = write_model(tmp_path / "m.gguf", n_layer=1)
    here = write_model(tmp_path / "work" / "m.gguf", n_layer=1)
    monkeypatch.chdir(here.parent)
    text = "models: {lead: m.gguf}\n" + speculative("enabled: true, draft: {path: ./m.gguf}")
    plain = load(text)
    assert local_path(plain.target.ref) == local_path(plain.speculative.draft.ref) == beside
    flagged = load(text, "m.gguf", speculative_config={"model": "m.gguf"})
    assert local_path(flagged.target.ref) == local_path(flagged.speculative.draft.ref) == here


def test_a_selector_names_a_registry_model(load):
    found = load("models: {lead: {path: '', family: smollm2, size: 360m, quant: q8_0}}")
    assert found.target.ref == resolve(f"{MEDIUM}:q8_0")


@pytest.mark.parametrize("switch", ["", "enabled: false,", "enabled: true, method: none,"])
def test_a_draft_that_is_off_gets_a_notice(load, caplog, switch):
    found = load(speculative(f"{switch} draft: {{path: {SMALL}}}")).speculative
    assert (found.method, found.draft) == ("none", None)
    [notice] = caplog.messages
    assert "Speculation is off" in notice


def test_a_keyword_draft_that_is_off_gets_a_notice(caplog):
    assert from_keywords(LARGE, {"model": SMALL, "enabled": False}, {}).speculative.method == "none"
    assert "speculative_config.enabled is not true" in caplog.text


@pytest.mark.parametrize("fields", ["enabled: false", "method: none", "enabled: true, mtp: true"])
def test_an_overriding_draft_turns_speculation_on(load, caplog, fields):
    text = speculative(f"{fields}, quantization: q4_0, n_draft: 3, draft: {{path: unknown, n_threads: 2}}")
    found = load(text, speculative_config={"model": MEDIUM}).speculative
    assert (found.draft.ref, found.draft.knobs.n_threads) == (resolve(MEDIUM), 2)
    assert found.num_speculative_tokens == 3 and not caplog.messages


def test_an_overriding_method_beats_enabled(load, caplog):
    on, off = (speculative(f"enabled: {value}, draft: {SMALL}") for value in ("true", "false"))
    assert load(on, speculative_config={"method": "none"}).speculative.draft is None
    assert load(off, speculative_config={"method": "auto"}).speculative.draft.ref == resolve(SMALL)
    assert not caplog.messages


def test_enabled_without_a_draft_is_auto(load):
    assert load(speculative("enabled: yes")).speculative.method == "auto"


def test_flat_draft_keys(load):
    text = speculative(f"enabled: true, draft_model: {SMALL}, draft_cpu_threads: 3, draft_n_gpu_layers: 2")
    draft = load(text).speculative.draft
    assert (draft.ref, draft.knobs) == (resolve(SMALL), Knobs(n_threads=3, gpu_layers=2))


@pytest.mark.parametrize(
    "text",
    ["", "models:\ninference:\n  speculative:\n    draft:\ngeneration:\n", "models: {default: a, a: }"],
)
def test_empty_files_and_sections_give_the_defaults(load, caplog, text):
    assert load(text) == from_keywords(None, {"method": "none"}, {})
    assert not caplog.messages


def test_letter_case_and_hyphens(load):
    clean = "models: {default: a, a: {cache_type_k: q8_0}}\n"
    other = "Models: {Default: A, a: {Cache-Type-K: Q8_0}}\n"
    assert load(other + "INFERENCE: {Speculative: {Enabled: TRUE, Method: Auto}}") == load(
        clean + speculative("enabled: true, method: auto")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("just text", "top level must be a mapping"),
        ("modles: {}", "Did you mean models"),
        ("speculative: {enabled: true}", "belongs under inference"),
        ("n_threads: 2", "belongs under models"),
        ("models: [a]", "models must be a mapping"),
        ("models: {path: a.gguf}", "models.path belongs in a tier"),
        ("models: {defualt: a, a: {}}", "Did you mean default"),
        ("models: {default: leed, lead: {}}", "must name a tier.*Did you mean lead"),
        ("models: {a: {}, b: {}}", "which tier to use: a, b"),
        (
            "models: {lead: {}, other: {contxt_length: 1}}",
            "other.contxt_length .*Did you mean context_length",
        ),
        ("models: {lead: {n_threads: true}}", "models.lead.n_threads must be a whole number"),
        ("models: {lead: {n_threads: 1, N_Threads: 2}}", "given twice"),
        ("models: {lead: {path: smollm2_17b}}", "models.lead.path is wrong.*smollm2_17b"),
        ("models: {lead: {family: smollm2}}", "needs size and quant"),
        ("models: {lead: {max_output_tokens: 0}}", "max_output_tokens must be at least 1"),
        ("inference: {speculatve: {}}", "Did you mean speculative"),
        ("inference: {prompt_cache: {enabled: 7}}", "prompt_cache.enabled must be true or false"),
        (speculative("enabeld: true"), "Did you mean enabled"),
        (speculative("n_draft: 0"), "inference.speculative.n_draft must be at least 1"),
        (speculative("enabled: true, mtp: true, method: ngram"), "mtp is true, but the method is ngram"),
        ("generation: {default_temperature: .nan}", "default_temperature must be a number"),
        ("generation: {default_top_p: 0.5, top_p: 0.6}", "the same setting"),
    ],
)
def test_a_bad_file_is_one_line_with_the_file_and_the_key(load, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(text)
    assert "config.yaml" in str(caught.value) and "\n" not in str(caught.value)


def test_a_missing_model_file_fails_when_the_config_is_parsed(load):
    with pytest.raises(InputError, match=r"absent\.gguf"):
        load("models: {lead: {path: absent.gguf}}")
