"""Ollama's API: its requests, as completion requests and embeddings."""

import math
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from localspec.aio import AsyncRunner
from localspec.config.validation import brief
from localspec.server import cards
from localspec.server.api_errors import ApiError, bad, notice
from localspec.server.apis.embeddings import read_embeddings
from localspec.server.apis.job import Generation, Job, known_fields, translated
from localspec.server.apis.ollama_reply import ChatReply, GenerateReply, unpacked
from localspec.server.body import Json
from localspec.server.call import Call
from localspec.server.fields import section
from localspec.server.objects import Fields
from localspec.server.pool import Pool, Served
from localspec.server.token_prompts import fill_in
from localspec.session.session import Session
from localspec.text.prompt import Messages

VERSION = "0.12.11"  # of Ollama, by which apps tell what they may ask for
_BOTH = ("format", "logprobs", "top_logprobs", "truncate")
_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)}|$)")
_NO_IMAGES = "is not supported: only text can be read."


def read_chat(given: Json, model: Served) -> Job:
    body = _body(given, model, "messages", "tools")
    if not (messages := list(map(_message, body.objects("messages")))):
        return _load_or_unload(body, model, {"message": {"role": "assistant", "content": ""}})
    begun = messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls")
    chat = {"messages": messages, "tools": body.given.get("tools"), "continue_final_message": begun}
    return Generation(_call(body, chat, model), partial(ChatReply, _name(body, model)))


def read_generate(given: Json, model: Served) -> Job:
    body = _body(given, model, "prompt", "suffix", "system", "template", "context", "raw", "images")
    prompt, suffix, system = (body.get(name, str, "") for name in ("prompt", "suffix", "system"))
    if body.given.get("images"):
        raise bad("images", _NO_IMAGES)
    if body.given.get("template"):
        raise bad("template", "is not supported. Apply it yourself, and send raw: true.")
    if not prompt and not suffix:
        return _load_or_unload(body, model, {"response": ""})
    if suffix or body.get("raw", bool, False):
        if system or body.given.get("context"):
            raise bad("system", "and context need the chat template, which raw and suffix skip.")
        limit = body.object("options").given.get("num_predict", model.defaults.max_tokens or -1)
        call = _call(body, {"prompt": prompt, "max_tokens": limit}, model)
        call = replace(call, prompts=[partial(fill_in, prompt, suffix, "suffix")]) if suffix else call
        return Generation(call, partial(GenerateReply, None, _name(body, model)))
    earlier = [*unpacked(body.get("context", list, [])), {"role": "user", "content": prompt}]
    call = _call(body, {"messages": [{"role": "system", "content": system}] * bool(system) + earlier}, model)
    return Generation(call, partial(GenerateReply, earlier, _name(body, model)))


def read_embed(given: Json, model: Served) -> Job:
    body = _embedding_body(given, model, "input", "truncate", "dimensions")
    if not body.given.get("input"):
        return _load_or_unload(body, model, {"embeddings": []})
    own = {name: body.given.get(name) for name in ("input", "dimensions")}
    embed = read_embeddings(own | {"truncate": body.get("truncate", bool, True)}, model)
    return partial(_embedded, embed, _name(body, model))


def read_embedding(given: Json, model: Served) -> Job:
    body = _embedding_body(given, model, "prompt")
    if not (prompt := body.get("prompt", str, "")):
        return _load_or_unload(body, model, {"embedding": []})
    embed = read_embeddings({"input": prompt, "truncate": True}, model)

    async def one(runner: AsyncRunner) -> Json:
        return {"embedding": (await embed(runner))["data"][0]["embedding"]}

    return one


def read_show(_: Json, model: Served) -> Job:
    return cards.ollama_show(model)


def pull(given: Json, pool: Pool) -> Json:
    """Apps pull a model to make sure of it. No request may start a download."""
    name = Fields(given).get("model", str, "") or Fields(given).required("name", str)
    if pool.named(name):
        return {"status": "success"}
    name = name if re.fullmatch(r"\w[\w.:/-]{0,200}", name) else "MODEL"
    raise ApiError(404, f"This server downloads nothing. Run `localspec pull {name}`, and start it again.")


async def _embedded(embed: Callable[[AsyncRunner], Awaitable[Json]], name: str, runner: AsyncRunner) -> Json:
    started, found = time.perf_counter_ns(), await embed(runner)
    return {
        "model": name,
        "embeddings": [each["embedding"] for each in found["data"]],
        "total_duration": time.perf_counter_ns() - started,
        "prompt_eval_count": found["usage"]["prompt_tokens"],
    }


def _body(given: Json, model: Served, *own: str) -> Fields:
    body = Fields(known_fields(given, (*own, *_BOTH)))
    options = body.given["options"] = body.object("options").given
    if options.pop("num_ctx", None):
        notice("options.num_ctx is not applied. The server's --context-length sets the context.")
    model.keep_alive = _seconds(body.given.get("keep_alive"))
    return body


def _embedding_body(given: Json, model: Served, *own: str) -> Fields:
    body = Fields(section(given, "", ("model", "keep_alive", "options", *own)))
    section(body.given.get("options", {}), "options", ())
    model.keep_alive = _seconds(body.given.get("keep_alive"))
    return body


def _seconds(value: object) -> float | None:
    """Of a `keep_alive`. A negative one is for ever."""
    if value in (None, ""):
        return None
    text = format(value, "f") if type(value) in (int, float) and abs(value) < 1e30 else value  # type: ignore[arg-type]
    if not isinstance(text, str) or len(text) > 60 or _PART.sub("", text.removeprefix("-")) or text == "-":
        raise bad("keep_alive", f'must be seconds, or a time such as "5m" or "1h30m", not {brief(value)}.')
    seconds = sum(float(number) * _UNITS.get(unit, 1) for number, unit in _PART.findall(text))
    return math.inf if seconds and text.startswith("-") else seconds


def _name(body: Fields, model: Served) -> str:
    return str(body.given.get("model") or model.name)


def _load_or_unload(body: Fields, model: Served, empty: Json) -> Job:
    """What a request without a prompt asks for."""
    done = {"model": _name(body, model), "created_at": cards.timestamp(), **empty, "done": True}
    if model.keep_alive == 0:
        return done | {"done_reason": "unload"}

    async def loaded(_: AsyncRunner) -> Json:
        return done | {"done_reason": "load"}

    return loaded


def _message(message: Fields) -> Json:
    if message.given.get("images"):
        raise bad(f"{message.path}.images", _NO_IMAGES)
    own = {"content": "", **message.given}
    if name := own.pop("tool_name", None):
        own["name"] = name
    return own


def _call(body: Fields, request: Json, model: Served) -> Call:
    form = body.get("format", (str, dict), "")
    if isinstance(form, str) and form not in ("", "json"):
        raise bad("format", f'must be "json" or a JSON schema, not {brief(form)}.')
    shaped = (
        {"json_schema": form}
        if isinstance(form, dict)
        else {"response_format": {"type": "json_object"}}
        if form
        else {}
    )
    count = body.given.get("top_logprobs")
    wanted = body.get("logprobs", bool, False)
    chances = {"logprobs": True, "top_logprobs": count} if "messages" in request else {"logprobs": count or 0}
    request = request | shaped | (chances if wanted else {}) | {"stream": body.get("stream", bool, True)}
    call = translated(
        body.given, request, model, {"json_schema": "format", "max_tokens": "options.num_predict"}
    )
    if "messages" not in request or not body.get("truncate", bool, True):
        return call
    options = model.defaults.merged(**call.options)

    def newest(session: Session) -> Messages:
        """Ollama's apps count on it to forget what no longer fits."""
        return session.fit(request["messages"], options, room=1)

    return replace(call, prompts=[newest])
