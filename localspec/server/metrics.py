"""Counts, in Prometheus's text format."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import psutil

from localspec.decode.result import Chunk, Result
from localspec.server.pool import Served

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, math.inf)
_FROM_STATS = {
    "prompt_tokens": "Prompt tokens of finished choices.",
    "cached_tokens": "Prompt tokens that were reused from an earlier request.",
    "spec_verify_ct": "Target passes after the first token, for each finished choice that was in them.",
    "spec_draft_token_num": "Drafted tokens that the target scored, in finished choices.",
    "spec_accept_token_num": "Drafted tokens that were accepted, in finished choices.",
    "prefill_seconds": "Work up to the first token.",
    "decode_seconds": "Work from the first token to the last.",
}
_COUNTERS = {
    "responses": "Responses of the completion routes, by status. 499 is a hang-up.",
    "choices": "Choices that ended, by reason.",
    "completion_tokens": "Tokens generated, those of unfinished choices included.",
    "drafter_tokens": "Generated tokens that a drafter had guessed, by drafter.",
    **_FROM_STATS,
}


class Metrics:
    """Used only on the event loop. No label takes its value from a request."""

    def __init__(self, models: list[Served]) -> None:
        self._models = models
        self._counts: dict[str, dict[str, float]] = {name: defaultdict(int) for name in _COUNTERS}
        self._latency: dict[str, float] = defaultdict(int)
        for model in models:
            for name in ("completion_tokens", *_FROM_STATS):
                self.add(name, 0, model=model.name)
            self._observe(model.name, 0, count=0)

    def add(self, name: str, amount: float = 1, **labels: object) -> None:
        self._counts[name][_labels(**labels)] += amount

    def chunk(self, model: str, chunk: Chunk) -> None:
        self.add("completion_tokens", len(chunk.token_ids), model=model)
        if chunk.drafter:
            self.add("drafter_tokens", len(chunk.token_ids), model=model, drafter=chunk.drafter)
        if chunk.result:
            self._finished(model, chunk.result)

    def render(self) -> str:
        return "".join(f"{line}\n" for line in self._lines())

    def _finished(self, model: str, result: Result) -> None:
        self.add("choices", model=model, reason=result.finish_reason)
        for name in _FROM_STATS:
            self.add(name, getattr(result.stats, name), model=model)
        self._observe(model, result.stats.e2e_latency)

    def _observe(self, model: str, seconds: float, count: int = 1) -> None:
        for bound in _BUCKETS:
            labels = _labels(model=model, le="+Inf" if bound == math.inf else bound)
            self._latency[f"_bucket{labels}"] += count * (seconds <= bound)
        self._latency[f"_sum{_labels(model=model)}"] += seconds
        self._latency[f"_count{_labels(model=model)}"] += count

    def _lines(self) -> Iterator[str]:
        for name, text in _COUNTERS.items():
            yield from _family(f"localspec_{name}_total", "counter", text, self._counts[name].items())
        text = "From the tokenised prompt to the last token."
        yield from _family("localspec_e2e_latency_seconds", "histogram", text, self._latency.items())
        labels, models = [_labels(model=model.name) for model in self._models], self._models
        for name, kind, text, values in (
            ("requests_running", "gauge", "Choices that share the passes.", [m.running for m in models]),
            ("requests_waiting", "gauge", "Choices in the queue.", [m.admitted - m.running for m in models]),
            ("model_loaded", "gauge", "1 while the model is loaded.", [int(bool(m.runner)) for m in models]),
            ("model_loads_total", "counter", "Times that the model was loaded.", [m.loads for m in models]),
        ):
            yield from _family(f"localspec_{name}", kind, text, zip(labels, values, strict=True))
        resident = psutil.Process().memory_info().rss
        yield from _family("process_resident_memory_bytes", "gauge", "Resident memory.", [("", resident)])


def _family(name: str, kind: str, text: str, samples: Iterable[tuple[str, float]]) -> list[str]:
    return [f"# HELP {name} {text}", f"# TYPE {name} {kind}", *(f"{name}{k} {value}" for k, value in samples)]


def _labels(**labels: object) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    return "{" + ",".join(f'{name}="{str(value).translate(escapes)}"' for name, value in labels.items()) + "}"
