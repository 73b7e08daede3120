"""The keys that the surface is probed with, each with a value that it takes."""

from released_support import DRAFT

KNOBS = {
    **{"n_threads": 1, "context_length": 256, "gpu_layers": 0, "n_batch": 64, "n_ubatch": 32},
    **{"flash_attn": True, "use_mlock": False, "cache_type_k": "f16", "cache_type_v": "f16"},
    **{"tensor_split": "1", "split_mode": "none", "main_gpu": 0, "offload_kqv": False},
    **{"rope_freq_base": 5000.0, "rope_freq_scale": 1.0},
}
RUNNER = {**KNOBS, "n_parallel": 2, "exact": False, "on_incompatible": "plain", "prompt_cache_dir": "prompts"}
SAMPLING = {
    **{"max_tokens": 1, "temperature": 0.5, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "seed": 1},
    **{"repeat_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "stop": ["z"]},
    **{"logit_bias": {"9": 1}, "json_schema": '{"type": "null"}', "regex": "a+", "choices": ["a", "b"]},
    "grammar": 'root ::= "a"',
}
DEFAULTS = {
    **SAMPLING,
    **{"logprobs": True, "top_logprobs": 1, "system": "Be brief.", "raw": False},
    **{"enable_thinking": False, "json_object": True},
    **{"reasoning_effort": "low", "verbosity": "low", "chat_template_kwargs": {"a": "b"}},
}
TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
TOOL_OPTIONS = {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False}
REQUEST = {**DEFAULTS, **TOOL_OPTIONS, "prediction": "Hello", "continue_final_message": False}


def _ignored(names):
    """Other programs' keys, which load with a notice whatever their value."""
    return dict.fromkeys(names.split(), 1)


_AGENT_MODEL = _ignored(
    "adapter adapter_path adapter_scale allowed_tools keep_warm mmproj model_format n_parallel "
    "reasoning_budget"
)
SPECULATIVE = {
    **{"enabled": True, "method": "auto", "mtp": False, "num_speculative_tokens": 2, "n_draft": 2},
    **{"model": str(DRAFT), "draft_model": str(DRAFT), "draft": str(DRAFT), "draft.path": str(DRAFT)},
    **{f"draft.{name}": value for name, value in (KNOBS | _AGENT_MODEL).items()},
    **{"draft_cpu_threads": 1, "draft_n_gpu_layers": 0, "draft_tensor_parallel_size": 1},
    **{"adaptive": False, "max_model_len": 64, "on_incompatible": "plain", "draft_vocab": "none"},
    **{
        "speculative_token_tree": "[(0,), (1,)]",
        "trees": False,
        "hybrid": "rollback",
        "disable_by_batch_size": 2,
    },
    **{"prompt_lookup_min": 2, "prompt_lookup_max": 4, "suffix_decoding_max_tree_depth": 4},
    **{"suffix_decoding_max_cached_requests": 4, "suffix_decoding_max_spec_factor": 1.0},
    **{"suffix_decoding_min_token_prob": 0.2, "suffix_decoding_cache": "replies"},
    **_ignored(
        "attention_backend code_revision disable_logprobs disable_log_stats disable_mqa_scorer "
        "disable_padded_drafter_batch draft_load_config draft_sample_method enforce_eager moe_backend "
        "parallel_drafting use_local_argmax_reduction rejection_sample_method acceptance_method "
        "posterior_alpha posterior_threshold synthetic_acceptance_length synthetic_acceptance_rates"
    ),
}
_FILED = DEFAULTS | {"grammar": "grammar.gbnf"}
YAML = {
    "": _ignored(
        "app_context compaction config_dir console_logging constitution constitutional_validation "
        "ggml_logging inject_model_context llama_log_path log_dir log_level lsp mcp permissions routing "
        "vram_reserve_mb"
    ),
    "models": {"default": "lead"},
    "models.lead": {
        **_AGENT_MODEL,
        **_ignored("auto_chain capabilities identity require_tool_call routable tool_call_mode"),
        **KNOBS,
        **_FILED,
        **{"path": str(DRAFT), "n_parallel": 2, "max_output_tokens": 2, "speculative.mtp": False},
    },
    "generation": {
        **_FILED,
        **{"default_temperature": 0.5, "default_top_p": 0.5, "stream_output": False},
        **_ignored("budget_limit budget_mode"),
    },
    "inference": {"exact": False, "prompt_cache.enabled": False},
    "inference.prompt_cache": _ignored("log_hits max_bytes") | {"dir": "prompts"},
    "inference.speculative": SPECULATIVE,
}

_BODY = {
    **SAMPLING,
    **{"model": "default", "n": 2, "stream": True, "stream_options.include_usage": True},
    **{"max_completion_tokens": 1, "n_predict": 1, "repetition_penalty": 1.1, "ebnf": 'root ::= "a"'},
    **{"guided_json": {"type": "null"}, "guided_regex": "a", "guided_choice": ["a"]},
    **{"guided_grammar": 'root ::= "a"', "structured_outputs.grammar": 'root ::= "a"'},
    **{"structured_outputs.json": {"type": "null"}, "structured_outputs.json_object": True},
    **{"structured_outputs.regex": "a", "structured_outputs.choice": ["a"]},
    "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "null"}}},
    "response_format.type": "json_object",
    "prediction": {"type": "content", "content": "Hello"},
    **{"add_generation_prompt": True, "best_of": 1, "continue_final_message": False, "dry_multiplier": 0},
    **{"echo": False, "function_call": "none", "functions": [], "ignore_eos": False, "length_penalty": 1},
    **{"include_stop_str_in_output": False, "min_tokens": 0, "mirostat": 0, "modalities": ["text"]},
    **{"n_probs": 0, "skip_special_tokens": True, "stop_token_ids": [], "suffix": "", "tfs_z": 1},
    **{"top_a": 0, "typical_p": 1, "use_beam_search": False, "verbosity": "medium", "xtc_probability": 0},
    **{"user": "x", "metadata": {}, "store": False, "service_tier": "auto", "safety_identifier": "x"},
    **{"prompt_cache_key": "x", "prompt_cache_retention": "24h", "cache_prompt": True, "id_slot": -1},
    **{"keep_alive": "5m", "request_id": "x", "return_token_ids": True, "return_tokens": True},
    **{"timings_per_token": False, "guided_decoding_backend": "auto"},
}
BODIES = {
    "/v1/chat/completions": {
        **_BODY,
        **TOOL_OPTIONS,
        **{"logprobs": True, "top_logprobs": 1, "enable_thinking": False, "reasoning_effort": "none"},
        "chat_template_kwargs.enable_thinking": False,
    },
    "/v1/completions": {**_BODY, "logprobs": 1, "echo": True},
}


_SHORT = {"regex": "[xq]{6}", "temperature": 0}
_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
OTHER_BODIES = {
    "/v1/responses": {"input": "Hello", **_SHORT},
    "/v1/messages": {**_HELLO, "max_tokens": 9, **_SHORT},
    "/v1/messages/count_tokens": _HELLO,
    "/tokenize": {"content": "Hello", "with_pieces": True},
    "/detokenize": {"tokens": [40]},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/v1/embeddings": {"input": "Hello"},
}
