"""The server's Prometheus metrics."""

from collections import defaultdict
from collections.abc import Iterator

import psutil
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from localspec.decode.result import Chunk, Result
from localspec.server.pool import Served

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = ("0.1", "0.25", "0.5", "1", "2.5", "5", "10", "25", "60", "120", "300", "+Inf")  # seconds
Labels = tuple[tuple[str, str], ...]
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
    "responses": "Responses of the routes that need a model, by status. 499 is a hang-up.",
    "choices": "Choices that ended, by reason.",
    "completion_tokens": "Tokens generated, those of unfinished choices included.",
    "drafter_tokens": "Generated tokens that a drafter had guessed, by drafter.",
    **_FROM_STATS,
}


class Metrics(Collector):
    """The counts of one server. Use it only on the event loop. No label takes its value from a request."""

    def __init__(self, models: list[Served]) -> None:
        self._models = models
        self._counts: dict[str, dict[Labels, float]] = {name: defaultdict(int) for name in _COUNTERS}
        self._within = {model.name: dict.fromkeys(_BUCKETS, 0) for model in models}  # choices, by latency
        self._seconds = dict.fromkeys(self._within, 0.0)
        for model in models:
            for name in ("completion_tokens", *_FROM_STATS):
                self.add(name, 0, model=model.name)

    def add(self, name: str, amount: float = 1, **labels: object) -> None:
        self._counts[name][tuple((key, str(value)) for key, value in labels.items())] += amount

    def chunk(self, model: str, chunk: Chunk) -> None:
        self.add("completion_tokens", len(chunk.token_ids), model=model)
        if chunk.drafter:
            self.add("drafter_tokens", len(chunk.token_ids), model=model, drafter=chunk.drafter)
        if chunk.result:
            self._finished(model, chunk.result)

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for name, text in _COUNTERS.items():
            counter = CounterMetricFamily(f"localspec_{name}", text)
            for labels, count in self._counts[name].items():
                counter.add_sample(f"localspec_{name}_total", dict(labels), count)
            yield counter
        text = "From the tokenised prompt to the last token."
        latency = HistogramMetricFamily("localspec_e2e_latency_seconds", text, labels=["model"])
        for name, within in self._within.items():
            latency.add_metric([name], list(within.items()), self._seconds[name])
        yield latency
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

    def _finished(self, model: str, result: Result) -> None:
        self.add("choices", model=model, reason=result.finish_reason)
        for name in _FROM_STATS:
            self.add(name, getattr(result.stats, name), model=model)
        self._seconds[model] += result.stats.e2e_latency
        for bound in _BUCKETS:
            self._within[model][bound] += result.stats.e2e_latency <= float(bound)
