"""Computes a run's speed-ups from fusion, threads and schedules, and over the peer libraries.

They are grouped by family, which is the part of a case id before the slash.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tvmbench.model.result import Result
from tvmbench.model.saved import SavedRun
from tvmbench.model.variant import Fusion, Schedule, Variant
from tvmbench.report.charts import Chart, Point, filter_nonempty, format_threads
from tvmbench.report.formatting import format_factor
from tvmbench.report.overview import group_by

FUSION, THREADS, SCHEDULES, _PEERS, _ROOFLINE = (
    "fusion",
    "threads",
    "schedules",
    "peers",
    "roofline",
)
_CAPTIONS = {
    FUSION: "Fusion: speed-up of fusion on over fusion off",
    THREADS: "Threads: speed-up over one thread, for parallel programs",
    SCHEDULES: "Schedules: speed-up over stock, which is TVM with no schedule added",
    _PEERS: "Peers: speed-up over the faster of ONNX Runtime and PyTorch",
    _ROOFLINE: "Roofline: TVM's speed, where 1x is the limit of memory and arithmetic throughput",
}


def get_family(case: str) -> str:
    return case.partition("/")[0]


def _list_baselines(variant: Variant) -> Iterator[tuple[str, str, Variant]]:
    """Yield the kind, the series name and the baseline of each speed-up of `variant`."""
    if variant.fusion is not Fusion.ON:
        return
    if variant != variant.baseline:
        yield THREADS, f"{variant.schedule}, {format_threads(variant)}", variant.baseline
        return
    if variant.schedule is not Schedule.DLIGHT:
        yield FUSION, str(variant.schedule), replace(variant, fusion=Fusion.OFF)
    if variant.schedule is not Schedule.STOCK:
        yield SCHEDULES, str(variant.schedule), replace(variant, schedule=Schedule.STOCK)


def compute_speedups(results: Sequence[Result]) -> dict[str, list[Point]]:
    """Map each kind of speed-up to its points. Identical programs get an unfilled marker."""
    timed = {(result.case, result.variant): result for result in results if result.seconds}
    points: dict[str, list[Point]] = {FUSION: [], THREADS: [], SCHEDULES: []}
    for (case, variant), result in timed.items():
        for kind, series, baseline_variant in _list_baselines(variant):
            if not (baseline := timed.get((case, baseline_variant))):
                continue
            speedup = (baseline.seconds or 0) / (result.seconds or 1)
            is_same = baseline.program == result.program
            text = f"{series}: {'the same program' if is_same else format_factor(speedup)}"
            if not (is_same and kind == THREADS):
                points[kind].append(
                    Point(get_family(case), speedup, text, series, None, is_same, case)
                )
    return points


def compute_row_means(points: Iterable[Point]) -> dict[str, float]:
    """Return the geometric mean of the `points` in each chart row."""
    rows = group_by(points, lambda point: point.row)
    return {row: statistics.geometric_mean(p.value for p in group) for row, group in rows.items()}


def build_charts(run: SavedRun) -> list[Chart]:
    points: dict[str, list[Point]] = {**compute_speedups(run.results), _PEERS: [], _ROOFLINE: []}
    for times in run.peer_times:
        family, series = get_family(times.case), format_threads(times.variant)
        if speedup := times.speedup:
            text = f"{series}: {format_factor(speedup)}"
            points[_PEERS].append(Point(family, speedup, text, series, case=times.case))
        if times.roofline:
            fraction = times.roofline.seconds / times.seconds
            text = f"{series}: {fraction:.0%} of the roofline"
            points[_ROOFLINE].append(Point(family, fraction, text, series, case=times.case))
    return filter_nonempty(*(Chart("rows", _CAPTIONS[k], "ratio", points[k]) for k in points))
