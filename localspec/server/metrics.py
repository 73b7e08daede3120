"""The server's Prometheus metrics."""

from collections.abc import Iterator
from typing import Any

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from localspec.decode.result import Chunk
from localspec.server.pool import Served

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)  # seconds
_FROM_STATS = {
    "prompt_tokens": "Prompt tokens of finished choices.",
    "cached_tokens": "Prompt tokens that were reused from an earlier request.",
    "spec_verify_ct": "Target passes after the first token, for each finished choice that was in them.",
    "spec_draft_token_num": "Drafted tokens that the target scored, in finished choices.",
    "spec_accept_token_num": "Drafted tokens that were accepted, in finished choices.",
    "prefill_seconds": "Work up to the first token.",
    "decode_seconds": "Work from the first token to the last.",
}
_COUNTERS = {  # the help, and then the labels
    "responses": ("Responses of the routes that need a model, by status. 499 is a hang-up.", "status"),
    "choices": ("Choices that ended, by reason.", "model", "reason"),
    "completion_tokens": ("Tokens generated, those of unfinished choices included.", "model"),
    "drafter_tokens": ("Generated tokens that a drafter had guessed, by drafter.", "model", "drafter"),
    **{name: (text, "model") for name, text in _FROM_STATS.items()},
}


class Metrics(Collector):
    """The counts of one server. No label takes its value from a request."""

    def __init__(self, models: list[Served]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._models, self._registry = models, CollectorRegistry()
        self._registry.register(self)
        own: dict[str, Any] = {"namespace": "localspec", "registry": self._registry}
        self._counters = {name: Counter(name, text, by, **own) for name, (text, *by) in _COUNTERS.items()}
        text = "From the tokenised prompt to the last token."
        self._latency = Histogram("e2e_latency_seconds", text, ["model"], buckets=_BUCKETS, **own)
        for model in models:
            for each in (
                self._latency,
                *map(self._counters.__getitem__, ("completion_tokens", *_FROM_STATS)),
            ):
                each.labels(model.name)

    def add(self, name: str, amount: float = 1, **labels: object) -> None:
        self._counters[name].labels(**labels).inc(amount)

    def chunk(self, model: str, chunk: Chunk) -> None:
        self.add("completion_tokens", len(chunk.token_ids), model=model)
        if chunk.drafter:
            self.add("drafter_tokens", len(chunk.token_ids), model=model, drafter=chunk.drafter)
        if result := chunk.result:
            self.add("choices", model=model, reason=result.finish_reason)
            self._latency.labels(model).observe(result.stats.e2e_latency)
            for name in _FROM_STATS:
                self.add(name, getattr(result.stats, name), model=model)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        models, gauge, total = self._models, GaugeMetricFamily, CounterMetricFamily
        for name, kind, text, values in (
            ("requests_running", gauge, "Choices that share the passes.", [m.running for m in models]),
            ("requests_waiting", gauge, "Choices in the queue.", [m.admitted - m.running for m in models]),
            ("model_loaded", gauge, "1 while the model is loaded.", [int(bool(m.runner)) for m in models]),
            ("model_loads", total, "Times that the model was loaded.", [m.loads for m in models]),
        ):
            family = kind(f"localspec_{name}", text, labels=["model"])
            for model, value in zip(models, values, strict=True):
                family.add_metric([model.name], value)
            yield family
        yield gauge("process_resident_memory_bytes", "Resident memory.", psutil.Process().memory_info().rss)
