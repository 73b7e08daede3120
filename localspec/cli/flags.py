"""The flags that several commands share, in groups, and the settings that they make.

    @with_flags(MODEL_FLAGS, REQUEST_FLAGS)
    def command(flags: Flags, repeats: int = 3) -> None:
        settings = flags.settings()

Every flag defaults to None, "not given", so that the file's value or the default shows through.
Ranges and choices are checked by `localspec.config`, like those of YAML and keywords.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from localspec.cli.model_names import complete_model
from localspec.config.methods import METHODS
from localspec.errors import ConfigError

if TYPE_CHECKING:
    from localspec.config.settings import RunnerSettings

_SPECULATIVE = "speculative_config."
_DRAFT = "speculative_config.draft."


class Flag(NamedTuple):
    """One shared flag."""

    names: tuple[str, ...]
    key: str  # its dotted place in the overrides of `config.build.from_file`
    type: Any
    help: str
    metavar: str | None = None

    @property
    def name(self) -> str:
        """The spelling that messages use."""
        return self.names[0].split("/")[0]

    @property
    def parameter(self) -> str:
        return "flag_" + self.key.replace(".", "_")


def _flag(names: str, key: str, kind: Any, help: str, metavar: str | None = None) -> Flag:
    return Flag(tuple(names.split()), key, kind, help, metavar or {int: "N", float: "X"}.get(kind))


def _for_the_draft(knob: Flag) -> Flag:
    """`--x/--no-x` becomes `--draft-x/--no-draft-x`."""
    names = tuple(
        "/".join(
            part.replace("--no-", "--no-draft-") if "--no-" in part else f"--draft-{part[2:]}"
            for part in name.split("/")
        )
        for name in knob.names
    )
    return knob._replace(names=names, key=_DRAFT + knob.key, help=f"The draft's {knob.name}.")


SOURCE_FLAGS = (
    _flag(
        "--model -m",
        "model",
        str,
        "A key, key:quant, GGUF path, owner/repo[:quant] or config file tier. Default: smollm2_1_7b.",
        "MODEL",
    ),
    _flag(
        "--draft -d",
        _SPECULATIVE + "model",
        str,
        "The draft model or head, or none. Default: the recommended one.",
        "DRAFT",
    ),
    _flag("--config -c", "config", str, "A YAML file of settings. Flags beat it.", "FILE"),
)

METHOD_FLAG = _flag(
    "--method",
    _SPECULATIVE + "method",
    str,
    f"auto (default), {', '.join(METHODS[1:-1])} or {METHODS[-1]}.",
    "NAME",
)

HYBRID_FLAG = _flag(
    "--hybrid",
    _SPECULATIVE + "hybrid",
    str,
    "For a hybrid model such as Qwen3.5: refuse to speculate (default), or rollback.",
    "NAME",
)

CACHE_FLAG = _flag(
    "--prompt-cache", "prompt_cache_dir", str, "Keep prompts in this folder, to resume them at once.", "DIR"
)

SPECULATION_FLAGS = (
    METHOD_FLAG,
    HYBRID_FLAG,
    _flag("--n-draft", _SPECULATIVE + "n_draft", int, "The most tokens to draft in a round. Default: 16."),
    _flag(
        "--adaptive/--no-adaptive",
        _SPECULATIVE + "adaptive",
        bool,
        "Draft only what pays (default), or always draft --n-draft tokens.",
    ),
    _flag(
        "--token-tree",
        _SPECULATIVE + "speculative_token_tree",
        str,
        "Draft this tree of ranks, such as '[(0,), (1,), (0, 0)]'.",
        "TREE",
    ),
    _flag(
        "--trees/--no-trees",
        _SPECULATIVE + "trees",
        bool,
        "Draft side branches where they pay (default), or only chains.",
    ),
    _flag(
        "--draft-vocab",
        _SPECULATIVE + "draft_vocab",
        str,
        "The tokens that a draft model scores: a file from `localspec trim`, auto (default) or none.",
        "FILE",
    ),
    _flag("--max-model-len", _SPECULATIVE + "max_model_len", int, "Stop drafting past N tokens of context."),
    _flag(
        "--exact/--no-exact",
        "exact",
        bool,
        "Refuse to run unless exact; or give that up, for speed on a GPU.",
    ),
    _flag(
        "--on-incompatible", "on_incompatible", str, "For a refused pair: error (default) or plain.", "NAME"
    ),
)


def _field(name: str, kind: Any, help: str, metavar: str | None = None) -> Flag:
    return _flag("--" + name.replace("_", "-"), _SPECULATIVE + name, kind, help, metavar)


LOOKUP_FLAGS = (
    _field("prompt_lookup_min", int, "ngram: the shortest match to copy from."),
    _field("prompt_lookup_max", int, "ngram: the longest match to look for."),
    _field("suffix_decoding_max_tree_depth", int, "suffix: the most tokens in a match and its draft."),
    _field("suffix_decoding_max_spec_factor", float, "suffix: draft at most X times the match's length."),
    _field("suffix_decoding_min_token_prob", float, "suffix: stop a draft whose frequency falls below X."),
    _field("suffix_decoding_max_cached_requests", int, "suffix: the earlier replies to remember."),
    _field("suffix_decoding_cache", str, "suffix: keep earlier replies in this file between runs.", "FILE"),
)

PARALLEL_FLAGS = (
    _flag("--n-parallel", "n_parallel", int, "The most requests that share each pass. Default: 4."),
    _field("disable_by_batch_size", int, "Do not draft while N or more requests run. At least 2."),
)

KNOB_FLAGS = (
    _flag(
        "--threads --n-threads",
        "n_threads",
        int,
        "CPU threads. Default: chosen at run time, by measured cost.",
    ),
    _flag("--context-length", "context_length", int, "Default: the model's own, as far as memory allows."),
    _flag("--gpu-layers", "gpu_layers", int, "Layers on the GPU; -1 is all. Default: 0."),
    _flag("--n-batch", "n_batch", int, "The most tokens in one call to llama.cpp. Default: 512."),
    _flag("--n-ubatch", "n_ubatch", int, "The most tokens computed at once. Default: --n-batch, up to 512."),
    _flag("--flash-attn/--no-flash-attn", "flash_attn", bool, "Flash attention. Default: on."),
    _flag("--use-mlock/--no-use-mlock", "use_mlock", bool, "Lock the weights in memory. Default: off."),
    _flag("--cache-type-k", "cache_type_k", str, "Type of the key cache. Default: f16.", "TYPE"),
    _flag("--cache-type-v", "cache_type_v", str, "Type of the value cache. Default: f16.", "TYPE"),
    _flag("--tensor-split", "tensor_split", str, "Each GPU's share of the model, such as 3,1.", "X,X"),
    _flag("--split-mode", "split_mode", str, "Across GPUs: none, layer (default) or row.", "NAME"),
    _flag("--main-gpu", "main_gpu", int, "The GPU used with --split-mode none. Default: 0."),
    _flag("--offload-kqv/--no-offload-kqv", "offload_kqv", bool, "Keep the cache on the GPU. Default: on."),
    _flag("--rope-freq-base", "rope_freq_base", float, "RoPE base frequency. Default: the model's."),
    _flag("--rope-freq-scale", "rope_freq_scale", float, "RoPE frequency scale. Default: the model's."),
)

MODEL_FLAGS = (
    *SOURCE_FLAGS,
    *SPECULATION_FLAGS,
    *LOOKUP_FLAGS,
    *KNOB_FLAGS,
    *map(_for_the_draft, KNOB_FLAGS),
)

REQUEST_FLAGS = (
    _flag("--max-tokens", "max_tokens", int, "The most tokens to generate. Default: no limit."),
    _flag("--temperature", "temperature", float, "0 is greedy. Default: the model's, or 0.7."),
    _flag("--top-k", "top_k", int, "Sample from the N likeliest tokens. Default: the model's, or all."),
    _flag(
        "--top-p",
        "top_p",
        float,
        "Sample from the likeliest tokens that add up to X. Default: the model's, or 0.9.",
    ),
    _flag(
        "--min-p",
        "min_p",
        float,
        "Drop tokens below X times the top probability. Default: the model's, or 0.",
    ),
    _flag("--seed", "seed", int, "Makes sampling repeatable. Default: random."),
    _flag(
        "--repeat-penalty",
        "repeat_penalty",
        float,
        "Above 1 discourages tokens seen before. Default: the model's, or 1.",
    ),
    _flag("--repeat-last-n", "repeat_last_n", int, "The tokens that penalties look back on; -1 is all."),
    _flag("--frequency-penalty", "frequency_penalty", float, "-2 to 2, per use of a token. Default: 0."),
    _flag("--presence-penalty", "presence_penalty", float, "-2 to 2, once per token used. Default: 0."),
    _flag("--stop", "stop", list[str], "End the answer before this text. May be repeated.", "TEXT"),
    _flag("--system", "system", str, "The system message.", "TEXT"),
    _flag("--raw/--no-raw", "raw", bool, "Continue the prompt as it is, without the chat template."),
    _flag(
        "--enable-thinking/--no-enable-thinking",
        "enable_thinking",
        bool,
        "Whether a reasoning model thinks first. Default: as its chat template has it.",
    ),
    _flag("--reasoning-budget", "reasoning_budget", int, "The most tokens of thought. Default: no limit."),
)

SHAPING_FLAGS = (
    _flag("--json-schema", "json_schema", str, "Answer in JSON that fits the schema in this file.", "FILE"),
    _flag("--json-object/--no-json-object", "json_object", bool, "Answer with any JSON object."),
    _flag("--regex", "regex", str, "Answer with text that matches.", "PATTERN"),
    _flag("--choice", "choices", list[str], "Answer with one of these texts. Repeat it for each.", "TEXT"),
    _flag("--grammar", "grammar", str, "Answer in the GBNF or Lark grammar in this file.", "FILE"),
    _flag("--ignore-eos/--no-ignore-eos", "ignore_eos", bool, "Never pick a token that ends the reply."),
    _flag("--logit-bias", "logit_bias", list[str], "Add X to a token's logit. May be repeated.", "ID=X"),
    _flag(
        "--prediction", "prediction", str, "Draft from this file, which the answer should resemble.", "FILE"
    ),
    _flag(
        "--reasoning-effort", "reasoning_effort", str, "none, minimal, low ... high, xhigh or max.", "LEVEL"
    ),
    _flag("--verbosity", "verbosity", str, "low, medium or high, if the chat template uses it.", "LEVEL"),
    _flag("--chat-template-kwargs", "chat_template_kwargs", str, "Variables for the chat template.", "JSON"),
)

LOGPROB_FLAGS = (
    _flag("--logprobs/--no-logprobs", "logprobs", bool, "Report log probabilities. Implies --json."),
    _flag("--top-logprobs", "top_logprobs", int, "Also report the N likeliest tokens, up to 20."),
)


ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL", help="The same as --model.", show_default=False, autocompletion=complete_model
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def option(name: str, metavar: str, help: str) -> Any:
    """A command's own flag, whose `help` states its default."""
    return typer.Option(
        name, metavar=metavar or None, help=help, show_default=False, autocompletion=_completer(metavar)
    )


def _completer(metavar: str | None) -> Callable[[str], list[str]] | None:
    return complete_model if metavar in ("MODEL", "DRAFT") else None


class Flags:
    """The shared flags that the user gave."""

    def __init__(self, given: Mapping[Flag, Any]) -> None:
        self.given = given
        self.values = {flag.key: value for flag, value in given.items()}
        self._names = {flag.key: flag.name for flag in given}

    def model(self, argument: str | None = None) -> str | None:
        """The model named by `--model` or by the command's own argument."""
        flag: str | None = self.values.get("model")
        if None not in (flag, argument) and flag != argument:
            raise ConfigError(f"Two models are given, {argument} and --model {flag}; keep one.")
        return argument if flag is None else flag

    def settings(self, model: str | None = None, *, n_parallel: int = 1) -> "RunnerSettings":
        """The config file, if any, with the flags on top. `model` is the command's MODEL argument.

        `n_parallel` applies if neither a flag nor the file sets it.
        """
        from localspec.config.build import from_file, from_keywords
        from localspec.config.request_files import read_text
        from localspec.config.validation import Given, SettingError

        overrides = _nested(self.values)
        config = overrides.pop("config", None)
        overrides.pop("model", None)
        try:
            for key in overrides.keys() & {"json_schema", "grammar", "prediction"}:
                overrides[key] = read_text(Given(overrides[key], key))
            if "logit_bias" in overrides:
                overrides["logit_bias"] = dict(map(_bias, overrides["logit_bias"]))
            if config is not None:
                if "model" in overrides.get("speculative_config", ()):  # -d replaces the file's method too
                    overrides["speculative_config"].setdefault("method", "auto")
                return from_file(config, self.model(model), overrides, n_parallel=n_parallel)
            speculative = {"method": "auto", **overrides.pop("speculative_config", {})}
            return from_keywords(self.model(model), speculative, overrides, n_parallel=n_parallel)
        except SettingError as error:
            raise SettingError(self._names.get(error.key, error.key), error.problem) from None

    def settings_to_measure(self) -> "RunnerSettings":
        return self.settings().model_copy(update={"least_context": True})


def with_flags(*groups: Iterable[Flag]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add flags to a command, which gets them as its parameter `flags`."""
    shared = [flag for group in groups for flag in group]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_shared(**arguments: Any) -> None:
            values = {flag: arguments.pop(flag.parameter) for flag in shared}
            given = {flag: value for flag, value in values.items() if value not in (None, [], ())}
            command(flags=Flags(given), **arguments)

        # typer reads a command's flags from its signature and annotations.
        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [*(item for item in own if item.name != "flags"), *map(_parameter, shared)]
        with_shared.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_shared.__annotations__ = {item.name: item.annotation for item in parameters}
        return with_shared

    return decorate


def _parameter(flag: Flag) -> inspect.Parameter:
    option = typer.Option(
        None,
        *flag.names,
        help=flag.help,
        metavar=flag.metavar,
        show_default=False,
        autocompletion=_completer(flag.metavar),
    )
    return inspect.Parameter(
        flag.parameter, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=flag.type | None
    )


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.replace(":", "=").partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ConfigError(
            f"--logit-bias takes a token id and a number, such as 42=-5, not {text!r}."
        ) from None


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        place = root
        for parent in parents:
            place = place.setdefault(parent, {})
        place[name] = value
    return root
