"""Builds the overview and the per-case details of `check` and `run`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tvmbench.analysis.anomalies import find_redundant_arithmetic
from tvmbench.model.change import Anomaly
from tvmbench.model.errors import Exit
from tvmbench.model.outcome import Outcome, get_exit_status
from tvmbench.model.result import CHECKS, Result, Status
from tvmbench.model.saved import SavedRun
from tvmbench.model.variant import Target
from tvmbench.report import families, formatting
from tvmbench.report.comparison_text import describe_anomaly
from tvmbench.report.formatting import format_count, format_duration, format_factor
from tvmbench.report.overview import (
    Column,
    Item,
    Overview,
    Row,
    group_by,
    group_identical_failures,
    merge_items,
)

_COLUMNS = (
    Column("seconds", "time", format_duration, "the median time per call"),
    Column("speedup", "vs stock", format_factor, "the speed-up over fusion on, stock, 1 thread"),
    Column("kernels", "kernels", description="the compiled functions that a call launches"),
    Column("copy_kernels", "copies", description="kernels that only copy data"),
    Column("temp_bytes", "temporary", formatting.format_bytes, "memory for intermediate results"),
    Column("compile_seconds", "compile", format_duration),
)
WORST_FIRST = (
    Status.FAIL,
    Status.ERROR,
    Status.UNVERIFIED,
    Status.KNOWN,
    Status.COMPILED,
    Status.PASS,
)


def group_by_case(results: Iterable[Result]) -> dict[str, list[Result]]:
    """Group the `results` that were not skipped by case."""
    return group_by((r for r in results if r.status is not Status.SKIP), lambda r: r.case)


def build_overview(run: SavedRun) -> Overview:
    results, cases = run.results, group_by_case(run.results)
    status = get_exit_status(result.outcome for result in results)
    problems = [result for result in results if result.outcome not in (Outcome.PASSED, None)]
    failed_cases = {result.case for result in problems if result.status is Status.FAIL}
    anomalies = group_by(run.anomalies, lambda anomaly: (anomaly.case, anomaly.variant))
    is_waived = any(result.waived for result in results)
    headlines = {
        Exit.OK: "No new defects" + (", but values were not checked" if is_waived else ""),
        Exit.FAILED: f"Checks failed in {format_count(len(failed_cases), 'case')}",
        Exit.INCONCLUSIVE: "Can't tell: "
        + ("some checks could not be performed" if problems else "no check was performed"),
    }
    status_counts = formatting.format_status_counts(results)
    return Overview(
        subject=f"TVM {run.header['tvm']['version']}",
        date=run.header["date"],
        status=status,
        headline=headlines[status],
        counts=f"{format_count(len(cases), 'case')}; variants: {status_counts}",
        problems=merge_items(map(_build_problem_item, sorted(problems, key=_rank_by_severity))),
        notes=[
            *build_fixed_items(results),
            *build_inefficiency_items(results),
            *build_anomaly_items(run.anomalies),
        ],
        statuses=list(map(str, WORST_FIRST)),
        columns=_COLUMNS,
        rows=[
            _build_row(result, case_results, anomalies.get((result.case, result.variant), []))
            for case_results in cases.values()
            for result in case_results
        ],
        caveats=[*run.caveats, *formatting.describe_coverage(results)],
        coverage=list(explain_counts(results)),
        charts=families.build_charts(run),
    )


def explain_counts(results: Sequence[Result]) -> Iterator[str]:
    """Yield sentences that explain the known defects, skipped variants and reused times."""
    if known := {result.case for result in results if result.status is Status.KNOWN}:
        cases = format_count(len(known), "case")
        yield f"Known: TVM defects that are recorded in {cases} and do not fail the run."
    skipped = Counter(r.reason for r in results if r.status is Status.SKIP and not r.is_retired)
    for reason, count in skipped.items():
        qualifier = " with more threads" if str(reason).endswith((" core", " cores")) else ""
        yield f"Skipped: {format_count(count, 'variant')}{qualifier}, because {reason}."
    timed = [result for result in results if result.timing]
    if reused := sum(bool(result.same_as) for result in timed):
        yield f"Times reused from a variant with the same program: {reused:,} of {len(timed):,}."


def get_reproduction_options(run: SavedRun, results: Iterable[Result]) -> list[str]:
    """Return the command-line options that reproduce `results`, which belong to `run`."""
    targets = sorted({result.variant.target for result in results})
    target_options = [] if targets == [Target.CPU] else [f"--target={name}" for name in targets]
    return [*run.arguments, *target_options, *(["--peers"] if run.peer_times else [])]


def build_fixed_items(results: Sequence[Result]) -> list[Item]:
    """Return an item for each known defect that no longer fails."""
    return merge_items(
        Item("fixed", result.case, message, (result.variant,))
        for result in results
        for message in result.stale
        if result.status is not Status.FAIL
    )


def build_inefficiency_items(results: Sequence[Result]) -> list[Item]:
    """Return notes on inefficient GPU launches, and on arithmetic that fusion duplicates.

    The launches of a result that already fails `wasteful_launches` are omitted.
    """
    items = [
        Item("note", result.case, f"{kernel.name}, {grid}: {grid.inefficiency}", (result.variant,))
        for result in results
        if "wasteful_launches" not in result.failed
        for kernel in result.launches
        for grid in kernel.grids
        if grid.inefficiency
    ]
    for result, fused_count, unfused_count in find_redundant_arithmetic(results):
        summary = (
            f"the fused program does {format_factor(fused_count / max(unfused_count, 1))} the "
            f"arithmetic of the unfused one: {fused_count:,} operations "
            f"instead of {unfused_count:,}"
        )
        items.append(Item("note", result.case, summary, (result.variant,)))
    return merge_items(items)


def build_anomaly_items(anomalies: Iterable[Anomaly]) -> list[Item]:
    return [
        Item("note", anomaly.case, describe_anomaly(anomaly), (anomaly.variant,))
        for anomaly in sorted(anomalies, key=lambda anomaly: -(anomaly.ratio.value or 0))
    ]


def _rank_by_severity(result: Result) -> tuple[bool, int]:
    """Return a sort key that puts wrong values first, because TVM raises no error for them."""
    failed_checks = {finding.check for finding in result.findings if not finding.known}
    ranks = (rank for rank, check in enumerate(reversed(CHECKS)) if check in failed_checks)
    return result.status is not Status.FAIL, next(ranks, len(CHECKS))


def _build_problem_item(result: Result) -> Item:
    findings = [f"{f.check}: {f.message}" for f in result.findings if not f.known]
    reason = (result.reason or "").splitlines()[:1]
    summary = "; ".join(reason or findings or result.stale) or formatting.format_unverified(result)
    return Item(str(result.status), result.case, summary, (result.variant,))


def _compute_speedup(
    result: Result, case_results: Sequence[Result], anomalies: Sequence[Anomaly]
) -> float | None:
    """Return the speed-up over stock. Prefer an anomaly's paired ratio, which is more precise."""
    programs = {other.variant: other.program for other in case_results}
    stock = programs.get(formatting.get_stock_variant(result.variant))
    ratio = next(
        (a.ratio.value for a in anomalies if stock and programs.get(a.baseline) == stock), None
    )
    return 1 / ratio if ratio else formatting.compute_speedup(result, case_results)


def _build_row(result: Result, case_results: Sequence[Result], anomalies: Sequence[Anomaly]) -> Row:
    values = {
        **result.metrics,
        "seconds": result.seconds,
        "speedup": _compute_speedup(result, case_results, anomalies),
        "compile_seconds": result.compile_seconds,
    }
    notes = [
        f"in paired timing, {format_factor(anomaly.ratio.value or 1)} "
        f"the time of {anomaly.baseline}"
        for anomaly in anomalies
    ]
    if result.failed:
        notes.append(f"fails {', '.join(result.failed)}")
    elif result.same_as:
        notes.append(f"the same program as {result.same_as}")
    cells = [values.get(column.key) for column in _COLUMNS]
    return Row(result.case, result.variant, str(result.status), cells, "; ".join(notes))


def describe_fusion_effect(results: Sequence[Result]) -> str:
    """Describe the speed-up from fusion under each schedule, for the `results` of one case."""
    points = families.compute_speedups(results)[families.FUSION]
    if points and all(point.is_hollow for point in points):
        return "Fusion makes no difference here: the programs with and without it are the same."
    speedups = "; ".join(point.text for point in points)
    return f"Speed-up of fusion on over fusion off: {speedups}." if points else ""


def group_by_findings(results: Iterable[Result]) -> list[list[Result]]:
    """Group the `results` that fail identically, most severe status first."""
    return group_identical_failures(sorted(results, key=lambda r: WORST_FIRST.index(r.status)))


def group_by_kernels(results: Iterable[Result]) -> list[list[Result]]:
    """Group the builds that have the same fusion setting and launch the same kernels.

    Each build is represented by its first result. Fusion off is first, and `tuned` is last.
    """
    builds = group_by((r for r in results if r.launches), lambda r: r.variant.build)
    representatives = sorted(
        (group[0] for group in builds.values()),
        key=lambda r: (
            r.variant.schedule == "tuned",
            ("off", "on", "plain").index(r.variant.fusion),
        ),
    )
    groups = group_by(
        representatives,
        lambda r: (
            r.variant.fusion,
            *((k.name, k.role, k.writes, k.rule, k.grids) for k in r.launches),
        ),
    )
    return list(groups.values())
