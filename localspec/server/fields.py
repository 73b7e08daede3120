"""The fields of a request that the server knows, and the runner's options that they become."""

from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from localspec.config.validation import brief, did_you_mean
from localspec.grammar.constraints import CONSTRAINTS
from localspec.server import reasoning_fields
from localspec.server.api_errors import bad, notice
from localspec.server.objects import Fields

_SAME = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "logit_bias"),
    *("repeat_penalty", "frequency_penalty", "presence_penalty", "repeat_last_n", "ignore_eos"),
    *("json_schema", "regex", "choices", "grammar"),
)
# A field, and the request option that it sets. The other spellings are those of other servers.
OPTIONS = {
    **{name: name for name in _SAME},
    "max_completion_tokens": "max_tokens",
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    "random_seed": "seed",
    "repetition_penalty": "repeat_penalty",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "ebnf": "grammar",
}
CHAT_OPTIONS = {
    name: name
    for name in (
        *("logprobs", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls", "enable_thinking"),
        *("reasoning_effort", "verbosity", "continue_final_message"),
    )
}
STRUCTURED_OUTPUTS = {
    "json": "json_schema",
    "json_object": "json_object",
    "regex": "regex",
    "choice": "choices",
    "grammar": "grammar",
}
SHARED: tuple[str, ...] = (
    "model",
    "n",
    "stream",
    "stream_options",
    "response_format",
    "structured_outputs",
    "prediction",
)
SHARED += ("options", "stop_token_ids")
CHAT = (*SHARED, *OPTIONS, *CHAT_OPTIONS, "messages", "chat_template_kwargs", *reasoning_fields.FIELDS)
LEGACY = (*SHARED, *OPTIONS, "prompt", "logprobs", "echo", "best_of", "suffix")

# These cannot change an answer.
HARMLESS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "cache_prompt", "id_slot", "keep_alive", "request_id", "return_token_ids"),
    *("return_tokens", "timings_per_token", "guided_decoding_backend", "prompt_cache_options"),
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
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "mirostat": 0,
    "modalities": ["text"],
    "n_probs": 0,
    "skip_special_tokens": True,
    "suffix": "",
    "tfs_z": 1,
    "top_a": 0,
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "xtc_probability": 0,
}
_INSTEAD = {"functions": "Use tools.", "function_call": "Use tool_choice."}
_INSTEAD["add_generation_prompt"] = "Use continue_final_message."

_OF_ONE_ROUTE = {"prompt": "/v1/completions", **dict.fromkeys(("messages", "tools"), "/v1/chat/completions")}
_MOST_UNKNOWN = 16  # that one object may have logged
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
_LEAST_TOP_P = 1e-30
# These undo the defaults of a tier that do not apply to a route.
_ON_REQUEST = {"logprobs": False, "top_logprobs": 0}
_NOT_FOR_CHAT = {**_ON_REQUEST, "raw": False}
_NOT_FOR_TEXT = {
    **_ON_REQUEST,
    **dict.fromkeys(("system", "enable_thinking", "reasoning_effort", "verbosity", "chat_template_kwargs")),
    **{"tools": (), "tool_choice": None, "continue_final_message": False},
}

Setting = tuple[str, str, Any]  # the field, the option and its value


def check_fields(body: Mapping[str, Any], known: tuple[str, ...]) -> None:
    """Refuse what we know to ask for something that we cannot do."""
    for name in body.keys() & NEUTRAL.keys() - {*known}:
        value = body[name]
        continues = name == "add_generation_prompt" and value is False and body.get("continue_final_message")
        if value != NEUTRAL[name] and not continues:
            problem = f"is not supported with the value {brief(value)}. {_INSTEAD.get(name, 'Leave it out.')}"
            raise bad(name, problem, "unsupported_parameter")
    for name, route in _OF_ONE_ROUTE.items():
        if body.get(name) and name not in known and not (name == "prompt" and "messages" in body):
            raise bad(name, f"belongs to {route}.", "unknown_parameter")
    section(dict(body), "", {*known, *HARMLESS, *NEUTRAL})


def read_options(body: Mapping[str, Any], chat: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The options, and for each the field that gave it."""
    options: dict[str, Any] = {}
    names: dict[str, str] = {}
    for name, option, given in _settings(body, chat):
        if option in CONSTRAINTS and option != "regex" and given == "":  # llama-server's "not set"
            continue
        value = _conventional(name, option, given)
        if option in options and options[option] != value:
            raise bad(name, f"and {names[option]} are the same setting. Keep one.")
        options[option], names[option] = value, name
    if options.get("json_object") is True and "json_schema" in options:  # the schema is the narrower
        del options["json_object"]
    given = [option for option in CONSTRAINTS if option in options and options[option] is not False]
    if len(given) > 1:
        raise bad(names[given[0]], f"cannot be combined with {names[given[1]]}. Give only one of them.")
    return {**(_NOT_FOR_CHAT if chat else _NOT_FOR_TEXT), **options}, names


def section(value: object, name: str, known: Collection[str]) -> dict[str, Any]:
    """An object's `known` entries that are not null. Clients send fields for other servers too."""
    given = Fields(value, name).given
    for key in islice((key for key in given if key not in known), _MOST_UNKNOWN):
        place = brief(f"{name}.{key}" if name else key)
        notice(f"The field {place} is not known, and has no effect.{did_you_mean(key[:80], known)}")
    return {key: item for key, item in given.items() if key in known}


def _refuse_unknown(value: object, name: str, known: Collection[str]) -> None:
    """For a constraint with nothing else to go by, whose reply would silently be free."""
    for key in (key[:80] for key in Fields(value, name).given if key not in known):
        raise bad(f"{name}.{key}", f"is not supported. Use one of {', '.join(known)}.", "unknown_parameter")


def _settings(body: Mapping[str, Any], chat: bool) -> Iterator[Setting]:
    table = OPTIONS | CHAT_OPTIONS if chat else OPTIONS
    own = [(name, table[name], value) for name, value in body.items() if name in table]
    yield from own
    for key, value in section(body.get("options", {}), "options", OPTIONS).items():  # Ollama's place for them
        if OPTIONS[key] not in (option for _, option, _ in own):
            yield f"options.{key}", OPTIONS[key], value
    if chat:
        yield from reasoning_fields.settings(body)
    for key, value in section(
        body.get("structured_outputs", {}), "structured_outputs", STRUCTURED_OUTPUTS
    ).items():
        yield f"structured_outputs.{key}", STRUCTURED_OUTPUTS[key], value
    if not any(key in STRUCTURED_OUTPUTS for key in Fields(body.get("structured_outputs", {})).given):
        _refuse_unknown(body.get("structured_outputs", {}), "structured_outputs", STRUCTURED_OUTPUTS)
    variables = Fields(body.get("chat_template_kwargs", {}) if chat else {}, "chat_template_kwargs").given
    if "enable_thinking" in variables:  # as the option, it also replaces a tier's default
        yield "chat_template_kwargs.enable_thinking", "enable_thinking", variables.pop("enable_thinking")
    if variables:
        yield "chat_template_kwargs", "chat_template_kwargs", variables
    if "response_format" in body:
        yield from _response_format(body["response_format"])
    if "prediction" in body:
        yield "prediction", "prediction", _prediction(body["prediction"])
    if not chat and body.get("logprobs", False) is not False:  # here it is a count
        yield "logprobs", "logprobs", True
        yield "logprobs", "top_logprobs", 0 if body["logprobs"] is True else body["logprobs"]


def _conventional(name: str, option: str, value: Any) -> Any:
    """The values that clients use for "none" or "least"."""
    if (option in ("max_tokens", "seed") and value == -1) or (option == "max_tokens" and value == -2):
        return None
    if option == "seed" and type(value) is int and -(2**63) <= value < 0:
        return value + 2**64
    if option == "top_p" and value == 0 and value is not False:
        return _LEAST_TOP_P
    if option == "stop" and isinstance(value, str | list):
        stops = [stop for stop in ([value] if isinstance(value, str) else value) if stop != ""]
        if len(stops) > MAX_STOPS or any(isinstance(s, str) and len(s) > MAX_STOP_LENGTH for s in stops):
            raise bad(name, f"takes at most {MAX_STOPS} texts of at most {MAX_STOP_LENGTH} characters.")
        return stops
    return value


def _response_format(value: object) -> Iterator[Setting]:
    name = "response_format"
    given = section(value, name, ("type", "json_schema", "schema"))
    kind = given.pop("type", None)
    if kind not in ("text", "json_object", "json_schema"):
        raise bad(f"{name}.type", f'must be "text", "json_object" or "json_schema", not {brief(kind)}.')
    if kind == "text" and given:
        raise bad(name, 'of type "text" takes no schema.')
    if kind == "json_schema" and not given:
        raise bad(f"{name}.json_schema", 'is required, as in {"name": ..., "schema": ...}.')
    known = ("name", "description", "strict", "schema")
    wrapped = section(given.get("json_schema", {}), f"{name}.json_schema", known)
    if "schema" not in wrapped and "schema" not in given:
        _refuse_unknown(given.get("json_schema", {}), f"{name}.json_schema", known)
    if "schema" in wrapped:
        yield f"{name}.json_schema.schema", "json_schema", wrapped["schema"]
    if "schema" in given:  # llama-server's place for it
        yield f"{name}.schema", "json_schema", given["schema"]
    if kind != "text":
        yield name, "json_object", True


def _prediction(value: object) -> str:
    if isinstance(value, dict) and value.get("type", "content") == "content":
        value = value.get("content")
    if isinstance(value, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in value]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    if not isinstance(value, str):
        raise bad("prediction", 'must be {"type": "content", "content": ...}, with text or text parts.')
    return value
