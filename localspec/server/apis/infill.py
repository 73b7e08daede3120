"""llama-server's /infill, which editors call to complete code at the cursor."""

from dataclasses import replace
from functools import partial

from localspec.decode.result import Chunk
from localspec.server.api_errors import notice
from localspec.server.apis.job import Generation, Job, Reply, known_fields, statistics, translated
from localspec.server.body import Json
from localspec.server.call import Call
from localspec.server.objects import Fields
from localspec.server.pool import Served
from localspec.server.token_prompts import fill_in

# The editors' plug-ins send these. Limits in time would make a reply depend on the machine.
_NOT_APPLIED = ("n_indent", "samplers", "t_max_prompt_ms", "t_max_predict_ms", "n_cache_reuse")
_FIELDS = ("input_prefix", "input_suffix", "input_extra", "prompt", "response_fields", *_NOT_APPLIED)


def read_infill(given: Json, model: Served) -> Job:
    body = Fields(known_fields(given, _FIELDS))
    for name in filter(body.has, _NOT_APPLIED):
        notice(f"{name} is not applied to /infill.")
    prefix = body.required("input_prefix", str) + body.get("prompt", str, "")
    suffix = body.required("input_suffix", str)
    files = [
        (file.get("filename", str, "tmp"), file.required("text", str)) for file in body.objects("input_extra")
    ]
    only_read = body.given.get("n_predict") == 0  # to have the prompt cached
    limit = {"n_predict": 1} if only_read else {}
    if not any(map(body.has, ("n_predict", "max_tokens", "max_completion_tokens"))):
        limit = {"n_predict": model.defaults.max_tokens or -1}
    call = translated(body.given, {"prompt": prefix, **limit}, model, {"prompt": "input_prefix"})
    room = model.defaults.merged(**call.options).max_tokens
    prompt = partial(fill_in, prefix, suffix, "input_suffix", files=files, room=room)
    return Generation(replace(call, prompts=[prompt]), partial(InfillReply, only_read))


class InfillReply(Reply):
    """The text between the prefix and the suffix."""

    def __init__(self, only_read: bool, call: Call, model: str) -> None:
        super().__init__(call, model)
        self._only_read = only_read

    def add(self, index: int, chunk: Chunk) -> list[Json]:
        if not self.call.stream:
            return []
        events = (
            [] if self._only_read else [{"content": chunk.text, "tokens": chunk.token_ids, "stop": False}]
        )
        return [*events, self.whole() | {"content": "", "tokens": []}] if chunk.result else events

    def whole(self) -> Json:
        result, stats = self.results[0], self.results[0].stats
        text, tokens = ("", []) if self._only_read else (result.text, result.token_ids)
        reason = "word" if result.stop_text else "limit" if result.finish_reason == "length" else "eos"
        return {
            "content": text,
            "tokens": tokens,
            "model": self.model,
            "stop": True,
            "stop_type": reason,
            "stopping_word": result.stop_text or "",
            "truncated": False,
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_cached": stats.cached_tokens,
            "tokens_predicted": len(tokens),
            "timings": {
                **_timings("prompt", stats.prompt_tokens - stats.cached_tokens, stats.prefill_seconds),
                **_timings("predicted", len(tokens), stats.decode_seconds),
            },
            **statistics([result]),
        }


def _timings(name: str, tokens: int, seconds: float) -> Json:
    rate = tokens / seconds if seconds else 0.0
    return {f"{name}_n": tokens, f"{name}_ms": 1000 * seconds, f"{name}_per_second": rate}
