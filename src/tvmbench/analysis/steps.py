"""Detects the commits at which a series changes its level."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from asv.step_detect import detect_steps

from tvmbench.model.saved import Series, Step

MIN_STEP = {"time": 1.05, "compile_time": 1.25}
"""The smallest step in an unpaired time. In paired times and in metrics, any change is a step."""
# A step must exceed this many standard errors: a history has hundreds of series, and times have
# heavy tails.
_MIN_STANDARD_ERRORS = 5
# A series this long gets its own noise estimate. Shorter ones use the machine's pooled estimate.
_MIN_LONG_SERIES_LENGTH = 12
# Noise estimates are clamped: among few points, a real step would look like noise, and two points
# that agree by chance would look noise-free.
_NOISE_RANGE = 0.02, 0.15
# A jump is |log(b / a)| for consecutive values a and b. This is the 90th percentile of the jumps,
# in standard deviations. The median would underestimate a shared machine's intermittent noise.
_LARGE_JUMP_IN_DEVIATIONS = 2.33


class _Level(NamedTuple):
    first: int
    last: int
    value: float
    point_count: int


def add_steps(history: Sequence[Series]) -> list[Series]:
    """Return the series with their steps detected. All must come from one machine."""
    pooled = {quantity: _estimate_pooled_noise(history, quantity) for quantity in MIN_STEP}
    annotated = []
    for series in history:
        jumps = _list_jumps(series) if series.quantity in pooled else []
        noise = (
            _estimate_noise(jumps)
            if len(jumps) >= _MIN_LONG_SERIES_LENGTH
            else pooled.get(series.quantity, 0)
        )
        annotated.append(replace(series, steps=_find_all_steps(series, noise)))
    return annotated


def compute_min_detectable_step(history: Sequence[Series], commit_count: int) -> float:
    """Return the smallest ratio by which the last commit's time typically counts as a step."""
    return math.exp(
        _compute_min_significant_step(
            "time", _estimate_pooled_noise(history, "time"), max(commit_count - 1, 1), 1
        )
    )


def _compute_min_significant_step(
    quantity: str, noise: float, count_before: int, count_after: int
) -> float:
    """Return the smallest significant step in log(value), given both levels' point counts."""
    error = noise * math.sqrt(1 / count_before + 1 / count_after)
    return max(_MIN_STANDARD_ERRORS * error, math.log(MIN_STEP[quantity]))


def _estimate_pooled_noise(history: Sequence[Series], quantity: str) -> float:
    return _estimate_noise(
        [j for series in history if series.quantity == quantity for j in _list_jumps(series)]
    )


def _list_jumps(series: Series) -> list[float]:
    neighbours = itertools.pairwise(filter(None, series.values))
    return [abs(math.log(b / a)) for a, b in neighbours if not series.is_on_one_scale(a, b)]


def _estimate_noise(jumps: Sequence[float]) -> float:
    """Estimate the standard deviation of log(value) from the jumps between neighbouring points.

    This works because few neighbours have a real step between them.
    """
    deviation = sorted(jumps or [0])[max(len(jumps) - 1, 0) * 9 // 10] / _LARGE_JUMP_IN_DEVIATIONS
    return min(max(deviation, _NOISE_RANGE[0]), _NOISE_RANGE[1])


def _find_levels(series: Series) -> list[_Level]:
    points = [(index, value) for index, value in enumerate(series.values) if value is not None]
    if series.quantity in MIN_STEP and len(points) >= _MIN_LONG_SERIES_LENGTH:
        groups = [points[a:b] for a, b, *_ in detect_steps([value for _, value in points])]
    else:
        groups = [list(group) for _, group in itertools.groupby(points, lambda point: point[1])]
    return [_make_level(series, group[0][0], group[-1][0]) for group in groups]


def _make_level(series: Series, first: int, last: int) -> _Level:
    values = [value for value in series.values[first : last + 1] if value is not None]
    return _Level(first, last, statistics.median(values), len(values))


def _find_all_steps(series: Series, noise: float) -> tuple[Step, ...]:
    """Return every change between paired times, and the other steps that exceed `noise`."""
    paired_steps = list(_find_paired_steps(series))
    unpaired_steps = (
        step
        for step in _find_unpaired_steps(series, noise)
        if not series.is_paired(step)
        and not any(paired.since < step.at and step.since < paired.at for paired in paired_steps)
    )
    return tuple(sorted([*paired_steps, *unpaired_steps], key=lambda step: step.at))


def _find_paired_steps(series: Series) -> Iterator[Step]:
    by_scale: dict[str, list[tuple[int, float]]] = {}
    for index, value in enumerate(series.values):
        if value and value in series.scales:
            by_scale.setdefault(series.scales[value], []).append((index, value))
    for points in by_scale.values():
        last = points[-1][1]
        for (since, before), (index, after) in itertools.pairwise(points):
            if before != after:
                persists = last != before and (last > before) == (after > before)
                yield Step(since, index, before, after, persists)


def _find_unpaired_steps(series: Series, noise: float) -> Iterator[Step]:
    def compute_relative_gap(a: _Level, b: _Level) -> float:
        """Return the gap between two levels, as a multiple of the smallest significant step."""
        if series.quantity not in MIN_STEP:
            return 2 if a.value != b.value else 0
        return abs(math.log(b.value / a.value)) / _compute_min_significant_step(
            series.quantity, noise, a.point_count, b.point_count
        )

    levels = _find_levels(series)
    while gaps := list(itertools.starmap(compute_relative_gap, itertools.pairwise(levels))):
        if gaps[smallest := gaps.index(min(gaps))] > 1:
            break
        levels[smallest : smallest + 2] = [
            _make_level(series, levels[smallest].first, levels[smallest + 1].last)
        ]
    for a, b in itertools.pairwise(levels):
        persists = compute_relative_gap(a, levels[-1]) > 1 and (levels[-1].value > a.value) == (
            b.value > a.value
        )
        yield Step(a.last, b.first, a.value, b.value, persists)
