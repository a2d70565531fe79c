"""Defines the chart data that `charts.js` renders."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmbench.model.result import Result
from tvmbench.model.variant import Target, Variant
from tvmbench.report.formatting import format_duration, format_factor, round_for_chart


@dataclass(frozen=True)
class Point:
    row: str
    value: float
    text: str
    """The description that is shown when the point is selected."""
    series: str = ""
    interval: tuple[float, float] | None = None
    is_hollow: bool = False
    case: str | None = None
    """The case that the description links to."""

    def to_json(self) -> list[Any]:
        numbers = map(round_for_chart, (self.value, *(self.interval or (self.value,) * 2)))
        return [self.row, self.series, self.text, int(self.is_hollow), self.case, *numbers]


@dataclass(frozen=True)
class Chart:
    kind: str
    """A key of `CHART_BUILDERS` in `charts.js`: `rows`, `ranked` or `history`."""
    caption: str
    unit: str
    """`seconds`, `ratio` or `count`."""
    points: Sequence[Point] = ()
    history_data: dict[str, Any] = field(default_factory=dict)
    """The arguments of a `history` chart, which does not use `points`."""

    def to_json(self) -> dict[str, Any]:
        return {
            "unit": self.unit,
            "points": [p.to_json() for p in self.points],
            **self.history_data,
        }


def filter_nonempty(*charts: Chart) -> list[Chart]:
    return [chart for chart in charts if chart.points]


def format_build(variant: Variant) -> str:
    prefix = "CUDA, " if variant.target is Target.CUDA else ""
    return f"{prefix}fusion {variant.fusion}, {variant.schedule}"


def format_threads(variant: Variant) -> str:
    return str(variant).rpartition(", ")[2]


def make_time_point(
    row: str, series: str, samples: Sequence[float], is_hollow: bool = False
) -> Point:
    """Return a point at the median of `samples`, whose interval spans the middle 80% of them."""
    ranked, median = sorted(samples), statistics.median(samples)
    low, high = ranked[len(ranked) // 10], ranked[-1 - len(ranked) // 10]
    label = ", ".join(filter(None, [row, series]))
    text = f"{label}: {format_duration(median)} ({format_duration(low)} to {format_duration(high)})"
    return Point(row, median, text, series, (low, high), is_hollow)


def build_time_charts(results: Iterable[Result]) -> list[Chart]:
    """Return charts of one case's time in each variant, and of its speed-up from threads."""
    timed = {result.variant: result for result in results if result.timing}
    times, speedups = [], []
    for variant, result in timed.items():
        row, series = format_build(variant), format_threads(variant)
        assert result.timing
        times.append(make_time_point(row, series, result.timing.samples, bool(result.same_as)))
        if variant != variant.baseline and (baseline := timed.get(variant.baseline)):
            speedup = (baseline.seconds or 0) / (result.seconds or 1)
            text, is_same = (
                f"{row}, {series}: {format_factor(speedup)}",
                result.program == baseline.program,
            )
            speedups.append(Point(row, speedup, text, series, None, is_same))
    time_caption = (
        "Time per call, and the middle 80% of samples. "
        "A hollow dot reuses the time of a variant with the same program."
    )
    return filter_nonempty(
        Chart("rows", time_caption, "seconds", times),
        Chart("rows", "Speed-up over one thread, or over the default blocks", "ratio", speedups),
    )
