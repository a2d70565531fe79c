"""Aggregates a comparison: its geometric means, and what it did and did not measure."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from tvmbench.analysis.grouping import get_time_ratio
from tvmbench.analysis.runtime_costs import PROBES
from tvmbench.model.change import Change, Verdict
from tvmbench.model.saved import SavedComparison
from tvmbench.report.formatting import format_count, format_ratio
from tvmbench.report.overview import Figure, group_by

# A mean run time ratio that is closer to 1 than this is shown as "same".
_MIN_MEAN_CHANGE = 0.01


def _get_effective_ratio(change: Change) -> float | None:
    """Return the time ratio of `change`, or 1 for identical code with no sign of a change."""
    time = get_time_ratio(change)
    return time.value if change.code_changed or time.changed or change.is_timing_unresolved else 1


def _list_distinct_programs(comparison: SavedComparison) -> list[Change]:
    return [change for change in comparison.changes if change.compared and not change.same_as]


def compute_figures(comparison: SavedComparison) -> Iterator[Figure]:
    """Yield the geometric means of new / base. All cases have equal weight in the run time."""
    programs = _list_distinct_programs(comparison)
    is_timed = comparison.probes or any(get_time_ratio(change).value for change in programs)
    cases = group_by(filter(_get_effective_ratio, programs), lambda change: change.case).values()
    if is_timed and cases:
        mean = geometric_mean(
            geometric_mean(filter(None, map(_get_effective_ratio, changes))) for changes in cases
        )
        status = "same" if abs(mean - 1) < _MIN_MEAN_CHANGE else "slower" if mean > 1 else "faster"
        yield Figure(format_ratio(mean), "run time", status)
    if costs := comparison.compile_change:
        for label, ratio in (("compile time", costs.time), ("memory to compile", costs.memory)):
            suffix = " (inconclusive)" if ratio.verdict is Verdict.INCONCLUSIVE else ""
            yield Figure(format_ratio(ratio.value or 1), label + suffix, ratio.verdict)


def _list_unmeasured(comparison: SavedComparison, programs: Sequence[Change]) -> Iterator[str]:
    skip_reasons = Counter(
        (change.reason or "neither side can run them").removeprefix("base: ")
        for change in comparison.changes
        if not (change.compared or change.error)
    )
    for reason, count in skip_reasons.items():
        yield f"{format_count(count, 'variant')}, because {reason}"
    times = [change.measures["time"] for change in programs if "time" in change.measures]
    if inconclusive_count := sum(time.verdict is Verdict.INCONCLUSIVE for time in times):
        yield f"the time of {format_count(inconclusive_count, 'program')}, which was inconclusive"
    if not (times or comparison.probes):
        yield "run time"
    for probe in comparison.probes:
        if probe.ratio.verdict is Verdict.INCONCLUSIVE and probe.name in PROBES:
            yield f"the runtime's cost per {PROBES[probe.name].unit}, which was inconclusive"


def describe_coverage(comparison: SavedComparison) -> Iterator[str]:
    """Yield sentences on the settings, the programs that were compared, and the omissions."""
    for name in ("pipeline", "target"):
        base, new = (run.header["settings"].get(name) for run in (comparison.base, comparison.new))
        if base != new:
            yield f"The {name} was {base or 'the default'}, and is now {new or 'the default'}."
        elif new:
            yield f"Compiled with your {name}: {new}."
    programs = _list_distinct_programs(comparison)
    identical_count = sum(
        not (c.code_changed or c.newly_failed or c.fixed or "code_hash" in c.missing_metrics)
        for c in programs
    )
    cases = format_count(len({change.case for change in programs}), "case")
    timed = format_count(sum(bool(get_time_ratio(c).value) for c in programs), "program")
    if comparison.probes:
        timed += f" and {format_count(len(comparison.probes), 'runtime probe')}"
    yield (
        f"Machine code is identical in {identical_count:,} of "
        f"{format_count(len(programs), 'program')} ({cases}). Timed: {timed}."
    )
    if unmeasured := "; ".join(_list_unmeasured(comparison, programs)):
        yield f"Not measured: {unmeasured}."
