"""Builds the overview and the per-case details of one machine's history."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tvmbench.analysis.steps import MIN_STEP, compute_min_detectable_step
from tvmbench.model.errors import Exit
from tvmbench.model.saved import History, Series, Step
from tvmbench.model.variant import Variant
from tvmbench.report import formatting
from tvmbench.report.charts import Chart
from tvmbench.report.formatting import format_count, format_duration, format_factor, round_for_chart
from tvmbench.report.overview import (
    Column,
    Figure,
    Item,
    Overview,
    Row,
    compute_magnitude,
    group_by,
)

_COLUMNS = (
    Column("seconds", "latest time", format_duration),
    Column("ratio", "latest / first", format_factor),
    Column("kernels", "kernels", "{:g}".format),
    Column("copy_kernels", "copies", "{:g}".format, "kernels that only copy data"),
    Column("steps", "steps", description="the number of commits at which a value changed"),
    Column("last_step", "last step"),
)
STATUSES = ("regression", "slower", "recovered", "fixed", "faster", "changed", "same")
# The statuses of an increase and of a decrease. A step in any other quantity is "changed".
_STEP_STATUSES = {
    "failed_checks": ("regression", "fixed"),
    "copy_kernels": ("regression", "fixed"),
    "time": ("slower", "faster"),
}
_MICROSECONDS_PER_SECOND = 1e6


def get_step_status(series: Series, step: Step) -> str:
    if series.quantity not in _STEP_STATUSES:
        return "changed"
    increase, decrease = (
        _STEP_STATUSES[series.quantity] if step.is_persistent else ("recovered", "changed")
    )
    return increase if step.after > step.before else decrease


def _compute_ratio(series: Series, step: Step) -> float:
    return (series.values[step.at] or step.after) / (series.values[step.since] or step.before)


def describe_step(series: Series, step: Step) -> str:
    """Describe `step` by the values at the commits before and after it."""
    if series.quantity not in MIN_STEP:
        return f"{series.quantity} {step.before:.12g} -> {step.after:.12g}"
    times = " -> ".join(format_duration(series.values[index]) for index in (step.since, step.at))
    return f"{series.quantity} {times} ({format_factor(_compute_ratio(series, step))})"


def _describe_steps(steps: Sequence[tuple[Series, Step]]) -> str:
    """Describe the `steps` of several variants in one quantity, and say if they differ."""
    descriptions = {describe_step(series, step) for series, step in steps}
    if len(descriptions) == 1:
        return descriptions.pop()
    if (quantity := steps[0][0].quantity) not in MIN_STEP:
        return f"{describe_step(*steps[0])} in the first variant"
    ratios = [_compute_ratio(series, step) for series, step in steps]
    return f"{quantity} {formatting.format_range(ratios, format_factor)}, by variant,"


def format_confirmation_command(history: History, series: Series, step: Step) -> str:
    """Return the command that confirms and explains `step`."""
    commits = (history.commits[index] for index in (step.since, step.at))
    revisions = [commit.argument or commit.name for commit in commits]
    program, subcommand, *options = history.confirmation
    if program == "tvmbench":
        options += filter(None, [history.case_files.get(series.case)])
        options += formatting.get_selection_options(series.case, series.variant)
    return shlex.join([program, subcommand, *revisions, *options])


def group_by_case(history: History) -> dict[str, dict[Variant, list[Series]]]:
    cases = group_by(history.series, lambda series: series.case)
    return {case: group_by(group, lambda series: series.variant) for case, group in cases.items()}


def _rank_by_severity(series: Series, step: Step) -> tuple[int, float]:
    magnitude = compute_magnitude(step.after / step.before) if series.quantity == "time" else 1
    return STATUSES.index(get_step_status(series, step)), -magnitude


def list_steps(group: Iterable[Series]) -> list[tuple[Series, Step]]:
    """List the steps of the series in `group`, by status and then by decreasing magnitude."""
    steps = ((series, step) for series in group for step in series.steps)
    return sorted(steps, key=lambda pair: _rank_by_severity(*pair))


def get_worst_status(group: Iterable[Series]) -> str:
    return next((get_step_status(series, step) for series, step in list_steps(group)), "same")


def _build_chart(series: Series) -> Chart:
    is_time = series.quantity in MIN_STEP
    scale = _MICROSECONDS_PER_SECOND if is_time else 1  # microseconds need fewer digits in JSON
    data = {
        "values": [round_for_chart(v * scale) if v and is_time else v for v in series.values],
        "scale": scale,
        "steps": [step.at for step in series.steps],
        "unpaired": series.unpaired if is_time else [],
    }
    return Chart("history", series.quantity, "seconds" if is_time else "count", history_data=data)


def build_charts(group: Iterable[Series]) -> list[Chart]:
    """Return a chart of one variant's time, and of each other quantity that has a step."""
    charted = (series for series in group if series.quantity == "time" or series.steps)
    return list(map(_build_chart, sorted(charted, key=lambda s: s.quantity, reverse=True)))


def _compute_mean_ratios(group: Sequence[Series]) -> list[float]:
    """Return for each commit the geometric mean, over `group`, of latest value / first value."""
    values = np.array([series.values for series in group], float)
    if not values.size:
        return []
    is_measured = values > 0
    latest = np.maximum.accumulate(np.where(is_measured, np.arange(values.shape[1]), 0), axis=1)
    rows = np.arange(len(values))[:, None]
    logs = np.log(values[rows, latest] / values[rows, is_measured.argmax(axis=1)[:, None]])
    return list(map(round_for_chart, np.exp(np.nan_to_num(logs).mean(axis=0))))


def _summarize_times(history: History) -> Iterator[tuple[Figure, Chart]]:
    """Yield the latest mean ratio and its chart, for run time and for compile time."""
    for quantity, name in (("time", "run time"), ("compile_time", "compile time")):
        group = [series for series in history.series if series.quantity == quantity]
        if len(ratios := _compute_mean_ratios(group)) > 1:
            steps = Counter(step.at for series in group for step in series.steps)
            notes = {index: f"a step in {format_count(n, 'variant')}" for index, n in steps.items()}
            data = {"values": ratios, "steps": sorted(steps), "notes": notes}
            caption = f"Geometric mean of {name}, relative to the first. Diamonds mark steps."
            status = "same" if not steps else "slower" if ratios[-1] > 1 else "faster"
            figure = Figure(formatting.format_ratio(ratios[-1]), f"{name}, latest / first", status)
            yield figure, Chart("history", caption, "ratio", history_data=data)


def _build_row(history: History, group: Sequence[Series]) -> Row:
    """Return the row for `group`, which holds the series of one variant of one case."""
    measured = {series.quantity: [v for v in series.values if v is not None] for series in group}
    latest = {quantity: values[-1] for quantity, values in measured.items() if values}
    times, step_indices = measured.get("time", []), {step.at for _, step in list_steps(group)}
    ratio = times[-1] / times[0] if len(times) > 1 else None
    cells = [
        latest.get("time"),
        ratio,
        latest.get("kernels"),
        latest.get("copy_kernels"),
        len(step_indices),
        history.commits[max(step_indices)].name if step_indices else None,
    ]
    status, magnitude = get_worst_status(group), compute_magnitude(ratio)
    return Row(group[0].case, group[0].variant, status, cells, magnitude=magnitude)


def list_items(history: History, statuses: Sequence[str]) -> list[Item]:
    """List the steps that have one of `statuses`, most severe first, with variants merged."""
    groups = group_by(
        list_steps(history.series),
        lambda pair: (get_step_status(*pair), pair[0].case, pair[0].quantity, pair[1].at),
    )
    return [
        Item(
            status,
            case,
            f"{_describe_steps(steps)} at {history.commits[index].name}",
            tuple(series.variant for series, _ in steps),
        )
        for (status, case, _, index), steps in groups.items()
        if status in statuses
    ]


def _get_verdict(history: History, case_counts: Counter[str]) -> tuple[Exit, str]:
    """Return the exit status and the headline. `case_counts` has the number of cases by status."""
    if count := case_counts["regression"]:
        return Exit.FAILED, f"{format_count(count, 'case')} regressed"
    if count := case_counts["slower"]:
        slowdowns = (p for p in list_steps(history.series) if get_step_status(*p) == "slower")
        if all(series.is_paired(step) for series, step in slowdowns):
            return Exit.FAILED, f"{format_count(count, 'case')} slowed down"
        return Exit.INCONCLUSIVE, f"{format_count(count, 'case')} may have slowed down"
    if len(history.commits) == 1:
        return Exit.INCONCLUSIVE, "Only one commit has been measured"
    return Exit.OK, "No regression"


def _list_caveats(history: History) -> Iterator[str]:
    if unpaired := {i for s in history.series if s.quantity == "time" for i in s.unpaired}:
        min_factor = format_factor(
            compute_min_detectable_step(history.series, len(history.commits))
        )
        yield (
            f"The times at {format_count(len(unpaired), 'commit')} are unpaired, and are drawn "
            f"hollow. Their noise can hide a slowdown of less than about {min_factor}. "
            "Use tvmbench compare to confirm or rule out a step."
        )


def build_overview(history: History) -> Overview:
    problems, notes = list_items(history, STATUSES[:2]), list_items(history, STATUSES[2:])
    case_counts = Counter(status for status, _ in {(i.status, i.case) for i in problems + notes})
    status, headline = _get_verdict(history, case_counts)
    cases, summaries = group_by_case(history), list(_summarize_times(history))
    commit_range = " to ".join(dict.fromkeys(history.commits[index].name for index in (0, -1)))
    return Overview(
        subject=f"History of {history.project}, {commit_range}, on {history.machine['machine']}",
        date="",
        status=status,
        headline=headline,
        counts=f"{format_count(len(cases), 'case')}, "
        f"{format_count(len(history.commits), 'commit')}",
        problems=problems,
        notes=notes,
        statuses=STATUSES,
        columns=_COLUMNS,
        rows=[_build_row(history, g) for variants in cases.values() for g in variants.values()],
        caveats=list(_list_caveats(history)),
        improvements=[
            f"{format_count(case_counts[label], 'case')} {label}"
            for label in ("fixed", "faster")
            if case_counts[label]
        ],
        figures=[figure for figure, _ in summaries],
        charts=[chart for _, chart in summaries],
    )
