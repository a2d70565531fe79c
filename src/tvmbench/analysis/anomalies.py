"""Finds variants that fusion, a schedule or more threads failed to speed up, within one TVM."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tvmbench.model.result import Result
from tvmbench.model.variant import Fusion, Schedule, Target, Variant

_SLOWDOWN_THRESHOLD = 1.1
_NO_SPEEDUP_THRESHOLD = 0.95
# Fusion may recompute values to save memory traffic. It is reported only above both thresholds.
_MIN_REDUNDANT_FACTOR, _MIN_REDUNDANT_OPERATIONS = 2, 10_000


@dataclass(frozen=True)
class AnomalyCandidate:
    """An unconfirmed anomaly: `variant` appears too slow relative to `baseline`."""

    variant: Variant
    baseline: Variant
    message: str
    threshold: float
    """The anomaly is confirmed if the time of `variant` over that of `baseline` exceeds this."""


def _list_candidates(variant: Variant) -> Iterator[AnomalyCandidate]:
    if variant != variant.baseline:
        if variant.target is Target.CUDA:
            return
        fewer_threads = replace(variant, threads=variant.threads // 2)
        yield AnomalyCandidate(
            variant, fewer_threads, "more threads don't help", _NO_SPEEDUP_THRESHOLD
        )
        return
    if variant.fusion is Fusion.ON:
        unfused = replace(variant, fusion=Fusion.OFF)
        yield AnomalyCandidate(
            variant, unfused, "fused is slower than unfused", _SLOWDOWN_THRESHOLD
        )
    if variant.schedule is not Schedule.STOCK:
        stock = replace(variant, schedule=Schedule.STOCK)
        yield AnomalyCandidate(
            variant, stock, f"{variant.schedule} is slower than no schedule", _SLOWDOWN_THRESHOLD
        )


def find_anomaly_candidates(
    timed: Mapping[Variant, tuple[str | None, float]],
) -> Iterator[AnomalyCandidate]:
    """Yield the anomalies that the variants' times suggest, once for each pair of programs.

    `timed` maps each variant to its `Result.program` and its seconds per call.
    """
    seen = set()
    for variant, (program, seconds) in timed.items():
        for candidate in _list_candidates(variant):
            other, other_seconds = timed.get(candidate.baseline, (program, seconds))
            is_new = other != program and (program, other) not in seen
            if is_new and seconds / other_seconds > candidate.threshold:
                seen.add((program, other))
                yield candidate


def find_redundant_arithmetic(results: Iterable[Result]) -> Iterator[tuple[Result, int, int]]:
    """Yield each fused result that has far more arithmetic operations than the unfused variant.

    Each is yielded with the fused and the unfused operation count.
    """
    counted = {(r.case, r.variant): r for r in results if "arithmetic_ops" in r.metrics}
    for (case, variant), result in counted.items():
        unfused = counted.get((case, replace(variant, fusion=Fusion.OFF)))
        if unfused and variant == variant.baseline:
            fused_count, unfused_count = (
                side.metrics["arithmetic_ops"] for side in (result, unfused)
            )
            if fused_count >= max(
                _MIN_REDUNDANT_FACTOR * unfused_count, unfused_count + _MIN_REDUNDANT_OPERATIONS
            ):
                yield result, fused_count, unfused_count
