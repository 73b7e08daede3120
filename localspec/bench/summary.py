"""Turns a benchmark's records into one row for each mode and workload, and one overall."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from localspec.bench.compare import Record
from localspec.bench.workloads import OVERALL


@dataclass(frozen=True)
class Row:
    """A figure is None where it cannot be known, such as a speed when every reply was one token."""

    mode: str
    workload: str
    tokens_per_second: float | None
    speedup: float | None  # over the baseline, the first mode
    speedup_low: float | None  # of the repeats
    speedup_high: float | None
    first_token_seconds: float
    accept_rate: float | None
    tokens_per_pass: float | None
    identical: int | None  # replies whose tokens, and logits where known, equal the same engine's plain ones
    replies: int
    whole_speedup: float | None = None  # over the baseline, with the prompt's time, in runs that read it


def summarise(records: Sequence[Record], plain_of: Mapping[str, str | None]) -> list[Row]:
    """`plain_of` names the modes, baseline first, and the mode that each should equal.

    A speed is decoded tokens over decoding time. Overall figures are geometric means of the workloads'.
    """
    workloads = list(dict.fromkeys(record.workload for record in records))
    repeats = sorted({record.repeat for record in records})
    baseline = next(iter(plain_of))

    def speed(mode: str, among: Sequence[str], repeat: int | None = None) -> float | None:
        speeds = []
        for workload in among:
            chosen = [
                r.sample
                for r in records
                if (r.mode, r.workload) == (mode, workload) and repeat in (None, r.repeat)
            ]
            if tokens := sum(sample.length - 1 for sample in chosen):
                speeds.append(tokens / sum(sample.decode_seconds for sample in chosen))
        return statistics.geometric_mean(speeds) if speeds else None

    def speedup(mode: str, among: Sequence[str], repeat: int | None = None) -> float | None:
        pairs = ((speed(mode, [one], repeat), speed(baseline, [one], repeat)) for one in among)
        return _mean_ratio(pairs)

    def whole_speed(mode: str, workload: str) -> float | None:
        cold = [r.sample for r in records if (r.mode, r.workload, r.cold) == (mode, workload, True)]
        seconds = sum(sample.first_token_seconds + sample.decode_seconds for sample in cold)
        return sum(sample.length for sample in cold) / seconds if seconds else None

    def whole_speedup(mode: str, among: Sequence[str]) -> float | None:
        return _mean_ratio((whole_speed(mode, one), whole_speed(baseline, one)) for one in among)

    def row(mode: str, label: str, among: Sequence[str]) -> Row:
        chosen = [record for record in records if record.mode == mode and record.workload in among]
        samples = [record.sample for record in chosen]
        each = [ratio for repeat in repeats if (ratio := speedup(mode, among, repeat))]
        drafted, passes = sum(s.drafted or 0 for s in samples), sum(s.passes or 0 for s in samples)
        return Row(
            mode,
            label,
            speed(mode, among),
            speedup(mode, among),
            min(each, default=None),
            max(each, default=None),
            statistics.fmean(record.sample.first_token_seconds for record in chosen if record.cold),
            sum(s.accepted or 0 for s in samples) / drafted if drafted else None,
            sum(s.length - 1 for s in samples) / passes if passes else None,
            _identical(chosen, [record for record in records if record.mode == plain_of[mode]]),
            len(chosen),
            whole_speedup(mode, among),
        )

    groups = [*((workload, [workload]) for workload in workloads), (OVERALL, workloads)]
    return [row(mode, label, among) for label, among in groups for mode in plain_of]


def _mean_ratio(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    ratios = [own / base for own, base in pairs if own and base]
    return statistics.geometric_mean(ratios) if ratios else None


def _identical(records: Sequence[Record], plain: Sequence[Record]) -> int | None:
    expected = {(r.prompt, r.turn, r.repeat): (r.sample.tokens, r.sample.digest) for r in plain}
    if not expected:
        return None
    return sum(expected[r.prompt, r.turn, r.repeat] == (r.sample.tokens, r.sample.digest) for r in records)
