"""The layout of a config file, which may be an agent's whole YAML, and the sections that keywords share."""

from collections.abc import Mapping
from pathlib import Path

from localspec.config.layer import SELECTOR, Layer, ModelLayer, entries, normal_key, put
from localspec.config.options import RequestOptions
from localspec.config.request_files import load_constraint_files, with_constraints
from localspec.config.speculative_fields import SpeculativeFields
from localspec.config.validation import Given, SettingError, brief, did_you_mean, unknown_key, validate
from localspec.engine import Knobs
from localspec.storage import expanded

# Keys of a model in an agent's YAML that concern only the agent, but for a tier's last two.
AGENT_MODEL_KEYS = (
    *("adapter", "adapter_path", "adapter_scale", "allowed_tools", "keep_warm", "mmproj"),
    *("model_format", "n_parallel", "reasoning_budget"),
)
MODEL_KEYS = ("path", *SELECTOR, *Knobs.model_fields, *AGENT_MODEL_KEYS)

# Fields of vLLM's SpeculativeConfig that concern only its runtime, or methods that we lack.
VLLM_ONLY_KEYS = (
    *("attention_backend", "code_revision", "disable_logprobs"),
    *("disable_log_stats", "disable_mqa_scorer", "disable_padded_drafter_batch", "draft_load_config"),
    *("draft_sample_method", "enforce_eager", "moe_backend", "parallel_drafting"),
    *("use_local_argmax_reduction", "rejection_sample_method"),
    *("acceptance_method", "posterior_alpha", "posterior_threshold"),
    *("synthetic_acceptance_length", "synthetic_acceptance_rates"),
)
DRAFT_NAME_KEYS = ("model", "draft_model")
FLAT_DRAFT_KNOBS = {"draft_n_gpu_layers": "gpu_layers", "draft_cpu_threads": "n_threads"}
SPECULATIVE_KEYS = (
    *SpeculativeFields.model_fields,
    *("n_draft", "draft", "tensor_parallel_size"),
    *DRAFT_NAME_KEYS,
    *FLAT_DRAFT_KNOBS,
    *VLLM_ONLY_KEYS,
)

SECTIONS = ("models", "inference", "generation")
AGENT_SECTIONS = (
    *("app_context", "compaction", "config_dir", "console_logging", "constitution"),
    *("constitutional_validation", "ggml_logging", "inject_model_context", "llama_log_path", "log_dir"),
    *("log_level", "lsp", "mcp", "permissions", "routing", "vram_reserve_mb"),
)
INFERENCE_KEYS = ("speculative", "prompt_cache", "exact")
CACHE_KEYS = {"enabled": "prompt_cache", "dir": "prompt_cache_dir", "max_bytes": "prompt_cache_max_bytes"}
AGENT_CACHE_KEYS = ("log_hits",)

# A key of `generation` or of a tier, and the request option that it sets.
PER_REQUEST = ("prediction", "tools", "tool_choice", "parallel_tool_calls", "continue_final_message")
REQUEST_KEYS = {name: name for name in RequestOptions.model_fields if name not in PER_REQUEST}
GENERATION_KEYS = {**REQUEST_KEYS, "default_temperature": "temperature", "default_top_p": "top_p"}
TIER_REQUEST_KEYS = {**REQUEST_KEYS, "max_output_tokens": "max_tokens"}
AGENT_GENERATION_KEYS = ("budget_limit", "budget_mode")
AGENT_TIER_KEYS = (
    *("auto_chain", "capabilities", "identity"),
    *("require_tool_call", "routable", "tool_call_mode"),
)
TIER_KEYS = (*MODEL_KEYS, *TIER_REQUEST_KEYS, *AGENT_TIER_KEYS, "speculative", "speculative.mtp")

# Our keys at the top level are misplaced; they are not some other program's.
_PLACES = {
    **dict.fromkeys(("model", "path", "n_parallel", *Knobs.model_fields), "models.<tier>"),
    **dict.fromkeys(GENERATION_KEYS, "generation"),
    **dict.fromkeys(("draft", "n_draft", *SpeculativeFields.model_fields), "inference.speculative"),
    **dict.fromkeys(("speculative_config",), "inference.speculative, without a key of its own"),
    **dict.fromkeys(INFERENCE_KEYS, "inference"),
}


def model_entries(section: Given, known: tuple[str, ...] = MODEL_KEYS) -> list[tuple[str, Given]]:
    """The keys of a model's section. A name in place of the section is short for its `path`."""
    if section.value is None or isinstance(section.value, Mapping):
        return list(entries(section, known))
    return [("path", section)]


def read_model_key(name: str, item: Given, model: ModelLayer, unused: list[str]) -> None:
    """Sort one of `MODEL_KEYS` into `model` or `unused`."""
    if name in Knobs.model_fields:
        put(model.knobs, name, item)
    elif name in AGENT_MODEL_KEYS:
        unused.append(item.key)
    elif item.value != "":  # agents write an empty string for "not set"
        put(model.name, name, item)


def read_speculative(section: Given, layer: Layer) -> None:
    """Sort `speculative_config`, or YAML's `inference.speculative`, into `layer`."""
    for name, item in entries(section, SPECULATIVE_KEYS):
        if name == "draft":
            for draft_name, draft_item in model_entries(item):
                read_model_key(draft_name, draft_item, layer.draft, layer.unused)
        elif name in DRAFT_NAME_KEYS:
            put(layer.draft.name, "path", item)
        elif name in FLAT_DRAFT_KNOBS:
            put(layer.draft.knobs, FLAT_DRAFT_KNOBS[name], item)
        elif name == "tensor_parallel_size":
            raise SettingError(item.key, "is not a setting. Did you mean draft_tensor_parallel_size?")
        elif name in VLLM_ONLY_KEYS:
            layer.unused.append(item.key)
        else:
            put(layer.speculative, "num_speculative_tokens" if name == "n_draft" else name, item)


def read_document(document: object, base_dir: Path, model: object) -> Layer:
    """Sort a parsed file into a layer. `model` picks a tier, or else replaces the default tier's path."""
    layer = Layer(target=ModelLayer(base_dir=base_dir), draft=ModelLayer(base_dir=base_dir))
    sections = {name: Given(None, name) for name in SECTIONS}
    for name, item in entries(Given(_mapping(document), "")):
        if name in SECTIONS:
            sections[name] = item
        elif name in _PLACES:
            raise SettingError(item.key, f"belongs under {_PLACES[name]}.")
        elif name not in AGENT_SECTIONS and did_you_mean(name, SECTIONS, cutoff=0.8):
            raise unknown_key(item.key, name, SECTIONS)
        else:
            layer.unused.append(item.key)
    _read_inference(sections["inference"], layer, base_dir)
    _read_generation(sections["generation"], layer)
    _read_models(sections["models"], model, layer)  # last: a tier's values beat the general ones
    layer.request = load_constraint_files(layer.request, base_dir)
    return layer


def tier_names(document: object) -> list[str]:
    """The tiers of a parsed file, as they are written, the default one first."""
    section = dict(entries(Given(_mapping(document), ""))).get("models", Given(None, "models"))
    found = dict(entries(section, keep_empty=True))
    default = _default_tier(found.pop("default", None), list(found), section.key, required=False)
    names = sorted(found, key=lambda name: name != default)
    return [found[name].key.removeprefix(f"{section.key}.") for name in names]


def _mapping(document: object) -> object:
    if document is not None and not isinstance(document, dict):
        raise SettingError("the top level", f"must be a mapping of keys to values, not {brief(document)}.")
    return document


def _read_inference(section: Given, layer: Layer, base_dir: Path) -> None:
    for name, item in entries(section, INFERENCE_KEYS):
        if name == "speculative":
            read_speculative(item, layer)
        elif name == "exact":
            layer.runner["exact"] = item
        else:
            _read_prompt_cache(item, layer, base_dir)


def _read_prompt_cache(section: Given, layer: Layer, base_dir: Path) -> None:
    for name, item in entries(section, (*CACHE_KEYS, *AGENT_CACHE_KEYS)):
        if name in AGENT_CACHE_KEYS:
            layer.unused.append(item.key)
        elif name != "dir" or not isinstance(item.value, str):
            layer.runner[CACHE_KEYS[name]] = item
        elif item.value.strip():  # agents write an empty string for "not set"
            folder = base_dir / expanded(item.value)
            layer.runner[CACHE_KEYS[name]] = Given(folder, item.key)


def _read_generation(section: Given, layer: Layer) -> None:
    for name, item in entries(section, (*GENERATION_KEYS, "stream_output", *AGENT_GENERATION_KEYS)):
        if name in GENERATION_KEYS:
            put(layer.request, GENERATION_KEYS[name], item)
        elif name == "stream_output":
            layer.runner[name] = item
        else:
            layer.unused.append(item.key)


def _read_models(section: Given, model: object, layer: Layer) -> None:
    found = dict(entries(section, keep_empty=True))
    default = found.pop("default", None)
    for name, item in found.items():
        # A name is short for a tier with that path, so a misspelt key would pass for a tier.
        if name in MODEL_KEYS:
            raise SettingError(item.key, f"belongs in a tier, such as {section.key}.lead.{name}.")
        if isinstance(item.value, str) and did_you_mean(name, ["default"], cutoff=0.7):
            raise unknown_key(item.key, name, ["default"])
    tiers = {name: model_entries(item, TIER_KEYS) for name, item in found.items()}
    if isinstance(model, str) and normal_key(model) in tiers:
        _read_tier(tiers[normal_key(model)], layer)
        return
    if name := _default_tier(default, list(tiers), section.key, required=model is None):
        _read_tier(tiers[name], layer)
    if model is not None:
        layer.target = ModelLayer({"path": Given(model, "model")}, layer.target.knobs)


def _default_tier(default: Given | None, tiers: list[str], key: str, required: bool) -> str:
    """The tier to use when none is named, or "" if the file has none."""
    if default is not None and default.value not in (None, ""):
        name = normal_key(default.value)
        if name not in tiers:
            hint = did_you_mean(name, tiers) or f" Tiers: {', '.join(tiers) or 'none'}."
            raise SettingError(default.key, f"must name a tier, and {brief(default.value)} is not one.{hint}")
        return name
    candidates = ["lead"] if "lead" in tiers else [name for name in tiers if name != "router"]
    if len(candidates) > 1 and required:
        raise SettingError(f"{key}.default", f"must say which tier to use: {', '.join(candidates)}.")
    return candidates[0] if len(candidates) == 1 else ""


def _read_tier(tier: list[tuple[str, Given]], layer: Layer) -> None:
    request: dict[str, Given] = {}
    for name, item in tier:
        if name in TIER_REQUEST_KEYS:
            put(request, TIER_REQUEST_KEYS[name], item)
        elif name in AGENT_TIER_KEYS:
            layer.unused.append(item.key)
        elif name == "n_parallel":
            layer.runner[name] = item
        elif name == "speculative":
            for _, switch in entries(item, ["mtp"]):
                _read_tier_mtp(switch, layer)
        elif name == "speculative.mtp":
            _read_tier_mtp(item, layer)
        else:
            read_model_key(name, item, layer.target, layer.unused)
    layer.request = with_constraints(layer.request, request)


def _read_tier_mtp(switch: Given, layer: Layer) -> None:
    """A tier that turns off the file's MTP also goes without the file's draft, which is the head."""
    general = validate(SpeculativeFields, layer.speculative)
    if (general.mtp or general.method == "mtp") and not validate(SpeculativeFields, {"mtp": switch}).mtp:
        layer.draft = ModelLayer(base_dir=layer.draft.base_dir)
        for name in ("method", "quantization", "revision"):
            layer.speculative.pop(name, None)
    layer.speculative["mtp"] = switch
