"""The two sections that YAML and keywords share: a model, and `speculative_config`."""

from collections.abc import Mapping

from localspec.config.layer import SELECTOR, Layer, ModelLayer, entries, put
from localspec.config.speculative_fields import SpeculativeFields
from localspec.config.validation import Given, SettingError
from localspec.engine.knobs import Knobs

# Keys of a model in an agent's YAML that concern only the agent, but for a tier's n_parallel.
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
