"""Formats the results of `check` and `run` as plain text."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from tvmbench.model.case import Case
from tvmbench.model.result import CHECKS, Kernel, Result, Status
from tvmbench.model.saved import SavedRun
from tvmbench.model.variant import Target
from tvmbench.report import families, formatting, peer_tables, run_report
from tvmbench.report.comparison_text import format_anomaly
from tvmbench.report.formatting import format_count, format_duration, format_factor, format_shapes
from tvmbench.report.overview import group_by, group_identical_failures

_MAX_NOTES = 5
_SPEEDUP_HEADERS = {
    families.FUSION: "fusion on / off",
    families.THREADS: "more threads",
    families.SCHEDULES: "tuned / stock",
}


def _format_indented(text: str, depth: int) -> list[str]:
    return [line.rstrip() for line in textwrap.indent(text, "  " * depth).splitlines()]


def format_kernels(launches: Sequence[Kernel]) -> str:
    rows = [
        (
            f"{number}. {kernel.name}",
            f"{format_shapes(kernel.reads)} -> {format_shapes(kernel.writes)}",
            " + ".join(map(str, kernel.grids)),
            formatting.describe_kernel_overhead(kernel),
        )
        for number, kernel in enumerate(launches, start=1)
    ]
    columns = (column for column in zip(*rows, strict=True) if any(column))
    return tabulate(zip(*columns, strict=True), tablefmt="plain", disable_numparse=True)


def format_failure(
    result: Result, arguments: Sequence[str] | None, duplicates: Sequence[Result] = ()
) -> str:
    """Describe the failure of `result` with its evidence.

    `arguments` select the case files and the TVM in the suggested `show` command, and None omits
    that command. `duplicates` are the results of other variants that fail identically.
    """
    lines = [
        f"{result.status.upper()} {result.case}  {result.variant}",
        *_format_indented(result.reason or "", 1),
        *_format_indented(formatting.format_unverified(result), 1),
    ]
    for finding in result.findings:
        known = f" (known: {finding.known})" if finding.known else ""
        lines.append(f"  {finding.check}: {finding.message}{known}")
        lines += _format_indented("\n".join(finding.evidence), 2)
        if finding.summary:
            lines.append(f"    symptom: {finding.summary}")
    if set(result.failed) - set(CHECKS):
        lines += _format_indented(format_kernels(result.launches), 2)
    lines += _format_indented("\n".join(result.stale), 1)
    if duplicates:
        lines.append(f"  also in: {', '.join(other.variant.id for other in duplicates)}")
    if result.status in (Status.ERROR, Status.UNVERIFIED):
        lines.append("  this is not a verdict on TVM: tvmbench could not perform the check")
    elif result.findings and arguments is not None:
        lines.append(f"  see the code: {formatting.format_show_command(result, arguments)}")
    return "\n".join(lines)


def format_failures(results: Sequence[Result], arguments: Sequence[str]) -> Iterator[str]:
    """Describe each distinct failure in `results` once."""
    failures = (result for result in results if result.status in (Status.FAIL, Status.ERROR))
    for first, *duplicates in group_identical_failures(failures):
        yield format_failure(first, arguments, duplicates)


def format_run_summary(run: SavedRun, detailed: bool) -> str:
    """Return the text that ends `check` and `run`.

    If `detailed`, the caller has printed each case's table, and every note is listed. Otherwise
    the summary has a table of families and at most `_MAX_NOTES` notes.
    """
    results = run.results
    notes = [*list_inefficiencies(results), *map(format_anomaly, run.anomalies)]
    if len(notes) > _MAX_NOTES and not detailed:
        omitted = format_count(len(notes) - _MAX_NOTES, "more note")
        notes[_MAX_NOTES:] = [f"and {omitted}: see --details"]
    fixed = dict.fromkeys(f"FIXED {item.summary}" for item in run_report.build_fixed_items(results))
    total = f"{format_count(len(results), 'variant')} of {format_count(len(run.digests), 'case')}"
    footer = [
        *([] if detailed else run_report.explain_counts(results)),
        *run.caveats,
        *formatting.describe_coverage(results),
        f"{total}: {formatting.format_status_counts(results)}",
    ]
    blocks = [
        "" if detailed else _format_family_table(results),
        peer_tables.format_table(run.peer_times) if run.peer_times else "",
        "\n".join([*fixed, *notes]),
        "\n".join(_list_known_symptoms(results, detailed)),
        *format_failures(results, run.arguments),
        "\n".join(footer),
    ]
    return "\n\n".join(filter(None, blocks))


def _list_known_symptoms(results: Sequence[Result], include_recorded: bool) -> list[str]:
    """List the symptoms of known defects: all if `include_recorded`, else those without `seen`."""
    lines = (
        f"KNOWN {result.case}  {finding.check}: {finding.symptom}"
        + (f" (its known row has no seen.{finding.check})" if finding.matches_any_symptom else "")
        for result in results
        for finding in result.findings
        if finding.known and (include_recorded or finding.matches_any_symptom)
    )
    return list(dict.fromkeys(lines))


def _format_family_table(results: Sequence[Result]) -> str:
    """Tabulate each family's case count by worst status, and its mean speed-ups with `tuned`."""
    worst_statuses = {
        case: min((result.status for result in group), key=run_report.WORST_FIRST.index)
        for case, group in run_report.group_by_case(results).items()
    }
    counts = Counter((families.get_family(case), s) for case, s in worst_statuses.items())
    statuses = [status for status in run_report.WORST_FIRST if status in worst_statuses.values()]
    speedups = {
        _SPEEDUP_HEADERS[kind]: means
        for kind, points in families.compute_speedups(results).items()
        if (means := families.compute_row_means(p for p in points if p.series.startswith("tuned")))
    }
    rows = [
        {"family": family}
        | {str(status): counts[family, status] or "" for status in statuses}
        | {
            h: format_factor(means[family]) if family in means else ""
            for h, means in speedups.items()
        }
        for family in dict.fromkeys(map(families.get_family, worst_statuses))
    ]
    table = tabulate(rows, "keys", "plain", stralign="right", colalign=["left"]) if rows else ""
    return f"Cases by worst status{', and mean speed-ups with tuned' if speedups else ''}:\n{table}"


def list_inefficiencies(results: Sequence[Result]) -> list[str]:
    """List each inefficiency once per case, with the first variant that has it."""
    items = run_report.build_inefficiency_items(results)
    return [f"WASTE {item.case}  {item.variants[0]}: {item.summary}" for item in items]


def format_case_table(results: Sequence[Result], timed: bool) -> str:
    """Tabulate the `results` of one case, with a table per target and a row per build."""
    unskipped = [result for result in results if result.status is not Status.SKIP]
    if not unskipped:
        return f"{results[0].case}: skipped, because {results[0].reason}"
    by_target = group_by(unskipped, lambda result: result.variant.target)
    tables = "\n".join(_format_target_table(group, timed) for group in by_target.values())
    return "\n".join([results[0].case, *_format_indented(tables, 1), ""])


def _format_optional_bytes(byte_count: int | None) -> str:
    return "" if byte_count is None else formatting.format_bytes(byte_count)


def _format_target_table(results: Sequence[Result], timed: bool) -> str:
    is_cuda, rows = results[0].variant.target is Target.CUDA, []
    thread_counts = sorted({result.variant.threads for result in results})
    for group in group_by(results, lambda result: result.variant.build_key).values():
        first, metrics = group[0], group[0].metrics
        row: dict[str, object] = {
            "fusion": first.variant.fusion,
            "schedule": first.variant.schedule,
            "status": "/".join(dict.fromkeys(str(result.status) for result in group)),
            **({"threads": first.variant.threads or "default"} if is_cuda else {}),
            "kernels": metrics.get("kernels", ""),
            "copies": metrics.get("copy_kernels", ""),
            "temp": _format_optional_bytes(metrics.get("temp_bytes")),
        }
        if is_cuda:
            row |= {
                "block": metrics.get("block_threads", ""),
                "shared": _format_optional_bytes(metrics.get("shared_bytes")),
                "registers": metrics.get("registers", ""),
                "spills": metrics.get("spill_bytes", ""),
            }
        row["compile"] = format_duration(first.compile_seconds)
        if timed:
            seconds = {result.variant.threads: result.seconds for result in group}
            for threads in [first.variant.threads] if is_cuda else thread_counts:
                header = "time" if is_cuda else format_count(threads, "thread")
                row[header] = format_duration(seconds.get(threads))
            speedup = formatting.compute_speedup(first, results)
            row["vs stock"] = format_factor(speedup) if speedup else ""
        rows.append(row | {"rewrites": ", ".join(metrics.get("rewrites", ()))})
    alignment = ["left"] * 3 + ["right"] * (len(rows[0]) - 4) + ["left"]
    return tabulate(rows, "keys", "plain", colalign=alignment, disable_numparse=True)


def format_case_list(cases: Sequence[Case]) -> str:
    rows = [
        (case.id, format_shapes([tensor.shape for tensor in case.inputs]), " ".join(case.tags))
        for case in cases
    ]
    return tabulate(rows, ["case", "inputs", "tags"], "plain", disable_numparse=True)
