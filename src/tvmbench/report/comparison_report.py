"""Builds the overview and the per-case details of a comparison."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tvmbench.analysis.grouping import get_time_ratio, index_results
from tvmbench.model.change import MEASURES, Change, Ratio
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.result import CHECKS, Result, Status, Timing
from tvmbench.model.saved import SavedComparison
from tvmbench.model.variant import Variant
from tvmbench.report import comparison_text, headlines, run_report, totals
from tvmbench.report.causes import find_causes
from tvmbench.report.charts import Chart, Point, filter_nonempty
from tvmbench.report.formatting import format_count, format_duration
from tvmbench.report.overview import Column, Overview, Row, compute_magnitude, group_by

_STATUSES = (*comparison_text.CHANGE_LABELS, "known", "same", "skip")


@dataclass(frozen=True)
class Detail:
    """A change, the result on each side, and the variants that have an identical change."""

    change: Change
    base: Result | None
    new: Result | None
    variants: tuple[Variant, ...]

    @property
    def status(self) -> str:
        if label := comparison_text.get_label(self.change):
            return label
        is_known = self.base and self.new and self.base.failed and self.new.failed
        return "known" if is_known else "same" if self.change.compared else "skip"

    @property
    def note(self) -> str:
        """The reason why the variant fails on both sides, was not compared, or was not timed."""
        if self.change.reason:
            return self.change.reason.partition("\n")[0]
        if self.new and self.status in ("known", "failing"):
            failures = (f"{f.check}: {f.known or f.message}" for f in self.new.findings)
            return f"on both sides, fails {'; '.join(failures)}"
        if self.change.same_as:
            return f"the same program as {self.change.same_as}"
        is_untimed = self.status == "same" and not self.time.value
        return "identical machine code, not timed" if is_untimed else ""

    @property
    def measure_lines(self) -> list[str]:
        """A line for the run time, and for each compile cost that has a confidence interval."""
        return [
            comparison_text.format_measure(name, ratio)
            for name, ratio in self.change.measures.items()
            if name == "time" or ratio.low
        ]

    @property
    def time(self) -> Ratio:
        return get_time_ratio(self.change)

    @property
    def magnitude(self) -> float:
        return compute_magnitude(self.time.value) if self.time.changed else 1

    @property
    def metric_rows(self) -> list[list[object]]:
        """The name, base value and new value of each metric that changed."""
        return [
            [name, *((", ".join(v) or "none") if isinstance(v, list) else v for v in values)]
            for name, values in self.change.metrics.items()
        ]

    @property
    def kernel_rows(self) -> list[tuple[str, str, str, str]]:
        """The name, base time, new time and machine code status of each kernel."""
        return [
            (
                kernel.name,
                format_duration(kernel.base_seconds),
                format_duration(kernel.new_seconds),
                "changed" if kernel.code_changed else "identical",
            )
            for kernel in (self.change.explanation.kernels if self.change.explanation else ())
        ]

    def build_sample_charts(self, side_names: Sequence[str]) -> list[Chart]:
        points = [
            Point(name, sample, f"{name}: {format_duration(sample)}", name)
            for name, result in zip(side_names, (self.base, self.new), strict=True)
            for sample in (result.timing.samples if result and result.timing else ())
        ]
        return filter_nonempty(Chart("rows", "Time per call, in every sample", "seconds", points))


def _build_details(comparison: SavedComparison) -> list[Detail]:
    """Return a `Detail` for each variant that was not skipped, with its paired samples as times."""
    results = index_results(comparison)

    def get_result(change: Change, side: int) -> Result | None:
        result, time = results[side].get((change.case, change.variant)), get_time_ratio(change)
        if not time.pairs:
            return result
        result = result or Result(change.case, change.variant, Status.PASS)
        timing = Timing(tuple(pair[side] for pair in time.pairs), 1)
        return replace(result, timing=timing, same_as=change.same_as)

    return [
        Detail(change, get_result(change, 0), get_result(change, 1), (change.variant,))
        for change in comparison.changes
        if change.compared or change.error or change.evidence or not change.reason
    ]


def group_by_case(comparison: SavedComparison) -> dict[str, list[Detail]]:
    return group_by(_build_details(comparison), lambda detail: detail.change.case)


def _rank_by_severity(detail: Detail) -> tuple[int, bool, float]:
    has_new_defect = bool(set(detail.change.newly_failed) & set(CHECKS))
    return _STATUSES.index(detail.status), not has_new_defect, -detail.magnitude


def merge_details(details: Iterable[Detail]) -> list[Detail]:
    """Merge the `details` of one case that have the same text, and sort them by severity."""
    groups = group_by(
        sorted(details, key=_rank_by_severity),
        lambda d: (d.status, *comparison_text.list_details(d.change), *d.measure_lines),
    )
    return [
        replace(group[0], variants=tuple(detail.change.variant for detail in group))
        for group in groups.values()
    ]


def _build_columns(base: str, new: str) -> list[Column]:
    return [
        Column("ratio", "time ratio", "{:.3f}x".format, f"time on {new} divided by time on {base}"),
        Column("low", "at least", "{:.3f}".format, "the lower bound of the ratio's 98% interval"),
        Column("high", "at most", "{:.3f}".format),
        Column("base_seconds", base, format_duration),
        Column("new_seconds", new, format_duration),
        Column("compile_ratio", "compile", "{:.2f}x".format, "the approximate compile time ratio"),
        Column("memory_ratio", "memory", "{:.2f}x".format, "the ratio of peak memory to compile"),
        Column("changed", "what changed"),
    ]


def _build_row(detail: Detail) -> Row:
    change, time = detail.change, detail.time
    costs = comparison_text.list_changed_compile_costs(change)
    changed_names = dict.fromkeys([*change.newly_failed, *change.fixed, *change.metrics, *costs])
    seconds = (result and result.seconds for result in (detail.base, detail.new))
    ratios = (ratio and ratio.value for ratio in map(change.measures.get, MEASURES[1:]))
    values = [time.value, time.low, time.high, *seconds, *ratios, ", ".join(changed_names) or None]
    return Row(change.case, change.variant, detail.status, values, detail.note, detail.magnitude)


def get_side_names(comparison: SavedComparison) -> tuple[str, str]:
    """Return distinct names for the sides: the versions, with the build hash or role if needed."""
    tvms = [run.header["tvm"] for run in (comparison.base, comparison.new)]
    candidates = (
        [str(tvm["version"]) for tvm in tvms],
        [f"{tvm['version']} ({tvm['build_hash'][:8]})" for tvm in tvms],
        [f"{tvms[0]['version']} ({role})" for role in ("base", "new")],
    )
    return next((base, new) for base, new in candidates if base != new)


def _build_ratio_charts(details: Sequence[Detail], base: str, new: str) -> list[Chart]:
    points = [
        Point(
            "",
            time.value,
            f"{detail.change.variant}: {comparison_text.format_interval(time)}",
            str(time.verdict),
            (time.low or time.value, time.high or time.value),
            case=detail.change.case,
        )
        for detail in details
        if (time := detail.time).value and not detail.change.same_as
    ]
    points.sort(key=lambda point: -point.value)
    caption = (
        f"Each timed program's time on {new} divided by its time on {base}, with the 98% "
        "interval. Above 1x is slower."
    )
    return filter_nonempty(Chart("ranked", caption, "ratio", points))


def build_overview(comparison: SavedComparison) -> Overview:
    status = get_exit_status(change.outcome for change in comparison.changes)
    details, causes = _build_details(comparison), find_causes(comparison)
    base, new = get_side_names(comparison)
    return Overview(
        subject=f"TVM {base} to {new}",
        date=comparison.new.header["date"],
        status=status,
        headline=headlines.format_headline(status, comparison, causes),
        counts=comparison_text.format_counts(comparison.changes),
        problems=[],
        notes=run_report.build_anomaly_items(comparison.anomalies),
        statuses=_STATUSES,
        columns=_build_columns(base, new),
        rows=list(map(_build_row, details)),
        caveats=comparison.caveats,
        coverage=list(totals.describe_coverage(comparison)),
        causes=causes,
        advice=headlines.format_advice(status, comparison, causes),
        improvements=[
            f"{format_count(len(cause.cases), 'case')} fixed"
            if cause.label == "fixed"
            else cause.summary.partition(";")[0]
            for cause in causes
            if cause.label in ("fixed", "faster")
        ],
        figures=list(totals.compute_figures(comparison)),
        charts=_build_ratio_charts(details, base, new),
    )
