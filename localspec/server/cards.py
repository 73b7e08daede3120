"""What the server says of its models, in each API's shape. It reads their files, so keep it off the loop."""

import hashlib
import math
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from localspec.errors import LocalSpecError
from localspec.gguf_header import Array, Header, read_header
from localspec.machine import free_bytes
from localspec.models.fetch import local_path
from localspec.models.quants import quant_of
from localspec.server.body import Json
from localspec.server.pool import Pool, Served
from localspec.session.abilities import abilities
from localspec.session.fitting import context_length
from localspec.session.plan import Plan

_FOR_EVER = timedelta(days=36_500)
_PARAMETERS = {"temperature", "top_k", "top_p", "min_p", "repeat_penalty"}


class _Facts(NamedTuple):
    header: Header | None  # None until it is downloaded
    can: list[str]
    context: int | None


def _facts(model: Served) -> _Facts:
    ref, runner = model.settings.target.ref, model.runner
    with suppress(LocalSpecError, OSError):
        if path := local_path(ref):
            header = read_header(path)
            if header.digest not in model.abilities:
                model.abilities = {header.digest: abilities(header)}
            loaded = runner and runner.describe()["target"]["settings"]["context_length"]
            context = loaded or context_length(Plan.of(model.settings), free_bytes())
            return _Facts(header, model.abilities[header.digest], context)
    can = list(ref.entry.can) if ref.entry else []
    return _Facts(
        None,
        can if {"embedding", "rerank"} & set(can) else ["completion", *can],
        model.settings.target.knobs.context_length or None,
    )


def timestamp(moment: float | None = None, later: timedelta = timedelta()) -> str:
    when = datetime.now(timezone.utc) if moment is None else datetime.fromtimestamp(moment, timezone.utc)
    return (when + later).isoformat().replace("+00:00", "Z")


def openai_card(model: Served, started: int) -> Json:
    """With Anthropic's fields, and the context under the names that other servers give it."""
    facts = _facts(model)
    return {
        **{"id": model.name, "object": "model", "created": started, "owned_by": "localspec"},
        **{"type": "model", "display_name": model.name, "created_at": timestamp(started)},
        **{"loaded": model.runner is not None, "capabilities": facts.can},
        **dict.fromkeys(("context_length", "max_model_len"), facts.context),
    }


def props(model: Served) -> Json:
    """llama-server's. Its `model_path` is the model's name here."""
    facts, params = _facts(model), model.defaults.model_dump(include=_PARAMETERS)
    return {
        "default_generation_settings": {"n_ctx": facts.context, "params": params},
        "total_slots": model.settings.n_parallel,
        **dict.fromkeys(("model_alias", "model_path"), model.name),
        "chat_template": _template(facts.header),
        "chat_template_caps": {"supports_tools": "tools" in facts.can},
        "modalities": {"vision": False, "audio": False},
        "build_info": "localspec",
    }


def ollama_card(model: Served) -> Json:
    header, can, _ = _facts(model)
    name = model.name.removeprefix("ollama:")
    states = [shard.stat() for shard in header.shards] if header else []
    weights, family = _weights(header), header.architecture if header else ""
    quant = (header and quant_of(header.shards[0].name)) or model.settings.target.ref.quant
    return {
        **dict.fromkeys(("name", "model"), name if ":" in name else f"{name}:latest"),
        "modified_at": timestamp(states[0].st_mtime if states else None),
        "size": sum(state.st_size for state in states),
        "digest": hashlib.sha256((header.digest if header else name).encode()).hexdigest(),
        "capabilities": can,
        "details": {
            **{"parent_model": "", "format": "gguf", "family": family, "families": [family]},
            "parameter_size": f"{weights / 1e9:.1f}B" if weights >= 1e9 else f"{weights / 1e6:.0f}M",
            "quantization_level": (quant or "unknown").upper(),
        },
    }


def ollama_running(model: Served, pool: Pool) -> Json:
    left = timedelta(seconds=min(pool.seconds_left(model), _FOR_EVER.total_seconds()))
    on_cpu = {} if model.settings.target.knobs.gpu_layers else {"size_vram": 0}
    return (
        ollama_card(model)
        | {"expires_at": timestamp(later=left), "context_length": _facts(model).context}
        | on_cpu
    )


def ollama_show(model: Served) -> Json:
    """Of the file's metadata it has only the architecture's, since the rest may hold paths."""
    (header, _, context), card, defaults = _facts(model), ollama_card(model), model.defaults
    family, values = (
        card["details"]["family"],
        defaults.model_dump(include=_PARAMETERS) | {"num_ctx": context},
    )
    info = {
        key: value
        for key, value in (header.metadata.items() if header else ())
        if key.startswith(f"{family}.") and not isinstance(value, Array | str) and math.isfinite(value)
    }
    return {
        **{name: card[name] for name in ("details", "capabilities", "modified_at")},
        "modelfile": f"FROM {card['name']}\n",
        "parameters": "\n".join(f"{name} {value}" for name, value in values.items() if value is not None),
        "template": _template(header),
        "system": defaults.system or "",
        "model_info": {"general.architecture": family, "general.parameter_count": _weights(header), **info},
    }


def _weights(header: Header | None) -> int:
    return sum(math.prod(tensor.shape) for tensor in header.tensors) if header else 0


def _template(header: Header | None) -> str:
    source = header and header.metadata.get("tokenizer.chat_template")
    return source if isinstance(source, str) else ""
