"""Every field of a request that the server knows, and what it does with it."""

from collections.abc import Mapping
from typing import Any

from localspec.config.validation import brief, did_you_mean
from localspec.server.errors import ApiError, bad

_SAME = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "logit_bias"),
    *("repeat_penalty", "frequency_penalty", "presence_penalty"),
    *("json_schema", "regex", "choices", "grammar"),
)
# A field, and the request option that it sets. The other spellings are vLLM's, SGLang's and llama-server's.
OPTIONS = {
    **{name: name for name in _SAME},
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "ebnf": "grammar",
}
CHAT_OPTIONS = {
    name: name
    for name in ("logprobs", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls", "enable_thinking")
}
STRUCTURED_OUTPUTS = {
    "json": "json_schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choices",
    "grammar": "grammar",
}
SHARED = ("model", "n", "stream", "stream_options", "response_format", "structured_outputs", "prediction")
CHAT = (*SHARED, *OPTIONS, *CHAT_OPTIONS, "messages", "chat_template_kwargs", "reasoning_effort")
LEGACY = (*SHARED, *OPTIONS, "prompt", "logprobs", "echo", "best_of")

# These cannot change an answer.
HARMLESS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "cache_prompt", "id_slot", "keep_alive", "request_id", "return_token_ids"),
    *("return_tokens", "timings_per_token", "guided_decoding_backend"),
)
# These would, so each is accepted only with the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "add_generation_prompt": True,
    "best_of": 1,
    "continue_final_message": False,
    "dry_multiplier": 0,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "mirostat": 0,
    "modalities": ["text"],
    "n_probs": 0,
    "skip_special_tokens": True,
    "stop_token_ids": [],
    "suffix": "",
    "tfs_z": 1,
    "top_a": 0,
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "xtc_probability": 0,
}
_INSTEAD = {"functions": "Use tools.", "function_call": "Use tool_choice."}


def check_fields(body: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name, value in body.items():
        if name in known or name in HARMLESS or (name in NEUTRAL and value == NEUTRAL[name]):
            continue
        if name in NEUTRAL:
            problem = f"is not supported with the value {brief(value)}. {_INSTEAD.get(name, 'Leave it out.')}"
            raise bad(name, problem, "unsupported_parameter")
        if name in CHAT or name in LEGACY:
            route = "/v1/chat/completions" if name in CHAT else "/v1/completions"
            raise bad(name, f"belongs to {route}.", "unknown_parameter")
        raise unknown(name, known)


def unknown(name: str, known: Any, parent: str = "") -> ApiError:
    name = name[:80]
    hint = did_you_mean(name, known) or " Leave it out."
    return bad(parent + name, f"is not a parameter that this server supports.{hint}", "unknown_parameter")
